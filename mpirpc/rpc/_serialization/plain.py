"""Writes the commonest values and calls with `marshal`, so that no pickler runs.

A pickler's fixed cost is a tenth of the time of an empty call, and a third of the time of a call
with one tensor.

A *plain value* is None, a number, or a dense tensor without gaps. A *plain call* is one of a
module-level function or class, with no keyword arguments, and with arguments that are plain values
or strings. The reader tells them apart by type: a tensor is written as a tuple, and a call as a
list of its module, its name and its arguments.

Each `encode_` function returns None for what is not plain, and `codec.py` then pickles it.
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

from mpirpc._memory.views import DTYPES, MEMORY, NAMES, Loan
from mpirpc.rpc._serialization import interactive_code
from mpirpc.rpc._serialization.dense import extent_of
from mpirpc.rpc._serialization.reducers import is_dense
from mpirpc.rpc._torch_private import empty_on_cpu

NUMBERS = frozenset((type(None), bool, int, float))
NAMED = frozenset((types.FunctionType, types.BuiltinFunctionType, type))
VERSION = 2  # of marshal's format; it interns nothing, and never begins as a pickle does

_ATOMS = NUMBERS | {str}
_MOST_TENSORS = 4

_dumps, _Tensor = marshal.dumps, torch.Tensor
_imported: dict[str, types.ModuleType] = {}  # the modules whose import is known to have finished

# A tensor is copied into the message if its size is within the first limit, or if the sizes of all
# tensors so far are within the second.
Limits = tuple[int, int]
# The range and the storage of each tensor so far.
_Held = list[tuple[int, int, torch.UntypedStorage]]


def encode_tensor(tensor: torch.Tensor, limits: Limits, loans: list[Loan]) -> bytes | None:
    """Return the body for one tensor, or None. A large tensor's memory is added to `loans`."""
    held: _Held = []
    record = _record(tensor, limits, held, loans)
    return record and _dumps(record, VERSION)


def encode_call(
    function: Any, args: tuple[Any, ...], limits: Limits | None, loans: list[Loan]
) -> bytes | None:
    """Return the body for a call, or None. Without `limits`, no tensor counts as plain."""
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
    """Return (dtype, shape, strides, data) for a tensor, or None if it is not plain.

    The data is a view of the tensor's bytes, or else the index of their loan.
    """
    if len(held) == _MOST_TENSORS or not is_dense(tensor):
        return None
    # Another thread may give the tensor a new storage. So hold it from before the address is read,
    # and check it again after. An address is one more than its index in `MEMORY`.
    storage = tensor.untyped_storage()
    start, size, shape = tensor.data_ptr() - 1, tensor.nbytes, (*tensor.shape,)
    strides = tensor.stride()  # also of a contiguous one, whose dimensions of size 1 may have any
    if not tensor.is_contiguous():  # as a gradient often is
        if (extent := extent_of(tensor)) > size:
            return None
        size = extent
    if not size or start < 0 or tensor.untyped_storage() is not storage:
        return None
    total, end = size, start + size
    for other_start, other_end, _ in held:
        # They overlap, and only `dense.py` keeps them tied.
        if start < other_end and other_start < end:
            return None
        total += other_end - other_start
    held.append((start, end, storage))
    if size <= limits[0] or total <= limits[1]:
        return NAMES[tensor.dtype], shape, strides, MEMORY[start:end]
    loans.append(Loan(MEMORY[start:end], (storage,)))
    return NAMES[tensor.dtype], shape, strides, len(loans) - 1


def rebuild_call(written: list[Any], storages: Sequence[torch.UntypedStorage]) -> tuple[Any, ...]:
    """Return (function, args, None) for what `encode_call` wrote."""
    module, name, *args = written
    found = _imported.get(module)
    if found is not sys.modules.get(module) or (function := getattr(found, name, None)) is None:
        function = _import(module, name)
    if args:
        for at, value in enumerate(args):
            if type(value) is tuple:
                args[at] = rebuild_tensor(value, storages)
    return function, (*args,), None


def rebuild_tensor(record: Any, storages: Sequence[torch.UntypedStorage]) -> torch.Tensor:
    dtype, shape, strides, data = record
    if type(data) is int:
        tensor: Any = empty_on_cpu((0,), (1,), DTYPES[dtype])
        return tensor.set_(storages[data], 0, shape, strides)
    tensor = empty_on_cpu(shape, strides, DTYPES[dtype])
    start = tensor.data_ptr() - 1
    MEMORY[start : start + len(data)] = data
    return tensor


def _import(module: str, name: str) -> Any:
    """Look a function up as pickle does, which waits while another thread imports its module.

    `sys.modules` alone would give the module half made.
    """
    function = pickle.Unpickler(io.BytesIO(), fix_imports=False).find_class(module, name)
    _imported[module] = sys.modules[module]
    return function
