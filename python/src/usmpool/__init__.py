"""Memory pools for GPUs. `usmpool.torch` and `usmpool.cupy` install one into those libraries."""

from usmpool._control import Scope, Value, configure, ctl, ctl_run, ctl_set
from usmpool._library import Error, OutOfMemoryError, Status

__all__ = [
    "Error",
    "OutOfMemoryError",
    "Scope",
    "Status",
    "Value",
    "configure",
    "ctl",
    "ctl_run",
    "ctl_set",
]
