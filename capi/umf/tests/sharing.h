// Pooled blocks of one process, opened by another.
#pragma once
#include "fixtures.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SHARED_BYTES = 1000 };

// How the test reaches the memory. It is null where nothing can, as on the mock kernel.
typedef void (*copy_t)(void *to, const void *from, size_t size);

static void write_through(copy_t copy, void *block, int byte) {
    char bytes[SHARED_BYTES];
    if (copy)
        copy(block, memset(bytes, byte, sizeof bytes), sizeof bytes);
}

static bool holds(copy_t copy, const void *block, int byte) {
    char bytes[SHARED_BYTES];
    return !copy || (copy(bytes, block, sizeof bytes), is_filled(bytes, sizeof bytes, byte));
}

// Every shortened or changed copy is refused, mapped already or not. A short one ends at a page that faults.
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

static void consume(pool_t pool, int input, copy_t copy) {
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
    refuses_damage(handler, handle, size);
    MUST(umfGetMemoryPropertiesHandle(view, &properties));
    MUST(umfGetMemoryProperty(properties, UMF_MEMORY_PROPERTY_BASE_SIZE, &base_size, sizeof base_size));
    CHECK(base_size >= 64 * KIB);
    CHECK(holds(copy, view, 2));
    write_through(copy, view, 3);
    MUST(umfCloseIPCHandle(view));
    FAILS(umfCloseIPCHandle(view), INVALID_ARGUMENT);
    free(handle);
}

// Each process opens its own provider after the fork, so the handle is all that they share.
static void share_between_processes(provider_t (*open_provider)(bool producer), copy_t copy) {
    int ends[2], status;
    MUST(pipe(ends));
    pid_t consumer = fork();
    pool_t pool = pool_from(umfDisjointPoolOps(), open_provider(consumer != 0), NULL);
    if (consumer == 0) {
        MUST(close(ends[1]));
        consume(pool, ends[0], copy);
        MUST(umfPoolDestroy(pool));
        _exit(0);
    }
    void *neighbour = umfPoolMalloc(pool, SHARED_BYTES), *block = umfPoolMalloc(pool, SHARED_BYTES);
    write_through(copy, neighbour, 1);
    write_through(copy, block, 2);
    umf_ipc_handle_t handle;
    size_t size;
    MUST(umfGetIPCHandle(block, &handle, &size));
    CHECK(write(ends[1], &size, sizeof size) == sizeof size && write(ends[1], handle, size) == (ssize_t)size);
    CHECK(waitpid(consumer, &status, 0) == consumer && status == 0);
    CHECK(holds(copy, neighbour, 1) && holds(copy, block, 3));
    MUST(umfPutIPCHandle(handle));
    MUST(umfFree(neighbour));
    MUST(umfFree(block));
    MUST(umfPoolDestroy(pool));
}
