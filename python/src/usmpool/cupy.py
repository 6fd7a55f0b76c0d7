"""Make usmpool CuPy's allocator of device memory."""

import ctypes
import os
import sys
import threading
import weakref
from typing import Any

import cupy

from usmpool import _library
from usmpool._control import Scope
from usmpool._library import Error, OutOfMemoryError, Status, encode

__all__ = ["install", "pool", "release_graphs"]

# With this variable set, CuPy's null stream means CUDA's per-thread one, whose handle is 2.
_NULL_STREAM = 2 if int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")) else 0

_driver = ctypes.CDLL("libcuda.so.1")

# Re-entrant, because the garbage collector may free an array at any point.
_lock = threading.RLock()
_devices: dict[int, "_Device"] = {}
_installed_config: str | None = None


class _Stream:
    """A stream whose events stand for the whole device.

    CuPy destroys streams without notice, and can't say which other streams use an array.
    """

    def __init__(self, pool: int, native: int, unique_id: int) -> None:
        self.unique_id = unique_id
        self.handle = _library.stream_adopt(pool, native, _library.STREAM_TRANSIENT)
        weakref.finalize(self, _library.stream_release, self.handle).atexit = False


class _Device:
    """One device's pool, with CuPy's streams and graphs mapped onto usmpool's."""

    def __init__(self, index: int) -> None:
        config = f"provider=cuda:{index};name=cupy{index};{_installed_config}"
        self.pool = _library.pool_open(encode(config))
        self.whole = _Stream(self.pool, 0, 0)
        self.streams: dict[int, _Stream] = {}
        self.captures: list[int] = []
        self.capturing: dict[int, Any] = {}
        # Making a capture records events, unless one is open. That would break CuPy's, which
        # is seen only once it has begun.
        self.next_capture = _library.capture_new(self.pool)

    def adopt(self, stream: Any) -> _Stream:
        """Return our stream for one of CuPy's, which may have the handle of one still at work."""
        native = stream.ptr or _NULL_STREAM
        known = self.streams.get(native)
        unique_id = ctypes.c_uint64(known.unique_id if known else 0)
        # Asking would break a capture.
        if native and stream.ptr not in self.capturing:
            _driver.cuStreamGetId(ctypes.c_void_p(native), ctypes.byref(unique_id))
        if not known or known.unique_id != unique_id.value:
            known = self.streams[native] = _Stream(self.pool, native, unique_id.value)
        return known

    def follow_capture(self, stream: Any) -> None:
        """Keep a capture scope open for as long as any stream is seen to be capturing."""
        if self.capturing and not any(each.is_capturing() for each in self.capturing.values()):
            self.capturing = {}
            _library.capture_end(self.captures[-1])
        if stream.ptr and stream.ptr not in self.capturing and stream.is_capturing():
            first = not self.capturing
            if first:
                self.captures.append(self.next_capture)
            self.capturing = {**self.capturing, stream.ptr: stream}
            _library.capture_begin(self.captures[-1], self.adopt(stream).handle)
            if first:
                self.next_capture = _library.capture_new(self.pool)


class _Block:
    """Frees its memory when the last array on it goes."""

    __slots__ = ("address", "device", "index", "stream")

    def __init__(self, size: int, index: int) -> None:
        self.address = 0
        current = cupy.cuda.get_current_stream(index)
        with _lock:
            self.index, self.device = index, _device(index)
            self.device.follow_capture(current)
            self.stream = self.device.adopt(current)
            self.address = _library.allocate_on(self.device.pool, size, 0, self.stream.handle)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        # At exit the modules may be gone, and a stopped thread may hold the lock.
        if self.address and not is_finalizing():
            with _lock:
                self.device.follow_capture(cupy.cuda.get_current_stream(self.index))
                _library.free_on(self.device.pool, self.address, self.stream.handle)


def _device(index: int) -> _Device:
    if index not in _devices:
        device = _Device(index)
        # The peer access that CuPy turns on does not extend to mapped memory.
        for other_index, other in _devices.items():
            if cupy.cuda.runtime.deviceCanAccessPeer(other_index, index):
                _library.pool_allow_peer(device.pool, other.pool)
            if cupy.cuda.runtime.deviceCanAccessPeer(index, other_index):
                _library.pool_allow_peer(other.pool, device.pool)
        _devices[index] = device
    return _devices[index]


def _allocate(size: int) -> Any:
    index = cupy.cuda.runtime.getDevice()
    try:
        block = _Block(size, index) if size else None
    except OutOfMemoryError as error:
        held = pool(index).ctl("stats.held")
        raise cupy.cuda.memory.OutOfMemoryError(size, held) from error
    memory = cupy.cuda.UnownedMemory(block.address if block else 0, size, block, index)
    return cupy.cuda.MemoryPointer(memory, 0)


def install(config: str = "") -> None:
    """Serve CuPy's device memory from now on. Arrays that exist already stay where they are.

    Device N gets the pool `cupyN` on first use, with the settings in `config`, such as `limit=20G`.
    """
    global _installed_config
    if _devices and _installed_config != config:
        message = f"usmpool is already in use, with the settings {_installed_config!r}"
        raise Error(message, Status.INVALID_ARGUMENT)
    _installed_config = config
    cupy.cuda.set_allocator(_allocate)


def pool(device: int | None = None) -> Scope:
    """Return the pool of a device, by default the current one."""
    if _installed_config is None:
        raise Error("call usmpool.cupy.install() first", Status.UNAVAILABLE)
    with _lock:
        return Scope(_device(cupy.cuda.runtime.getDevice() if device is None else device).pool)


def release_graphs() -> None:
    """Wait for the devices, and take back the memory of every graph captured so far.

    CuPy does not say when a graph is destroyed. None of those graphs may be launched again.
    """
    with _lock:
        for index, device in _devices.items():
            device.follow_capture(cupy.cuda.get_current_stream(index))
            if device.capturing:
                raise Error("a graph is being captured", Status.INVALID_ARGUMENT)
            _library.stream_synchronize(device.whole.handle)
            while device.captures:
                _library.capture_release(device.captures.pop())
