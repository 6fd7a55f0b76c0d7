// Providers and pools in one line each, and the shorter names that the tests use.
#pragma once
#include "check.h"

#include <stdbool.h>
#include <string.h>
#include <umf.h>
#include <umf/experimental/ctl.h>
#include <umf/experimental/memory_properties.h>
#include <umf/ipc.h>
#include <umf/pools/pool_disjoint.h>
#include <umf/pools/pool_proxy.h>
#include <umf/pools/pool_scalable.h>
#include <umf/providers/provider_file_memory.h>
#include <umf/providers/provider_fixed_memory.h>
#include <umf/providers/provider_os_memory.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define FAILS(call, code) CHECK((call) == UMF_RESULT_ERROR_##code)
#define REFUSED(pool, call, code) \
    CHECK((call) == NULL && umfPoolGetLastAllocationError(pool) == UMF_RESULT_ERROR_##code)

typedef umf_memory_pool_handle_t pool_t;
typedef umf_memory_provider_handle_t provider_t;

// Intel's package has no jemalloc pool, and so lacks its header.
const umf_memory_pool_ops_t *umfJemallocPoolOps(void);
umf_result_t umfJemallocPoolParamsCreate(void **params), umfJemallocPoolParamsDestroy(void *params);
umf_result_t umfJemallocPoolParamsSetNumArenas(void *params, size_t count);

static inline provider_t provider_from(const umf_memory_provider_ops_t *ops, const void *params) {
    provider_t provider;
    MUST(umfMemoryProviderCreate(ops, params, &provider));
    return provider;
}

static inline provider_t os_memory(umf_memory_visibility_t visibility) {
    umf_os_memory_provider_params_handle_t params;
    MUST(umfOsMemoryProviderParamsCreate(&params));
    MUST(umfOsMemoryProviderParamsSetVisibility(params, visibility));
    provider_t provider = provider_from(umfOsMemoryProviderOps(), params);
    MUST(umfOsMemoryProviderParamsDestroy(params));
    return provider;
}

static inline provider_t private_memory(void) { return os_memory(UMF_MEM_MAP_PRIVATE); }

static inline provider_t fixed_memory(void *buffer, size_t size) {
    umf_fixed_memory_provider_params_handle_t params;
    MUST(umfFixedMemoryProviderParamsCreate(buffer, size, &params));
    provider_t provider = provider_from(umfFixedMemoryProviderOps(), params);
    MUST(umfFixedMemoryProviderParamsDestroy(params));
    return provider;
}

static inline provider_t file_memory(const char *path) {
    umf_file_memory_provider_params_handle_t params;
    MUST(umfFileMemoryProviderParamsCreate(path, &params));
    MUST(umfFileMemoryProviderParamsSetVisibility(params, UMF_MEM_MAP_SHARED));
    provider_t provider = provider_from(umfFileMemoryProviderOps(), params);
    MUST(umfFileMemoryProviderParamsDestroy(params));
    return provider;
}

// The pool owns the provider.
static inline pool_t pool_from(const umf_memory_pool_ops_t *ops, provider_t provider, const void *params) {
    pool_t pool;
    MUST(umfPoolCreate(ops, provider, params, UMF_POOL_CREATE_FLAG_OWN_PROVIDER, &pool));
    return pool;
}

static inline size_t pool_value(pool_t pool, const char *group, const char *leaf) {
    size_t value;
    MUST(umfCtlGet("umf.pool.by_handle.{}.{}.{}", &value, sizeof value, pool, group, leaf));
    return value;
}

static inline size_t provider_stat(provider_t provider, const char *leaf) {
    size_t value;
    MUST(umfCtlGet("umf.provider.by_handle.{}.stats.{}", &value, sizeof value, provider, leaf));
    return value;
}

static inline void *filled(pool_t pool, size_t size, int byte) {
    void *block = umfPoolMalloc(pool, size);
    CHECK(block != NULL);
    return memset(block, byte, size);
}

static inline bool is_filled(const void *block, size_t size, int byte) {
    const unsigned char *start = block;
    return start[0] == byte && memcmp(start, start + 1, size - 1) == 0;
}

#define RUN(test) (puts(#test), fflush(stdout), test())
