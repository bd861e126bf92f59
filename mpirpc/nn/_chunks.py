"""What runs on the owner of some rows of a remote table. The rows are one Parameter."""

from __future__ import annotations

import torch
from torch.nn import Parameter, functional

from mpirpc import RRef
from mpirpc._memory.pool import ask_for_huge_pages
from mpirpc._parameters.updates import updating
from mpirpc._parameters.versions import update_lock
from mpirpc._stand_ins import tensor
from mpirpc._state.remote import Chunk, chunk_of

_BLOCK_ELEMENTS = 1 << 18  # drawn from one seed


def build(
    chunk: Chunk, shape: tuple[int, int], dtype: torch.dtype, device: str, trains: bool
) -> RRef[Parameter]:
    weight = Parameter(torch.empty(shape, dtype=dtype, device=device), trains)
    if weight.is_cpu:  # with small pages, nearly every row of a lookup would miss the TLB
        ask_for_huge_pages(weight.untyped_storage())
    chunk.mark(weight)
    return RRef(weight)


def randomize(rref: RRef[Parameter], seed: int, padding_row: int | None) -> None:
    """Draw from N(0, 1). Each block of rows has its own seed, so any split gives the same table."""
    weight = rref.local_value().detach()
    chunk = chunk_of(rref.local_value())
    assert chunk is not None
    start, stop, width = chunk.rows.start, chunk.rows.stop, weight.shape[1]
    block = weight.new_empty((max(1, _BLOCK_ELEMENTS // max(1, width)), width), device="cpu")
    with updating([rref.local_value()]):
        for number in range(start // len(block), -(-stop // len(block))):
            block.normal_(generator=torch.Generator().manual_seed(seed + number))
            corner = number * len(block)
            first, last = max(start, corner), min(stop, corner + len(block))
            weight[first - start : last - start] = block[first - corner : last - corner]
        if padding_row is not None:
            weight[padding_row] = 0


def look_up(
    rref: RRef[Parameter],
    rows: torch.Tensor,
    padding_row: int | None,
    max_norm: float | None,
    norm_type: float,
    sparse: bool,
    has_gradient: bool,
) -> torch.Tensor:
    weight = rref.local_value()
    source, rows = weight if has_gradient else weight.detach(), rows.to(weight.device)
    with update_lock:
        if sparse or padding_row is not None or max_norm is not None:
            return functional.embedding(
                rows, source, padding_row, max_norm, norm_type, False, sparse
            )
        return source.index_select(0, rows)  # whose backward is several times quicker


def read(rref: RRef[Parameter]) -> torch.Tensor:
    with update_lock:  # a copy, since the next step may come before the reply has left
        return rref.local_value().detach().clone()


def write(rref: RRef[Parameter], rows: torch.Tensor, takes_dtype: bool) -> None:
    weight = rref.local_value()
    with updating([weight]):
        if takes_dtype:  # but it stays the same Parameter, which optimizers refer to
            weight.data = rows.to(weight.device)
        else:
            weight.detach().copy_(rows)


def convert(rref: RRef[Parameter], dtypes: dict[torch.dtype, torch.dtype]) -> None:
    weight = rref.local_value()
    with updating([weight]):
        weight.data = weight.data.to(dtypes.get(weight.dtype, weight.dtype))
        if weight.grad is not None:
            weight.grad = weight.grad.to(weight.dtype)


def describe(rref: RRef[Parameter]) -> tensor.Member:
    return tensor.describe(rref.local_value(), rref)
