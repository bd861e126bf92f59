"""PyTorch's distributed RPC stack on MPI.

Names are imported on first use, so that importing this starts nothing and does not load torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from mpirpc._process.ending import abort_on_uncaught as _abort_on_uncaught

if TYPE_CHECKING:
    from mpirpc import functions
    from mpirpc._mpi.health.diagnosis import diagnose
    from mpirpc.errors import (
        CheckpointError,
        DeadlineError,
        LaunchError,
        LimitError,
        MpirpcError,
        RemoteError,
        SerializationError,
        WorkerLostError,
    )
    from mpirpc.rpc._api import (
        get_worker_info,
        init_rpc,
        remote,
        rpc_all,
        rpc_all_async,
        rpc_async,
        rpc_sync,
        shutdown,
        stats,
        workers,
    )
    from mpirpc.rpc._handles.rref import RRef
    from mpirpc.rpc._options import Options
    from mpirpc.rpc._picklers import Pickler, SharedMemoryPickler
    from mpirpc.rpc._workers import WorkerInfo

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "DeadlineError",
    "LaunchError",
    "LimitError",
    "MpirpcError",
    "Options",
    "Pickler",
    "RRef",
    "RemoteError",
    "SerializationError",
    "SharedMemoryPickler",
    "WorkerInfo",
    "WorkerLostError",
    "diagnose",
    "functions",
    "get_worker_info",
    "init_rpc",
    "remote",
    "rpc_all",
    "rpc_all_async",
    "rpc_async",
    "rpc_sync",
    "shutdown",
    "stats",
    "workers",
]

# Not `distributed`: importing that registers a backend with torch.
_SUBMODULES = ("autograd", "checkpoint", "compat", "errors", "functions", "nn", "optim", "sharding")
_HOMES = {
    "Options": "rpc._options",
    "Pickler": "rpc._picklers",
    "RRef": "rpc._handles.rref",
    "SharedMemoryPickler": "rpc._picklers",
    "WorkerInfo": "rpc._workers",
    "diagnose": "_mpi.health.diagnosis",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "errors" if name.endswith("Error") else _HOMES.get(name, "rpc._api")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_abort_on_uncaught()
