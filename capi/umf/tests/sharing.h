// Pooled blocks of one process, opened by another.
#pragma once
#include "fixtures.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

// Every shortened or changed copy is refused. A short one ends at a page that faults.
static void refuses_damage(umf_ipc_handler_handle_t handler, char *handle, size_t size) {
    size_t room = (size + 4095) / 4096 * 4096;
    char *pages = mmap(NULL, room + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void *view;
    MUST(mprotect(pages + room, 4096, PROT_NONE));
    for (size_t i = 0; i < size; i++) {
        FAILS(umfOpenIPCHandle(handler, memcpy(pages + room - i - !i, handle, i + !i), &view), INVALID_ARGUMENT);
        handle[i] ^= 0x10;
        FAILS(umfOpenIPCHandle(handler, (void *)handle, &view), INVALID_ARGUMENT);
        handle[i] ^= 0x10;
    }
    MUST(munmap(pages, room + 4096));
}

static void consume(pool_t pool, int input, bool touch) {
    umf_ipc_handler_handle_t handler;
    umf_memory_properties_handle_t properties;
    size_t size, base_size;
    void *view;
    MUST(umfPoolGetIPCHandler(pool, &handler));
    CHECK(read(input, &size, sizeof size) == sizeof size);
    char *handle = malloc(size);
    CHECK(read(input, handle, size) == (ssize_t)size);
    refuses_damage(handler, handle, size);
    MUST(umfOpenIPCHandle(handler, (void *)handle, &view));
    MUST(umfGetMemoryPropertiesHandle(view, &properties));
    MUST(umfGetMemoryProperty(properties, UMF_MEMORY_PROPERTY_BASE_SIZE, &base_size, sizeof base_size));
    CHECK(base_size >= 64 * KIB);
    if (touch) {
        CHECK(is_filled(view, 1000, 2));
        memset(view, 3, 1000);
    }
    MUST(umfCloseIPCHandle(view));
    FAILS(umfCloseIPCHandle(view), INVALID_ARGUMENT);
    free(handle);
}

// Each process opens its own provider after the fork, so the handle is all that they share.
static void share_between_processes(provider_t (*open_provider)(bool producer), bool touch) {
    int ends[2], status;
    MUST(pipe(ends));
    pid_t consumer = fork();
    pool_t pool = pool_from(umfDisjointPoolOps(), open_provider(consumer != 0), NULL);
    if (consumer == 0) {
        MUST(close(ends[1]));
        consume(pool, ends[0], touch);
        MUST(umfPoolDestroy(pool));
        _exit(0);
    }
    void *neighbour = touch ? filled(pool, 1000, 1) : umfPoolMalloc(pool, 1000);
    void *block = touch ? filled(pool, 1000, 2) : umfPoolMalloc(pool, 1000);
    umf_ipc_handle_t handle;
    size_t size;
    MUST(umfGetIPCHandle(block, &handle, &size));
    CHECK(write(ends[1], &size, sizeof size) == sizeof size && write(ends[1], handle, size) == (ssize_t)size);
    CHECK(waitpid(consumer, &status, 0) == consumer && status == 0);
    CHECK(!touch || (is_filled(neighbour, 1000, 1) && is_filled(block, 1000, 3)));
    MUST(umfPutIPCHandle(handle));
    MUST(umfFree(neighbour));
    MUST(umfFree(block));
    MUST(umfPoolDestroy(pool));
}
