// Calls that come late: after dlclose, from a thread's destructor, from atexit, after teardown.
//
// usage: lifecycle LIBUMF
#include "check.h"

#include <pthread.h>
#include <string.h>
#include <umf.h>
#include <umf/pools/pool_disjoint.h>
#include <umf/pools/pool_scalable.h>
#include <umf/providers/provider_os_memory.h>

static void *library;
#define CALL(name) ((__typeof__(&name))dlsym(library, #name))

static umf_memory_pool_handle_t pool;
static pthread_barrier_t barrier;
static pthread_key_t key;
static void *kept;

static void open_pool(const umf_memory_pool_ops_t *ops) {
    umf_os_memory_provider_params_handle_t params;
    umf_memory_provider_handle_t provider;
    MUST(CALL(umfOsMemoryProviderParamsCreate)(&params));
    MUST(CALL(umfMemoryProviderCreate)(CALL(umfOsMemoryProviderOps)(), params, &provider));
    MUST(CALL(umfOsMemoryProviderParamsDestroy)(params));
    MUST(CALL(umfPoolCreate)(ops, provider, NULL, UMF_POOL_CREATE_FLAG_OWN_PROVIDER, &pool));
}

static void *take(void) {
    void *block = CALL(umfPoolMalloc)(pool, 100);
    CHECK(block != NULL);
    return memset(block, 1, 100);
}

static void free_late(void *block) {
    MUST(CALL(umfFree)(block));
    MUST(CALL(umfFree)(take()));
    CHECK(CALL(umfPoolMalloc)(pool, (size_t)-1) == NULL);
    CHECK(CALL(umfPoolGetLastAllocationError)(pool) != UMF_RESULT_SUCCESS);
}

static void *free_at_thread_exit(void *unused) {
    MUST(pthread_setspecific(key, take()));
    return unused;
}

static void *outlive_the_library(void *unused) {
    MUST(CALL(umfFree)(take()));
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    return unused;
}

static void free_at_exit(void) {
    free_late(kept);
    MUST(CALL(umfPoolDestroy)(pool));
    puts("freed at exit");
}

int main(int argc, char **argv) {
    pthread_t thread;
    CHECK(argc == 2);
    MUST(atexit(free_at_exit));

    CHECK(library = dlopen(argv[1], RTLD_NOW));
    open_pool(CALL(umfScalablePoolOps)());
    MUST(pthread_barrier_init(&barrier, NULL, 2));
    MUST(pthread_create(&thread, NULL, outlive_the_library, NULL));
    pthread_barrier_wait(&barrier);
    MUST(CALL(umfPoolDestroy)(pool));
    MUST(dlclose(library));
    pthread_barrier_wait(&barrier);
    MUST(pthread_join(thread, NULL));

    CHECK(library = dlopen(argv[1], RTLD_NOW));
    MUST(CALL(umfInit)());
    open_pool(CALL(umfDisjointPoolOps)());
    MUST(pthread_key_create(&key, free_late));
    MUST(pthread_create(&thread, NULL, free_at_thread_exit, NULL));
    MUST(pthread_join(thread, NULL));

    kept = take();
    for (int i = 0; i < 3; i++)
        MUST(CALL(umfTearDown)());
    return 0;
}
