// Host memory between two processes. A regular file stands in for the DAX device.
#include "sharing.h"

#include <fcntl.h>
#include <umf/providers/provider_devdax_memory.h>

static provider_t anonymous(bool producer) { return (void)producer, os_memory(UMF_MEM_MAP_SHARED); }
static provider_t file(bool producer) { return file_memory(producer ? "producer" : "the-consumer"); }

static provider_t named(bool producer) {
    umf_os_memory_provider_params_handle_t params;
    char name[64];
    snprintf(name, sizeof name, "usmpool-%s-%d", producer ? "producer" : "the-consumer", getpid());
    MUST(umfOsMemoryProviderParamsCreate(&params));
    MUST(umfOsMemoryProviderParamsSetVisibility(params, UMF_MEM_MAP_SHARED));
    MUST(umfOsMemoryProviderParamsSetShmName(params, name));
    provider_t provider = provider_from(umfOsMemoryProviderOps(), params);
    MUST(umfOsMemoryProviderParamsDestroy(params));
    return provider;
}

static provider_t dax(bool producer) {
    umf_devdax_memory_provider_params_handle_t params;
    (void)producer;
    MUST(umfDevDaxMemoryProviderParamsCreate("dax", 8 * MIB, &params));
    provider_t provider = provider_from(umfDevDaxMemoryProviderOps(), params);
    MUST(umfDevDaxMemoryProviderParamsDestroy(params));
    return provider;
}

static void host_copy(void *to, const void *from, size_t size) { memcpy(to, from, size); }

int main(void) {
    MUST(ftruncate(creat("dax", 0600), 8 * MIB));
    share_between_processes(anonymous, host_copy);
    share_between_processes(named, host_copy);
    share_between_processes(file, host_copy);
    share_between_processes(dax, host_copy);
    return 0;
}
