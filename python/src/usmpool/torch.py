"""Make usmpool PyTorch's CUDA allocator."""

import ctypes
import os

import torch

from usmpool._control import Scope
from usmpool._library import FOLDER, Error, Status, encode

__all__ = ["install", "pool"]

_HOOKS_PATH = str(FOLDER / "libusmpool_torch.so")
_SETTERS = {
    "set_record_stream_fn": "usmpool_torch_record_stream",
    "set_reset_fn": "usmpool_torch_empty_cache",
    "set_memory_fraction_fn": "usmpool_torch_set_memory_fraction",
    "set_begin_allocate_to_pool": "usmpool_torch_begin_capture",
    "set_end_allocate_to_pool_fn": "usmpool_torch_end_capture",
    "set_release_pool": "usmpool_torch_release_graph",
}

_hooks = ctypes.CDLL(_HOOKS_PATH)
_hooks.usmpool_torch_load.restype = _hooks.usmpool_torch_pool.restype = ctypes.c_char_p
_installed_config: str | None = None


def _check(message: bytes | None) -> None:
    if message is not None:
        raise Error(message.decode(errors="replace"), Status.UNAVAILABLE)


def install(config: str = "") -> None:
    """Serve all of PyTorch's CUDA memory from now on. Call it before anything uses the GPU.

    Device N gets the pool `torchN` on first use, with the settings in `config`, such as
    `limit=20G`. A second call with the same settings does nothing.
    """
    global _installed_config
    if _installed_config == config:
        return
    if _installed_config is not None:
        message = f"usmpool is already installed, with the settings {_installed_config!r}"
        raise Error(message, Status.INVALID_ARGUMENT)
    if torch.cuda.is_initialized():
        message = "PyTorch has already set up CUDA: call usmpool.torch.install() earlier"
        raise Error(message, Status.UNSUPPORTED)
    _check(_hooks.usmpool_torch_load(os.fsencode(torch._C.__file__), encode(config)))
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        _HOOKS_PATH, "usmpool_torch_allocate", "usmpool_torch_free"
    )
    for setter, hook in _SETTERS.items():
        getattr(allocator.allocator(), setter)(ctypes.cast(_hooks[hook], ctypes.c_void_p).value)
    torch.cuda.memory.change_current_allocator(allocator)
    _installed_config = config


def pool(device: int | None = None) -> Scope:
    """Return the pool of a device, by default the current one."""
    if _installed_config is None:
        raise Error("call usmpool.torch.install() first", Status.UNAVAILABLE)
    current = torch.cuda.current_device()  # This also starts the driver.
    if device is not None and not 0 <= device < torch.cuda.device_count():
        raise Error(f"there is no CUDA device {device}", Status.UNAVAILABLE)
    handle = ctypes.c_void_p()
    _check(_hooks.usmpool_torch_pool(current if device is None else device, ctypes.byref(handle)))
    return Scope(handle.value)
