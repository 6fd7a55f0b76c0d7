"""A mock of PyTorch's plug-in route, which calls the hooks as CUDAPluggableAllocator does."""

import contextlib
import ctypes
import os
from ctypes import CFUNCTYPE, c_double, c_int, c_size_t, c_void_p
from types import SimpleNamespace

_C = SimpleNamespace(__file__=os.environ["MOCK_NATIVE"])
native = ctypes.CDLL(_C.__file__)
for caller in (native.call_allocate, native.call_begin, native.call_with_pool):
    caller.restype = ctypes.c_char_p

device = c_int.in_dll(native, "current_device")
streams_destroyed = ctypes.c_uint64.in_dll(native, "streams_destroyed")
live_errors = c_int.in_dll(native, "live_errors")
_stream = c_void_p.in_dll(native, "current_stream")
_hooks = {}
_blocks = {}


class OutOfMemoryError(RuntimeError):
    pass


def _raise(error):
    if error:
        kind, message = error.decode().split(":", 1)
        raise (OutOfMemoryError if kind == "OutOfMemoryError" else RuntimeError)(message)


class _Allocator:
    def __init__(self, path, allocate, free):
        library = ctypes.CDLL(path)
        self.hooks = {
            "allocate": ctypes.cast(library[allocate], c_void_p).value,
            "free": ctypes.cast(library[free], c_void_p).value,
        }

    def allocator(self):
        return self

    def __getattr__(self, setter):
        return lambda hook: self.hooks.update({setter: hook})


cuda = SimpleNamespace(
    is_initialized=lambda: bool(_hooks),
    current_device=lambda: device.value,
    device_count=lambda: 128,
    memory=SimpleNamespace(
        CUDAPluggableAllocator=_Allocator,
        change_current_allocator=lambda allocator: _hooks.update(allocator.hooks),
    ),
)


def allocate(size):
    block = c_void_p()
    _raise(native.call_allocate(c_void_p(_hooks["allocate"]), c_size_t(size), ctypes.byref(block)))
    _blocks[block.value] = (size, device.value, _stream.value)
    return block.value


def free(block):
    CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)(_hooks["free"])(block, *_blocks.pop(block))


def record_stream(block, stream):
    CFUNCTYPE(None, c_void_p, c_void_p)(_hooks["set_record_stream_fn"])(block, stream)


def empty_cache():
    CFUNCTYPE(None)(_hooks["set_reset_fn"])()


def set_memory_fraction(fraction):
    CFUNCTYPE(None, c_double, c_int)(_hooks["set_memory_fraction_fn"])(fraction, device.value)


@contextlib.contextmanager
def stream(handle):
    before, _stream.value = _stream.value, handle
    try:
        yield
    finally:
        _stream.value = before


def join_capture(handle):
    native.join_capture(c_void_p(handle))


@contextlib.contextmanager
def graph(pool, on=0x10, fails=False):
    with stream(on):
        _raise(native.call_begin(c_void_p(_hooks["set_begin_allocate_to_pool"]), pool))
        join_capture(on)
        try:
            yield
        finally:
            native.stop_capture()
        if not fails:
            _raise(native.call_with_pool(c_void_p(_hooks["set_end_allocate_to_pool_fn"]), pool))


def destroy_graph(pool):
    _raise(native.call_with_pool(c_void_p(_hooks["set_release_pool"]), pool))
