// What the differential test can't compare: users' tables, our own knobs, and null arguments.
//
// usage: features EXPORT...
#include "fixtures.h"
#include "plugins.h"

#include <stdarg.h>
#include <umf/experimental/memspace.h>

static char **exports;

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static void null_arguments_are_errors(void) {
    CHECK(*exports != NULL);
    for (char **name = exports; *name; name++) {
        uintptr_t (*function)(void *, void *, void *, void *, void *, void *) = dlsym(RTLD_DEFAULT, *name);
        bool takes_nothing = ends_with(*name, "Ops") || strstr("umfInit umfTearDown umfGetCurrentVersion", *name) ||
                             (ends_with(*name, "Get") && strstr(*name, "umfMemspace") && !strstr(*name, "Memtarget"));
        if (takes_nothing)
            continue;
        uintptr_t result = function(0, 0, 0, 0, 0, 0);
        if (ends_with(*name, "alloc") || strstr("umfMemspaceMemtargetNum umfMemspaceMemtargetGet", *name))
            CHECK(result == 0);
        else if (!ends_with(*name, "Destroy") && strcmp(*name, "umfPutIPCHandle") != 0)
            FAILS((umf_result_t)result, INVALID_ARGUMENT);
    }
}

static void our_knobs_are_in_the_tree(void) {
    provider_t provider = private_memory();
    pool_t pool = pool_from(umfProxyPoolOps(), provider, NULL);
    size_t limit = 0;
    bool relaxed = false;
    char policy[16] = "immediate";
    MUST(umfCtlGet("umf.provider.by_handle.{}.relaxed_limits", &relaxed, sizeof relaxed, provider));
    MUST(umfCtlGet("umf.provider.by_handle.{}.limit", &limit, sizeof limit, provider));
    CHECK(relaxed && limit == SIZE_MAX);
    MUST(umfCtlSet("umf.provider.by_handle.{}.free_policy", policy, strlen(policy), provider));
    FAILS(umfCtlSet("umf.provider.by_handle.{}.free_policy", "deferred", 9, provider), NOT_SUPPORTED);
    MUST(umfCtlGet("umf.provider.by_handle.{}.free_policy", memset(policy, 1, sizeof policy), sizeof policy, provider));
    CHECK(strcmp(policy, "immediate") == 0);

    limit = MIB;
    MUST(umfCtlSet("umf.provider.by_handle.{}.limit", &limit, sizeof limit, provider));
    REFUSED(pool, umfPoolMalloc(pool, MIB + 1), OUT_OF_HOST_MEMORY);
    limit = SIZE_MAX;
    MUST(umfCtlSet("umf.provider.by_handle.{}.limit", &limit, sizeof limit, provider));
    MUST(umfFree(filled(pool, MIB + 1, 1)));
    CHECK(pool_value(pool, "stats", "in_use_peak") == MIB + 1);
    MUST(umfPoolDestroy(pool));
}

static void users_tables_get_accounts_limits_and_lookup(void) {
    size_t limit = MIB;
    MUST(umfCtlSet("umf.pool.default.plug-in.limit", &limit, sizeof limit));
    umf_memory_provider_ops_t provider_ops = plugin_provider(0);
    umf_memory_pool_ops_t pool_ops = plugin_pool(0);
    provider_t provider = provider_from(&provider_ops, NULL);
    pool_t pool = pool_from(&pool_ops, provider, NULL), owner;
    char *block = filled(pool, 4096, 1);
    void *direct;
    MUST(umfMemoryProviderAlloc(provider, 100, 0, &direct));
    MUST(umfPoolByPtr(block + 100, &owner));
    CHECK(owner == pool && pool_value(pool, "stats", "reserved_memory") == 8192);
    CHECK(provider_stat(provider, "allocated_memory") == 8192 + 100);
    CHECK(umfPoolMalloc(pool, MIB) == NULL);
    MUST(umfMemoryProviderFree(provider, direct, 0));
    MUST(umfFree(block));
    CHECK(provider_stat(provider, "allocated_memory") == 0);
    MUST(umfPoolDestroy(pool));

    limit = SIZE_MAX;
    MUST(umfCtlSet("umf.pool.default.plug-in.limit", &limit, sizeof limit));
    provider_ops.version = UMF_MAKE_VERSION(2, 0);
    FAILS(umfMemoryProviderCreate(&provider_ops, NULL, &provider), NOT_SUPPORTED);
}

static int post_initializations;

static umf_result_t echo_ctl(void *self, umf_ctl_query_source_t source, const char *path, void *arg, size_t size,
                             umf_ctl_query_type_t verb, va_list rest) {
    (void)self, (void)source, (void)size, (void)verb;
    post_initializations += strcmp(path, "post_initialize") == 0;
    if (strcmp(path, "echo.{}") != 0)
        return UMF_RESULT_ERROR_INVALID_CTL_PATH;
    *(int *)arg = va_arg(rest, int);
    return 0;
}

static void a_table_gets_the_tail_and_the_remaining_arguments(void) {
    for (unsigned minor = 0; minor < 3; minor++) {
        umf_memory_provider_ops_t ops = plugin_provider(minor);
        ops.ext_ctl = echo_ctl;
        provider_t provider = provider_from(&ops, NULL);
        int echo = 0;
        MUST(umfCtlGet("umf.{}.by_handle.{}.echo.{}", &echo, sizeof echo, "provider", provider, 42));
        CHECK(echo == 42 && post_initializations == (int)minor);
        MUST(umfMemoryProviderDestroy(provider));
    }
}

static void a_wildcard_outside_our_paths_is_not_read(void) {
    umf_memory_provider_ops_t provider_ops = plugin_provider(2);
    umf_memory_pool_ops_t pool_ops = plugin_pool(1);
    provider_t own = provider_from(&provider_ops, NULL), built_in = private_memory();
    pool_t pool = pool_from(&pool_ops, own, NULL);
    size_t value, index = 3;
    FAILS(umfCtlGet("umf.pool.by_handle.{}.buckets.{}.size", &value, sizeof value, pool, index), INVALID_CTL_PATH);
    FAILS(umfCtlGet("umf.provider.by_handle.{}.echo.{}", &value, sizeof value, own, index), INVALID_CTL_PATH);
    FAILS(umfCtlGet("umf.provider.by_handle.{}.echo.{}", &value, sizeof value, built_in, index), INVALID_CTL_PATH);
    MUST(umfPoolDestroy(pool));
    MUST(umfMemoryProviderDestroy(built_in));
}

static void each_pool_of_a_name_gets_the_same_arguments(void) {
    umf_memory_pool_ops_t ops = plugin_pool(1);
    pool_t pools[] = {pool_from(&ops, private_memory(), NULL), pool_from(&ops, private_memory(), NULL)};
    for (size_t i = 0; i < COUNT(pools); i++)
        MUST(umfFree(filled(pools[i], 4096, 1)));
    MUST(umfCtlExec("umf.pool.by_name.plug-in.stats.{}", NULL, 0, "reset_peaks", NULL));
    for (size_t i = 0; i < COUNT(pools); i++) {
        CHECK(pool_value(pools[i], "stats", "in_use_peak") == 0);
        MUST(umfPoolDestroy(pools[i]));
    }
}

static int mallocs;
static void *counting_malloc(void *self, size_t size) { return mallocs++, umfDisjointPoolOps()->malloc(self, size); }

static void a_built_in_table_can_have_an_entry_replaced(void) {
    umf_memory_pool_ops_t ops = *umfDisjointPoolOps();
    ops.malloc = counting_malloc;
    pool_t pool = pool_from(&ops, private_memory(), NULL), owner;
    void *block = filled(pool, 100, 1);
    MUST(umfPoolByPtr(block, &owner));
    CHECK(mallocs == 1 && owner == pool && pool_value(pool, "stats", "alloc_count") == 1);
    MUST(umfFree(block));
    CHECK(pool_value(pool, "stats", "used_memory") == 0);
    MUST(umfPoolDestroy(pool));
}

static void a_users_pool_can_split_and_merge_its_memory(void) {
    umf_memory_pool_ops_t ops = plugin_pool(1);
    pool_t pool = pool_from(&ops, private_memory(), NULL), owner;
    umf_ipc_handler_handle_t given;
    char *start;
    MUST(umfPoolGetIPCHandler(pool, &given));
    MUST(umfMemoryProviderAlloc(given, 3 * MIB, 0, (void **)&start));
    MUST(umfMemoryProviderAllocationSplit(given, start, 3 * MIB, MIB));
    MUST(umfMemoryProviderAllocationSplit(given, start + MIB, 2 * MIB, MIB));
    MUST(umfMemoryProviderAllocationMerge(given, start, start + MIB, 2 * MIB));
    MUST(umfMemoryProviderFree(given, start, 2 * MIB));
    FAILS(umfPoolByPtr(start + MIB, &owner), INVALID_ARGUMENT);
    MUST(umfPoolByPtr(start + 2 * MIB, &owner));
    CHECK(pool_value(pool, "stats", "reserved_memory") == MIB);
    MUST(umfPoolDestroy(pool));
}

static void memory_that_may_be_a_devices_is_never_touched(void) {
    umf_memory_provider_ops_t ops = plugin_provider(2);
    pool_t pool = pool_from(umfDisjointPoolOps(), provider_from(&ops, NULL), NULL);
    REFUSED(pool, umfPoolCalloc(pool, 1, 8), NOT_SUPPORTED);
    MUST(umfPoolDestroy(pool));
    pool = pool_from(umfDisjointPoolOps(), private_memory(), NULL);
    MUST(umfFree(filled(pool, 64, 1)));
    void *block = umfPoolCalloc(pool, 8, 8);
    CHECK(is_filled(block, 64, 0));
    CHECK(is_filled(block = umfPoolRealloc(pool, block, 4 * MIB), 64, 0));
    CHECK(umfPoolRealloc(pool, block, 0) == NULL && pool_value(pool, "stats", "alloc_count") == 0);
    MUST(umfPoolDestroy(pool));
}

static void a_provider_outlasts_its_handle_while_a_pool_needs_it(void) {
    provider_t provider = private_memory();
    pool_t pool, owner;
    MUST(umfPoolCreate(umfScalablePoolOps(), provider, NULL, UMF_POOL_CREATE_FLAG_DISABLE_TRACKING, &pool));
    MUST(umfMemoryProviderDestroy(provider));
    void *block = filled(pool, 100, 1);
    FAILS(umfPoolByPtr(block, &owner), INVALID_ARGUMENT);
    MUST(umfPoolFree(pool, block));
    MUST(umfPoolDestroy(pool));
}

static void a_part_of_a_mapping_is_not_freed(void) {
    provider_t provider = private_memory();
    void *block;
    MUST(umfMemoryProviderAlloc(provider, MIB, 3 * 4096, &block));
    CHECK((uintptr_t)block % (3 * 4096) == 0);
    FAILS(umfMemoryProviderFree(provider, block, 4096), INVALID_ARGUMENT);
    MUST(umfMemoryProviderFree(provider, memset(block, 1, MIB), MIB));
    CHECK(provider_stat(provider, "allocated_memory") == 0);
    MUST(umfMemoryProviderDestroy(provider));
}

static void jemallocs_arenas_are_lanes(void) {
    size_t bounds[3];
    provider_t provider = private_memory();
    pool_t pool;
    void *params;
    MUST(umfJemallocPoolParamsCreate(&params));
    for (size_t arenas = 0; arenas < COUNT(bounds); arenas++) {
        MUST(umfJemallocPoolParamsSetNumArenas(params, arenas));
        MUST(umfPoolCreate(umfJemallocPoolOps(), provider, params, 0, &pool));
        MUST(umfCtlGet("umf.pool.by_handle.{}.thread_cache_bound", &bounds[arenas], sizeof *bounds, pool));
        MUST(umfPoolDestroy(pool));
    }
    MUST(umfJemallocPoolParamsSetNumArenas(params, SIZE_MAX));
    FAILS(umfPoolCreate(umfJemallocPoolOps(), provider, params, 0, &pool), INVALID_ARGUMENT);
    MUST(umfJemallocPoolParamsDestroy(params));
    MUST(umfMemoryProviderDestroy(provider));
    CHECK(bounds[1] < bounds[2] && bounds[2] < bounds[0]);
}

static void a_memspace_makes_a_pool(void) {
    umf_mempolicy_handle_t policy;
    pool_t pool;
    MUST(umfMempolicyCreate(UMF_MEMPOLICY_INTERLEAVE, &policy));
    MUST(umfMempolicySetInterleavePartSize(policy, 64 * KIB));
    FAILS(umfMempolicySetCustomSplitPartitions(policy, NULL, 0), INVALID_ARGUMENT);
    MUST(umfMempolicyDestroy(policy));
    MUST(umfPoolCreateFromMemspace(umfMemspaceHostAllGet(), NULL, &pool));
    MUST(umfFree(filled(pool, 100, 1)));
    MUST(umfPoolDestroy(pool));
}

static void the_last_teardown_forgets_the_defaults(void) {
    int value = 1;
    MUST(umfInit());
    MUST(umfCtlSet("umf.pool.default.any.knob", &value, sizeof value));
    MUST(umfTearDown());
    MUST(umfCtlGet("umf.pool.default.any.knob", &value, sizeof value));
    MUST(umfTearDown());
    FAILS(umfCtlGet("umf.pool.default.any.knob", &value, sizeof value), INVALID_CTL_PATH);
}

int main(int argc, char **argv) {
    exports = argv + (argc > 0);
    RUN(null_arguments_are_errors);
    RUN(our_knobs_are_in_the_tree);
    RUN(users_tables_get_accounts_limits_and_lookup);
    RUN(a_table_gets_the_tail_and_the_remaining_arguments);
    RUN(a_wildcard_outside_our_paths_is_not_read);
    RUN(each_pool_of_a_name_gets_the_same_arguments);
    RUN(a_built_in_table_can_have_an_entry_replaced);
    RUN(a_users_pool_can_split_and_merge_its_memory);
    RUN(memory_that_may_be_a_devices_is_never_touched);
    RUN(a_provider_outlasts_its_handle_while_a_pool_needs_it);
    RUN(a_part_of_a_mapping_is_not_freed);
    RUN(jemallocs_arenas_are_lanes);
    RUN(a_memspace_makes_a_pool);
    RUN(the_last_teardown_forgets_the_defaults);
    return 0;
}
