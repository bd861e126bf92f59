"""Describes all of a message's tensors as one table, if each is contiguous and overlaps no other.

That is the usual case, as in a state dict. Both ends cache the tables that they have seen, so
sending the same shapes again costs no work for each tensor's dtype and shape.

The small tensors are joined in the body. Each gets memory of its own on arrival, so that keeping or
saving one does not keep them all.
"""

from __future__ import annotations

import functools
import itertools
import marshal
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from mpirpc._memory.views import DTYPES, MEMORY, NAMES, memory_at
from mpirpc.rpc._torch_private import empty_on_cpu

_REMEMBERED_TABLES = 32
_REMEMBERED_TENSORS = 2048  # a table with more than this is not cached

_Tensor = torch.Tensor
_dtype_of, _shape_of = operator.attrgetter("dtype"), operator.attrgetter("shape")


class Table:
    """The dtypes, shapes and strides of a message's tensors, and which of them are large.

    A tensor is small if its size is within the first of the `limits`. All are small if their total
    is within the second.
    """

    def __init__(
        self,
        dtypes: Sequence[torch.dtype],
        shapes: Sequence[Sequence[int]],
        strides: Sequence[tuple[int, ...]],  # those of dimensions of size 1 may be anything
        limits: tuple[int, int],
    ) -> None:
        inline_bytes, whole_bytes = limits
        plain_shapes = [*map(tuple, shapes)]
        names = [NAMES[dtype] for dtype in dtypes]
        self.packed = marshal.dumps((names, plain_shapes, [*strides], limits))  # for the envelope
        self.sizes = [
            math.prod(shape) * dtype.itemsize for dtype, shape in zip(dtypes, shapes, strict=True)
        ]
        self.small_bytes = sum(self.sizes)
        self.large: list[int] = []  # the indices of the tensors that travel beside the message
        if self.small_bytes > whole_bytes:
            self.large = [at for at, size in enumerate(self.sizes) if size > inline_bytes]
            self.small_bytes -= sum(self.sizes[at] for at in self.large)
        self._forms = [*zip(plain_shapes, strides, dtypes, strict=True)]

    def rebuild(
        self, small: memoryview, storages: Sequence[torch.UntypedStorage]
    ) -> list[torch.Tensor]:
        """Return the tensors, given the joined bytes of the small ones and the others' storages."""
        tensors: list[torch.Tensor] = []
        end, large = 0, dict(zip(self.large, storages, strict=True)) if self.large else {}
        for form, size in zip(self._forms, self.sizes):  # noqa: B905
            if large and len(tensors) in large:
                tensor: Any = empty_on_cpu((0,), (1,), form[2])
                tensor.set_(large[len(tensors)], 0, form[0], form[1])
            else:
                tensor = empty_on_cpu(*form)
                if size:
                    start, end = tensor.data_ptr() - 1, end + size
                    MEMORY[start : start + size] = small[end - size : end]
            tensors.append(tensor)
        return tensors


_remembered = functools.lru_cache(_REMEMBERED_TABLES)(Table)


def describe(
    tensors: list[torch.Tensor], limits: tuple[int, int]
) -> tuple[Table, list[memoryview]] | None:
    """Return the tensors' table and their blocks, or None if a table cannot describe them."""
    if len(tensors) == 1 and (tensor := tensors[0]).is_contiguous():  # it needs no sorting
        table = _remembered((tensor.dtype,), (tensor.shape,), (tensor.stride(),), limits)
        return table, [memory_at(tensor.data_ptr(), table.sizes[0])]
    if not all(map(_Tensor.is_contiguous, tensors)):
        return None
    make = _remembered if len(tensors) <= _REMEMBERED_TENSORS else Table
    dtypes, shapes = (*map(_dtype_of, tensors),), (*map(_shape_of, tensors),)
    table = make(dtypes, shapes, (*map(_Tensor.stride, tensors),), limits)
    starts = [*map(_Tensor.data_ptr, tensors)]
    if 0 in itertools.compress(starts, table.sizes):  # another thread has freed one's storage
        return None
    ends = [*map(operator.add, starts, table.sizes)]
    if len(starts) > 1 and any(map(operator.lt, sorted(starts)[1:], sorted(ends))):  # some overlap
        return None
    return table, [MEMORY[start - 1 : end - 1] for start, end in zip(starts, ends)]  # noqa: B905


def _parse(packed: bytes) -> Table:
    names, *rest = marshal.loads(packed)
    return Table([DTYPES[name] for name in names], *rest)


_parse_remembered = functools.lru_cache(_REMEMBERED_TABLES)(_parse)


def read(packed: bytes) -> Table:
    """Return the table that `Table.packed` describes."""
    return _parse_remembered(packed) if len(packed) <= 32 * _REMEMBERED_TENSORS else _parse(packed)
