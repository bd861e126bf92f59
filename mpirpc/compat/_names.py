"""The list of torch's names that `install` replaces, and the code that replaces them.

torch's modules themselves stay in place, with everything else in them, so code that uses their
other names goes on working.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Mapping
from typing import Any

import torch

import mpirpc
from mpirpc import RRef, WorkerInfo, autograd
from mpirpc._process.imports import after_import
from mpirpc.compat import _autograd, _pickling, _rpc, _rref, _script, _torch_private
from mpirpc.rpc.internal import is_running

_RPC = {
    "PyRRef": RRef,
    "RRef": RRef,
    "WorkerInfo": WorkerInfo,
    "_get_current_rpc_agent": _rpc.AgentView,
    "_is_current_rpc_agent_set": is_running,
    "get_rpc_timeout": _rpc.get_rpc_timeout,
    "get_worker_info": mpirpc.get_worker_info,
    "remote": _rpc.remote,
    "rpc_async": _rpc.rpc_async,
    "rpc_sync": _rpc.rpc_sync,
    "shutdown": mpirpc.shutdown,
}

# By module, the names to replace at once. `import torch` has loaded these modules already.
# `_all_gather`, `_barrier`, `_wait_all`, `_wait_all_workers` and `_get_debug_info` stay torch's
# own, since they are written in terms of the names here.
REPLACEMENTS: dict[str, dict[str, Any]] = {
    "torch.distributed.rpc": {
        **_RPC,
        "_rref_context_get_debug_info": _rref.rref_counts,
        "_set_rpc_timeout": _rpc.set_rpc_timeout,
        "init_rpc": _rpc.init_rpc,
    },
    "torch.distributed.rpc.api": {**_RPC, "_use_rpc_pickler": _pickling.use},
    "torch.distributed.rpc.functions": {"async_execution": _rpc.async_execution},
    "torch.distributed.autograd": {
        "_current_context": _autograd.current_context,
        "_get_debug_info": _autograd.autograd_counts,
        "_is_valid_context": _autograd.check_context,
        "_new_context": _autograd.new_context,
        "_release_context": _autograd.release_context,
        "_retrieve_context": _autograd.ContextView,
        "backward": _autograd.backward,
        "context": autograd.context,
        "get_gradients": autograd.get_gradients,
    },
    # TorchRL and PyG take these from where torch defines them.
    "torch._C._distributed_rpc": {
        "PyRRef": RRef,
        "WorkerInfo": WorkerInfo,
        "_get_current_rpc_agent": _rpc.AgentView,
        "_is_current_rpc_agent_set": is_running,
        "_rref_context_get_debug_info": _rref.rref_counts,
        "_set_rpc_timeout": _rpc.set_rpc_timeout,
        "get_rpc_timeout": _rpc.get_rpc_timeout,
    },
    "torch._C": {"fork": _script.fork},
    "torch._jit_internal": {"RRef": RRef},
    "torch.jit.annotations": {"RRef": RRef},
    "torch.nn.parallel.distributed": {"RRef": RRef},
}

# These packages take a second to import, so their classes are replaced only if the program imports
# them. For each package: the submodule that defines torch's class, the module that has ours, and
# the names that the class has in that submodule, its public name first.
ON_IMPORT: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "torch.distributed.optim": ("optimizer", "mpirpc.optim", ("DistributedOptimizer",)),
    "torch.distributed.nn": (
        "api.remote_module",
        "mpirpc.compat._remote_module",
        ("RemoteModule", "_RemoteModule"),
    ),
}

# The methods to set on classes: on our RRef for torch's sake, and on torch's classes for ours.
_METHODS: dict[type, dict[str, Any]] = {
    RRef: {
        "__init__": _rref.make_rref,
        "_deserialize": staticmethod(_pickling.deserialize_rref),
        "_get_future": _rref.get_future,
        "_get_type": _rref.get_type,
        "_serialize": _pickling.serialize_rref,
        "remote": _rref.remote_proxy,
    },
    _torch_private.TorchPickler: {"_register_reducer": _pickling.register_reducer},
    torch.jit.ScriptFunction: {"__call__": _script.call_function},
    torch.ScriptMethod: {"__call__": _script.call_method},
}


def replace() -> None:
    _torch_private.compile_as(_autograd.backward, "aten::dist_backward")
    _torch_private.compile_as(autograd.get_gradients, "aten::get_gradients")
    for module, names in REPLACEMENTS.items():
        _set(importlib.import_module(module), names)
    for cls, methods in _METHODS.items():
        _set(cls, methods)
    for package in ON_IMPORT:
        after_import(package, functools.partial(_replace_class, package))


def _set(owner: object, names: Mapping[str, Any]) -> None:
    for name, value in names.items():
        setattr(owner, name, value)


def _replace_class(package: str) -> None:
    home, source, names = ON_IMPORT[package]
    ours = getattr(importlib.import_module(source), names[0])
    _set(importlib.import_module(f"{package}.{home}"), dict.fromkeys(names, ours))
    _set(sys.modules[package], {names[0]: ours})
