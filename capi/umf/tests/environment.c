// Prints what the environment made of a default disjoint pool: its minimum slab, its capacity, its
// limit, and what it holds after an 8 MiB block is freed.
#include "fixtures.h"

int main(void) {
    pool_t pool = pool_from(umfDisjointPoolOps(), private_memory(), NULL);
    size_t limit;
    MUST(umfCtlGet("umf.pool.by_name.disjoint.limit", &limit, sizeof limit));
    umfFree(umfPoolMalloc(pool, 8 * MIB));
    printf("%zu %zu %zd %zu\n", pool_value(pool, "params", "slab_min_size"), pool_value(pool, "params", "capacity"),
           limit, pool_value(pool, "stats", "reserved_memory") / MIB);
    return umfPoolDestroy(pool);
}
