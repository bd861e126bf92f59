"""The commonest small messages, written with `marshal`, since a pickler's fixed cost is a sixth of
an empty call's time, and half of a call's with one tensor.

A plain value is None, a number, or a small contiguous tensor, which is written as a tuple. A plain
call is written as a list: a module's function or class, and arguments that are plain or strings.
"""

from __future__ import annotations

import io
import marshal
import pickle
import sys
import types
from typing import Any

import torch

from mpirpc._memory.dtypes import DTYPES, NAMES
from mpirpc._memory.views import MEMORY, row_major
from mpirpc.rpc._serialization import typed_code
from mpirpc.rpc._serialization.reducers import is_dense
from mpirpc.rpc._torch_private import empty_on_cpu

NUMBERS = frozenset((type(None), bool, int, float))
NAMED = frozenset((types.FunctionType, types.BuiltinFunctionType, type))
VERSION = 2  # which interns nothing, and whose first byte is never that of a pickle

_ATOMS = NUMBERS | {str}
_MOST_TENSORS = 4

_dumps, _Tensor = marshal.dumps, torch.Tensor
_imported: dict[str, types.ModuleType] = {}  # those whose import is known to have ended

Held = list[tuple[int, int, torch.UntypedStorage]]  # the memory that a message is read from


def encode_tensor(tensor: torch.Tensor, tensor_bytes: int) -> bytes | None:
    """None if it is not plain, as one of over `tensor_bytes` is not."""
    held: Held = []
    record = _record(tensor, tensor_bytes, held)
    return record and _dumps(record, VERSION)


def encode_call(function: Any, args: tuple[Any, ...], tensor_bytes: int) -> bytes | None:
    module, name = function.__module__, function.__name__
    if type(module) is not str or getattr(sys.modules.get(module), name, None) is not function:
        return None
    if module == "__main__" and typed_code.is_typed(function):
        return None
    held: Held = []
    written = [module, name]
    for value in args:
        if type(value) in _ATOMS:
            written.append(value)
        elif type(value) is _Tensor and (record := _record(value, tensor_bytes, held)):
            written.append(record)
        else:
            return None
    try:
        return _dumps(written, VERSION)
    except ValueError:  # a string of over 2 GiB
        return None


def _record(tensor: torch.Tensor, most_bytes: int, held: Held) -> Any:
    if tensor.numel() > most_bytes or len(held) == _MOST_TENSORS:
        return None
    if not (is_dense(tensor) and tensor.is_contiguous()):
        return None
    storage = tensor.untyped_storage()  # before and after: another thread may give it a new one
    start, size, shape = tensor.data_ptr() - 1, tensor.nbytes, (*tensor.shape,)
    if not 0 < size <= most_bytes or start < 0 or tensor.untyped_storage() is not storage:
        return None
    for other_start, other_end, _ in held:
        if start < other_end and other_start < start + size:  # they must arrive tied
            return None
    held.append((start, start + size, storage))
    return NAMES[tensor.dtype], shape, MEMORY[start : start + size]


def rebuild_call(module: str, name: str, *args: Any) -> tuple[Any, tuple[Any, ...], None]:
    found = _imported.get(module)
    if found is not sys.modules.get(module) or (function := getattr(found, name, None)) is None:
        function = _import(module, name)
    if args and tuple in map(type, args):
        args = (*[rebuild_tensor(*it) if type(it) is tuple else it for it in args],)
    return function, args, None


def rebuild_tensor(dtype: str, shape: tuple[int, ...], data: bytes) -> torch.Tensor:
    tensor = empty_on_cpu(shape, row_major(shape), DTYPES[dtype])
    start = tensor.data_ptr() - 1
    MEMORY[start : start + len(data)] = data
    return tensor


def _import(module: str, name: str) -> Any:
    """As a pickle would, which waits while another thread is importing the module."""
    function = pickle.Unpickler(io.BytesIO(), fix_imports=False).find_class(module, name)
    _imported[module] = sys.modules[module]
    return function
