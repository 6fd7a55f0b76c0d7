// What stable Rust can't do: define a variadic function, and read or copy a va_list.
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

typedef uint32_t (*ext_ctl_t)(void *state, uint32_t source, const char *path, void *arg, size_t size,
                              uint32_t verb, va_list rest);

uint32_t usmpool_ctl_query(uint32_t verb, const char *path, void *arg, size_t size, va_list *rest);

#define ENTRY(name, verb)                                                   \
    uint32_t name(const char *path, void *arg, size_t size, ...) {          \
        va_list rest;                                                       \
        va_start(rest, size);                                               \
        uint32_t status = usmpool_ctl_query(verb, path, arg, size, &rest);  \
        va_end(rest);                                                       \
        return status;                                                      \
    }

ENTRY(usmpool_ctl_get, 0)
ENTRY(usmpool_ctl_set, 1)
ENTRY(usmpool_ctl_exec, 2)

void *usmpool_next_pointer(va_list *rest) { return va_arg(*rest, void *); }

uint64_t usmpool_next_index(va_list *rest) { return va_arg(*rest, uint64_t); }

// Calls a table's ext_ctl with its own copy of `rest`, or with an empty list if that is null.
uint32_t usmpool_call_ext_ctl(ext_ctl_t ext_ctl, void *state, uint32_t source, const char *path, void *arg,
                              size_t size, uint32_t verb, va_list *rest, ...) {
    va_list copy;
    if (rest)
        va_copy(copy, *rest);
    else
        va_start(copy, rest);
    uint32_t status = ext_ctl(state, source, path, arg, size, verb, copy);
    va_end(copy);
    return status;
}
