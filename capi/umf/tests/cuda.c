// The CUDA provider on an NVIDIA GPU. The driver is opened at run time, so no SDK is needed.
#include "sharing.h"

#include <umf/providers/provider_cuda.h>

#define CU(name, ...) ((int (*)())symbol_of("libcuda.so.1", #name))(__VA_ARGS__)

static void *context;

// The parameters take the thread's context and device.
static provider_t cuda(umf_usm_memory_type_t type) {
    if (context == NULL) {
        MUST(CU(cuInit, 0));
        MUST(CU(cuDevicePrimaryCtxRetain, &context, 0));
        MUST(CU(cuCtxSetCurrent, context));
    }
    umf_cuda_memory_provider_params_handle_t params;
    MUST(umfCUDAMemoryProviderParamsCreate(&params));
    MUST(umfCUDAMemoryProviderParamsSetMemoryType(params, type));
    provider_t provider = provider_from(umfCUDAMemoryProviderOps(), params);
    MUST(umfCUDAMemoryProviderParamsDestroy(params));
    return provider;
}

static provider_t device_memory(bool producer) { return (void)producer, cuda(UMF_MEMORY_TYPE_DEVICE); }

static void driver_copy(void *to, const void *from, size_t size) {
    MUST(CU(cuMemcpy, to, from, size));
    MUST(CU(cuCtxSynchronize));
}

static void another_process_reads_and_writes_a_pooled_block(void) { share_between_processes(device_memory, driver_copy); }

static void every_pool_serves_every_type(void) {
    const umf_memory_pool_ops_t *pools[] = {umfDisjointPoolOps(), umfProxyPoolOps(), umfScalablePoolOps()};
    for (size_t i = 0; i < 3 * COUNT(pools); i++) {
        umf_usm_memory_type_t type = UMF_MEMORY_TYPE_HOST + i % 3, its_type;
        pool_t pool = pool_from(pools[i / 3], cuda(type), NULL);
        void *block = umfPoolAlignedMalloc(pool, SHARED_BYTES, 4096), *its_context;
        umf_memory_properties_handle_t properties;
        int its_device = -1;
        CHECK(block != NULL && (uintptr_t)block % 4096 == 0);
        write_through(driver_copy, block, 5);
        CHECK(holds(driver_copy, block, 5));
        MUST(umfGetMemoryPropertiesHandle(block, &properties));
        MUST(umfGetMemoryProperty(properties, UMF_MEMORY_PROPERTY_POINTER_TYPE, &its_type, sizeof its_type));
        MUST(umfGetMemoryProperty(properties, UMF_MEMORY_PROPERTY_CONTEXT, &its_context, sizeof its_context));
        MUST(umfGetMemoryProperty(properties, UMF_MEMORY_PROPERTY_DEVICE, &its_device, sizeof its_device));
        CHECK(its_type == type && its_context == context && its_device == 0);
        REFUSED(pool, umfPoolMalloc(pool, 1024 * 1024 * GIB), OUT_OF_HOST_MEMORY);
        MUST(umfFree(block));
        MUST(umfPoolDestroy(pool));
    }
}

int main(void) {
    // First, because the driver does not survive a fork.
    RUN(another_process_reads_and_writes_a_pooled_block);
    RUN(every_pool_serves_every_type);
    return 0;
}
