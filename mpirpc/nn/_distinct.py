"""The distinct ids of a lookup, and the step from their rows to a row for every id.

`np.unique` and `index_select` would do this job, but they sort twice: once for the ids, and again
in the backward pass, to add up the gradients of each row. Here one sort serves both.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional


class Distinct(NamedTuple):
    """A flat batch of ids, grouped by id. A *position* is an index into that batch."""

    ids: np.ndarray  # each once, ascending
    inverse: np.ndarray  # for each position, the index of its id in `ids`
    order: np.ndarray  # the positions, sorted by their ids
    starts: np.ndarray  # for each of `ids`, where its positions start in `order`


def distinct(batch: np.ndarray, limit: int) -> Distinct:
    """Group a flat batch of ids, all of which are at least 0 and below `limit`."""
    count, bits = len(batch), len(batch).bit_length()
    if limit.bit_length() + bits < 64:
        # Sorting each id with its position in the low bits is several times quicker than argsort.
        keys = (batch.astype(np.int64, copy=False) << bits) | np.arange(count)
        keys.sort()
        ascending, order = keys >> bits, keys & ((1 << bits) - 1)
    else:
        order = batch.argsort(kind="stable")
        ascending = batch[order].astype(np.int64)
    is_first = np.ones(count, bool)
    np.not_equal(ascending[1:], ascending[:-1], out=is_first[1:])
    (starts,) = is_first.nonzero()
    inverse = np.empty(count, np.int64)
    inverse[order] = is_first.cumsum() - 1
    return Distinct(ascending[starts], inverse, order, starts)


def expand(rows: torch.Tensor, found: Distinct) -> torch.Tensor:
    """Return a row for each position, given a row for each distinct id."""
    # A bag is the quicker kernel on the CPU. A GPU would add a popular id's gradients one by one.
    if rows.requires_grad and rows.is_cpu and rows.dtype is torch.float32 and rows.numel():
        return _Expand.apply(rows, found)
    return rows.index_select(0, torch.from_numpy(found.inverse).to(rows.device))


class _Expand(torch.autograd.Function):
    """`index_select`, whose backward sums each id's gradients as a bag, in one pass over them."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, found: Distinct) -> torch.Tensor:
        ctx.save_for_backward(torch.from_numpy(found.order), torch.from_numpy(found.starts))
        return rows.index_select(0, torch.from_numpy(found.inverse))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        order, starts = ctx.saved_tensors
        return functional.embedding_bag(order, gradients[0].contiguous(), starts, mode="sum"), None
