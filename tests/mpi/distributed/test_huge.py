"""Tensors over 2 GiB, whose sizes do not fit MPI's counts."""

import pytest
import torch
import torch.distributed as dist

pytestmark = [pytest.mark.mpi, pytest.mark.slow]

LENGTH = 2**28 + 1001  # of eight bytes each
PLACES = torch.tensor([0, 2**27 - 1, 2**27, 2**28 - 1, 2**28, LENGTH - 1])  # around each GiB


def test_over_two_gib(rank, size):
    """Only two ranks have such a tensor. On more ranks it is small, for the sake of memory."""
    length, places = (LENGTH, PLACES) if size == 2 else (1001, PLACES % 1001)
    pair = dist.new_group([0, 1])
    if rank > 1:
        return
    tensor = torch.ones(length, dtype=torch.int64)

    def mark(factor):
        tensor[places] = factor * places

    def check(factor, rest):
        assert torch.equal(tensor[places], factor * places)
        marked = places.unique()
        assert tensor.sum() == factor * marked.sum() + rest * (length - len(marked))

    mark(rank + 1)
    dist.all_reduce(tensor, group=pair)
    check(3, 2)

    mark(rank + 4)
    dist.broadcast(tensor, 1, pair)
    check(5, 2)

    mark(rank + 6)
    if rank == 0:
        dist.send(tensor, 1, pair)
    else:
        assert dist.recv(tensor, group=pair) == 0
    check(6, 2)

    mark(rank + 7)
    nothing, splits = tensor[:0], [[0, 0], [length, 0], [0, length]]
    if rank == 0:
        dist.all_to_all_single(nothing, tensor, splits[0], splits[2], pair)
    else:
        dist.all_to_all_single(tensor, nothing, splits[1], splits[0], pair)
    check(7, 2)
