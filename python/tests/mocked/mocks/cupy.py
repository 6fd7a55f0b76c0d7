"""A mock of CuPy's allocator interface."""

import ctypes
import os
from dataclasses import dataclass
from types import SimpleNamespace

streams_destroyed = ctypes.c_uint64.in_dll(
    ctypes.CDLL(os.environ["MOCK_NATIVE"]), "streams_destroyed"
)


@dataclass
class Stream:
    ptr: int
    capturing: bool = False

    def is_capturing(self):
        return self.capturing


class OutOfMemoryError(MemoryError):
    pass


state = SimpleNamespace(device=0, stream=Stream(0), allocator=None)

cuda = SimpleNamespace(
    get_current_stream=lambda device: state.stream,
    set_allocator=lambda allocator: setattr(state, "allocator", allocator),
    UnownedMemory=lambda ptr, size, owner, device: SimpleNamespace(ptr=ptr, owner=owner),
    MemoryPointer=lambda memory, offset: SimpleNamespace(ptr=memory.ptr + offset, mem=memory),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(getDevice=lambda: state.device, deviceCanAccessPeer=lambda *_: False),
)


def alloc(size):
    return state.allocator(size)
