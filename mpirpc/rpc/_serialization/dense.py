"""Dense CPU tensors as blocks of memory, and back.

Tensors whose memory overlaps share one block, and so one storage on arrival. A block covers only
what its tensors do, so a small view leaves the rest of its storage behind.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mpirpc._memory.views import DTYPES, NAMES, memory_at, row_major
from mpirpc._protocol.wire import TensorRecord
from mpirpc.rpc._torch_private import empty_on_cpu

_GAP_BYTES = 256  # gaps this small are cheaper to send than to squeeze out
_COMPARED = 64

Block = memoryview | torch.UntypedStorage


def describe(tensors: list[torch.Tensor], blocks: list[memoryview]) -> list[TensorRecord]:
    """Append the tensors' memory to `blocks`. A tensor with wide gaps is replaced by a copy."""
    if not all(map(torch.Tensor.is_contiguous, tensors)):
        return _describe_views(tensors, blocks)
    starts, sizes = list(map(torch.Tensor.data_ptr, tensors)), [t.nbytes for t in tensors]
    ends = sorted(map(operator.add, starts, sizes))
    if any(map(operator.lt, sorted(starts)[1:], ends)):  # some overlap
        return _describe_views(tensors, blocks)
    # Nearly always each tensor is contiguous and by itself, which takes a third of the time.
    first = len(blocks)
    blocks += map(memory_at, starts, sizes)
    return [(at, NAMES[t.dtype], (*t.shape,), None, 0) for at, t in enumerate(tensors, first)]


def _describe_views(tensors: list[torch.Tensor], blocks: list[memoryview]) -> list[TensorRecord]:
    spans = sorted((tensor.data_ptr(), extent_of(tensor), at) for at, tensor in enumerate(tensors))
    records: list[Any] = [None] * len(spans)
    groups: list[list[tuple[int, int, int]]] = []
    end = 0
    for span in spans:
        if span[0] < end and span[1]:
            groups[-1].append(span)
        elif span[1]:
            groups.append([span])
        else:
            records[span[2]] = _alone(tensors, span[2], 0, blocks)
        end = max(end, span[0] + span[1])
    for group in groups:
        if len(group) == 1 or not _share_block(tensors, group, blocks, records):
            for _, extent, at in group:
                records[at] = _alone(tensors, at, extent, blocks)
    return records


def extent_of(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.itemsize


def _alone(
    tensors: list[torch.Tensor], at: int, extent: int, blocks: list[memoryview]
) -> TensorRecord:
    tensor = tensors[at]
    strides = None
    if not tensor.is_contiguous():
        if extent > tensor.nbytes + _GAP_BYTES:
            tensor = tensors[at] = tensor.clone()
            extent = tensor.nbytes
        strides = tensor.stride()
    blocks.append(memory_at(tensor.data_ptr(), extent))
    return len(blocks) - 1, NAMES[tensor.dtype], tuple(tensor.shape), strides, 0


def _share_block(
    tensors: list[torch.Tensor],
    group: list[tuple[int, int, int]],
    blocks: list[memoryview],
    records: list[Any],
) -> bool:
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
    """Ordinary tensors from blocks, each of which is a storage or bytes to be copied."""
    tensors = []
    for at, name, shape, strides, offset in records:
        if isinstance(block := blocks[at], memoryview):
            blocks[at] = storage = torch.UntypedStorage(len(block))
            memory_at(storage.data_ptr(), len(block))[:] = block
        tensor: Any = empty_on_cpu((0,), (1,), DTYPES[name])
        tensors.append(tensor.set_(blocks[at], offset, shape, strides or row_major(shape)))
    return tensors
