"""The private torch names that compat reads. `_names.py` lists those that it replaces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.rpc import api, backend_registry, internal

PythonUDF = internal.PythonUDF
TorchPickler = internal._InternalRPCPickler
standard_pickler = internal._internal_rpc_pickler
register_reducer = TorchPickler._register_reducer
fork = torch._C.fork
validate_device_maps = backend_registry._validate_device_maps
wait_all_state = api._thread_local_var


def active_pickler() -> Any:
    return api._default_pickler


def set_active_pickler(pickler: Any) -> None:
    api._default_pickler = pickler


def reducers_of(pickler: Any) -> dict[type, Callable[[Any], Any]]:
    return {**pickler._dispatch_table, **pickler._class_reducer_dict}


def reads_as_standard(pickler: Any) -> bool:
    """Return whether torch's standard pickler can read what this one writes."""
    return getattr(type(pickler), "deserialize", None) in (None, TorchPickler.deserialize)


def forget_gathers() -> None:
    """Reset the counters of `_all_gather`, which must agree among the workers of a new
    `init_rpc`."""
    api._all_gather_sequence_id.clear()
    api._all_gather_sequence_id_to_states.clear()


def set_gatherers(names: set[str]) -> None:
    api._ALL_WORKER_NAMES = names


def find_script_function(name: str) -> Any:
    """Return the scripted function with this qualified name, or None."""
    found: Any = torch.jit._state._python_cu.find_function(name)
    # That is a new wrapper, which lacks the Python original. Get that from the compiler's cache.
    for known in list(torch.jit._state._jit_caching_layer.items()):
        if known[1] == name and found is not None:
            found._torchdynamo_inline = known[0]
    return found


def inlined(graph: Any) -> Any:
    copy = graph.copy()
    torch._C._jit_pass_inline(copy)
    return copy


def python_original(function: Any) -> Any:
    """Return the Python function from which a scripted one was compiled, or None."""
    return getattr(function, "_torchdynamo_inline", None)


def compile_as(function: Callable[..., Any], operator: str) -> None:
    """Have TorchScript compile calls of a Python function to one of its own operators."""
    torch.jit._builtins._register_builtin(function, operator)
