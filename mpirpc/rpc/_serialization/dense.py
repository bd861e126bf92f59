"""Describes dense CPU tensors as blocks of memory, and rebuilds them. This is the general way.

Tensors whose memory overlaps share one block, and so share one storage on arrival: tied weights
stay tied. A block covers only the memory that its tensors use, so a small view of a large tensor
leaves the rest of the storage behind.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mpirpc._memory.views import DTYPES, NAMES, memory_at, span_of
from mpirpc._protocol.wire import TensorRecord
from mpirpc.rpc._torch_private import empty_on_cpu

_GAP_BYTES = 256  # gaps this small are cheaper to send than to squeeze out
_COMPARED = 64  # the most tensors that are checked, pair by pair, for shared elements

Block = memoryview | torch.UntypedStorage


def describe(tensors: list[torch.Tensor], blocks: list[memoryview]) -> list[TensorRecord]:
    """Append the tensors' blocks to `blocks`, and return a record for each tensor.

    A tensor with wide gaps between its elements is replaced, in `tensors`, by a compact copy.
    """
    if not all(map(torch.Tensor.is_contiguous, tensors)):
        return _describe_views(tensors, blocks)
    starts, sizes = list(map(torch.Tensor.data_ptr, tensors)), [t.nbytes for t in tensors]
    ends = sorted(map(operator.add, starts, sizes))
    if any(map(operator.lt, sorted(starts)[1:], ends)):  # some overlap
        return _describe_views(tensors, blocks)
    # This is nearly always the case: each tensor is contiguous and overlaps no other. It takes a
    # third of the time of the general one.
    first = len(blocks)
    blocks += map(memory_at, starts, sizes)
    numbered = enumerate(tensors, first)
    return [(at, NAMES[t.dtype], (*t.shape,), t.stride(), 0) for at, t in numbered]


def _describe_views(tensors: list[torch.Tensor], blocks: list[memoryview]) -> list[TensorRecord]:
    """Like `describe`, for any strides. It first groups the tensors whose address ranges
    overlap."""
    spans = sorted((tensor.data_ptr(), extent_of(tensor), at) for at, tensor in enumerate(tensors))
    records: list[Any] = [None] * len(spans)
    groups: list[list[tuple[int, int, int]]] = []
    end = 0
    for span in spans:
        start, extent, at = span
        if not extent:
            records[at] = _alone(tensors, at, 0, blocks)
        elif start < end:
            groups[-1].append(span)
        else:
            groups.append([span])
        end = max(end, start + extent)
    for group in groups:
        if len(group) == 1 or not _share_block(tensors, group, blocks, records):
            for _, extent, at in group:
                records[at] = _alone(tensors, at, extent, blocks)
    return records


def extent_of(tensor: torch.Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return span_of(tensor.shape, tensor.stride()) * tensor.itemsize


def _alone(
    tensors: list[torch.Tensor], at: int, extent: int, blocks: list[memoryview]
) -> TensorRecord:
    """Give one tensor a block of its own, and return its record."""
    tensor = tensors[at]
    if extent > tensor.nbytes + _GAP_BYTES:
        tensor = tensors[at] = tensor.clone()
        extent = tensor.nbytes
    blocks.append(memory_at(tensor.data_ptr(), extent))
    return len(blocks) - 1, NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride(), 0


def _share_block(
    tensors: list[torch.Tensor],
    group: list[tuple[int, int, int]],
    blocks: list[memoryview],
    records: list[Any],
) -> bool:
    """Put a group of tensors in one block, and fill in their records.

    Return False, and change nothing, if they must go separately: when their dtypes cannot all be
    aligned in one storage, or when the block would be mostly gaps and they share no element.
    """
    members = [tensors[at] for _, _, at in group]
    widest = max(members, key=lambda tensor: tensor.itemsize)
    start = group[0][0] - (group[0][0] - widest.data_ptr()) % widest.itemsize
    size = max(address + extent for address, extent, _ in group) - start
    if any((tensor.data_ptr() - start) % tensor.itemsize for tensor in members):
        return False
    is_sparse = size > sum(tensor.nbytes for tensor in members) + _GAP_BYTES
    if is_sparse and len(members) <= _COMPARED and not _any_share(members, start, size):
        return False  # such as two columns of a matrix
    for tensor, (address, _, at) in zip(members, group, strict=True):
        offset = (address - start) // tensor.itemsize
        name = NAMES[tensor.dtype]
        records[at] = (len(blocks), name, tuple(tensor.shape), tensor.stride(), offset)
    blocks.append(memory_at(start, size))
    return True


def _any_share(tensors: list[torch.Tensor], start: int, size: int) -> bool:
    """Return whether any two tensors have an element in common, and not just a range."""
    memory = memory_at(start, size)
    arrays = [
        np.ndarray(
            tuple(tensor.shape),
            f"V{tensor.itemsize}",
            memory,
            tensor.data_ptr() - start,
            [stride * tensor.itemsize for stride in tensor.stride()],
        )
        for tensor in tensors
    ]
    return any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def rebuild(records: Sequence[TensorRecord], blocks: list[Block]) -> list[torch.Tensor]:
    """Return the tensors for these records.

    A block that is a storage is used as it is. One that is bytes of the body is copied into a new
    storage, which takes its place in `blocks`.
    """
    tensors = []
    for at, name, shape, strides, offset in records:
        if isinstance(block := blocks[at], memoryview):
            blocks[at] = storage = torch.UntypedStorage(len(block))
            memory_at(storage.data_ptr(), len(block))[:] = block
        tensor: Any = empty_on_cpu((0,), (1,), DTYPES[name])
        tensors.append(tensor.set_(blocks[at], offset, shape, strides))
    return tensors


def sharing_blocks(
    records: Sequence[TensorRecord], tensors: Sequence[torch.Tensor]
) -> list[list[torch.Tensor]]:
    """Return the groups of tensors that lie in one block."""
    groups = defaultdict(list)
    for record, tensor in zip(records, tensors, strict=True):
        groups[record[0]].append(tensor)
    return [group for group in groups.values() if len(group) > 1]
