"""The commonest messages, written with `marshal`, since a pickler's fixed cost is a tenth of an
empty call's time, and a third of a call's with one tensor.

A plain value is None, a number, or a tensor with no wide gaps, which is written as a tuple. A plain
call is written as a list: a module's function or class, and arguments that are plain or strings.
"""

from __future__ import annotations

import io
import marshal
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch

from mpirpc._memory.views import DTYPES, MEMORY, NAMES, Loan, row_major
from mpirpc.rpc._serialization import interactive_code
from mpirpc.rpc._serialization.dense import extent_of
from mpirpc.rpc._serialization.reducers import is_dense
from mpirpc.rpc._torch_private import empty_on_cpu

NUMBERS = frozenset((type(None), bool, int, float))
NAMED = frozenset((types.FunctionType, types.BuiltinFunctionType, type))
VERSION = 2  # which interns nothing, and whose first byte is never that of a pickle

_ATOMS = NUMBERS | {str}
_MOST_TENSORS = 4

_dumps, _Tensor = marshal.dumps, torch.Tensor
_imported: dict[str, types.ModuleType] = {}  # those whose import is known to have ended

Limits = tuple[int, int]  # a tensor is copied if it is within the first, or all so far the second
_Held = list[tuple[int, int, torch.UntypedStorage]]  # the memory that a message is read from


def encode_tensor(tensor: torch.Tensor, limits: Limits, loans: list[Loan]) -> bytes | None:
    """None if it is not plain. A large one is added to `loans`."""
    held: _Held = []
    record = _record(tensor, limits, held, loans)
    return record and _dumps(record, VERSION)


def encode_call(
    function: Any, args: tuple[Any, ...], limits: Limits | None, loans: list[Loan]
) -> bytes | None:
    """Without `limits`, no tensor is plain."""
    module, name = function.__module__, function.__name__
    if function.__qualname__ != name and type(function) is not types.BuiltinFunctionType:
        return None  # such as a closure, which goes by value even if a global has its name
    if type(module) is not str or getattr(sys.modules.get(module), name, None) is not function:
        return None
    if module == "__main__" and interactive_code.is_interactive(function):
        return None
    held: _Held = []
    written = [module, name]
    for value in args:
        if type(value) in _ATOMS:
            written.append(value)
        elif type(value) is _Tensor and limits and (record := _record(value, limits, held, loans)):
            written.append(record)
        else:
            return None
    try:
        return _dumps(written, VERSION)
    except ValueError:  # a string of over 2 GiB
        return None


def _record(tensor: torch.Tensor, limits: Limits, held: _Held, loans: list[Loan]) -> Any:
    """Its dtype, shape and strides, and its bytes or the number of their loan."""
    if len(held) == _MOST_TENSORS or not is_dense(tensor):
        return None
    storage = tensor.untyped_storage()  # before and after: another thread may give it a new one
    start, size, shape = tensor.data_ptr() - 1, tensor.nbytes, (*tensor.shape,)
    strides = None
    if not tensor.is_contiguous():  # as a gradient often is
        if (extent := extent_of(tensor)) > size:
            return None
        size, strides = extent, tensor.stride()
    if not size or start < 0 or tensor.untyped_storage() is not storage:
        return None
    total, end = size, start + size
    for other_start, other_end, _ in held:
        if start < other_end and other_start < end:  # they must arrive tied
            return None
        total += other_end - other_start
    held.append((start, end, storage))
    if size <= limits[0] or total <= limits[1]:
        return NAMES[tensor.dtype], shape, strides, MEMORY[start:end]
    loans.append(Loan(MEMORY[start:end], (storage,)))
    return NAMES[tensor.dtype], shape, strides, len(loans) - 1


def rebuild_call(written: list[Any], storages: Sequence[torch.UntypedStorage]) -> tuple[Any, ...]:
    module, name, *args = written
    found = _imported.get(module)
    if found is not sys.modules.get(module) or (function := getattr(found, name, None)) is None:
        function = _import(module, name)
    for at in range(len(args)) if args else ():
        if type(args[at]) is tuple:
            args[at] = rebuild_tensor(args[at], storages)
    return function, (*args,), None


def rebuild_tensor(record: Any, storages: Sequence[torch.UntypedStorage]) -> torch.Tensor:
    dtype, shape, strides, data = record
    strides = strides or row_major(shape)
    if type(data) is int:
        tensor: Any = empty_on_cpu((0,), (1,), DTYPES[dtype])
        return tensor.set_(storages[data], 0, shape, strides)
    tensor = empty_on_cpu(shape, strides, DTYPES[dtype])
    start = tensor.data_ptr() - 1
    MEMORY[start : start + len(data)] = data
    return tensor


def _import(module: str, name: str) -> Any:
    """As a pickle would, which waits while another thread is importing the module."""
    function = pickle.Unpickler(io.BytesIO(), fix_imports=False).find_class(module, name)
    _imported[module] = sys.modules[module]
    return function
