"""Make usmpool CuPy's allocator of device memory."""

import gc
import os
import threading
from typing import Any

import cupy

from usmpool import _library
from usmpool._control import Scope
from usmpool._cupy_hook import Allocator
from usmpool._library import Error, OutOfMemoryError, Status, encode

__all__ = ["install", "pool", "release_graphs"]

_NULL_IS_PER_THREAD = int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")) != 0

# Re-entrant, because the garbage collector may run code that allocates.
_opening = threading.RLock()
_pools: dict[int, int] = {}
_installed_config: str | None = None


def _open(index: int) -> int:
    """Return a device's pool. It opens on first use, so that no other device gets a context."""
    with _opening:
        if index not in _pools:
            defaults = f"provider=cuda:{index};name=cupy{index};"
            opened = _library.pool_open(encode(defaults) + encode(_installed_config or ""))
            # The peer access that CuPy turns on does not extend to mapped memory.
            for other_index, other in _pools.items():
                if cupy.cuda.runtime.deviceCanAccessPeer(other_index, index):
                    _library.pool_allow_peer(opened, other)
                if cupy.cuda.runtime.deviceCanAccessPeer(index, other_index):
                    _library.pool_allow_peer(other, opened)
            _pools[index] = opened
        return _pools[index]


def _recover(size: int) -> Any:
    # As CuPy's own pool does: arrays that only a cycle refers to may hold the memory.
    gc.collect()
    try:
        return _allocator.attempt(size)
    except OutOfMemoryError as error:
        raise cupy.cuda.memory.OutOfMemoryError(size, pool().ctl("stats.held")) from error


_allocator = Allocator(_open, _recover, _NULL_IS_PER_THREAD)


def install(config: str = "") -> None:
    """Serve CuPy's device memory from now on. Arrays that exist already stay where they are.

    Device N gets the pool `cupyN` on first use, with the settings in `config`, such as `limit=20G`.
    """
    global _installed_config
    if _pools and _installed_config != config:
        message = f"usmpool is already in use, with the settings {_installed_config!r}"
        raise Error(message, Status.INVALID_ARGUMENT)
    _installed_config = config
    cupy.cuda.set_allocator(_allocator.allocate)


def pool(device: int | None = None) -> Scope:
    """Return the pool of a device, by default the current one."""
    if _installed_config is None:
        raise Error("call usmpool.cupy.install() first", Status.UNAVAILABLE)
    return Scope(_open(cupy.cuda.runtime.getDevice() if device is None else device))


def release_graphs() -> None:
    """Wait for the devices, and take back the memory of every graph captured so far.

    CuPy does not say when a graph is destroyed. None of those graphs may be launched again.
    """
    if not _allocator.release_graphs():
        raise Error("a graph is being captured", Status.INVALID_ARGUMENT)
