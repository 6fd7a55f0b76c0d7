// Assertions for the C tests.

#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <usmpool.h>

#define MIB ((size_t)1 << 20)

#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: not so: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, \
                    usmpool_last_error());                                                         \
            exit(EXIT_FAILURE);                                                                    \
        }                                                                                          \
    } while (0)

#define OK(call) EXPECT((call) == USMPOOL_OK)
#define REFUSED(call, status, words)                                                               \
    EXPECT((call) == (status) && strstr(usmpool_last_error(), words))

static inline uint64_t number(const usmpool_pool *pool, const char *path) {
    uint64_t value;
    OK(usmpool_ctl_get_u64(pool, path, &value));
    return value;
}

static inline void count_call(void *counter) { ++*(int *)counter; }
