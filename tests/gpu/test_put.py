"""Tensors of a GPU in a value of `put`."""

import pytest
import torch

import mpirpc
from tests.gpu.test_values import assorted
from tests.support import gpus
from tests.support.gpus import GPU, leads, on

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]
ROWS = pytest.mark.parametrize("rows", [7, 100_000])


def check_and_spoil(rref, rows, is_on_gpu):
    with on():
        found = rref.to_here()
        for name, expected in assorted("cpu", rows).items():
            device = GPU if is_on_gpu and name != "on the host" else torch.device("cpu")
            assert (type(found[name]), found[name].device) == (type(expected), device), name
            assert torch.equal(found[name].detach().cpu(), expected.detach()), name
        found["matrix"].zero_()
        assert not found["transposed"].cpu().any()


def put_and_read(rows, is_mapped):
    with on():
        value = assorted(GPU, rows)
        rref = mpirpc.put(value)
        value["matrix"].zero_()
    for _ in range(2):
        check_and_spoil(rref, rows, True)
        mpirpc.rpc_sync(1, check_and_spoil, (rref, rows, is_mapped))


@ROWS
@pytest.mark.rpc_options(device_maps=gpus.MAPS)
@leads
def test_they_come_to_the_gpu_that_the_readers_map_names(rows):
    put_and_read(rows, is_mapped=True)


@ROWS
@leads
def test_without_a_map_they_come_to_the_cpu_except_on_the_owner(rows):
    put_and_read(rows, is_mapped=False)


@gpus.SIZES
@leads
def test_put_copies_after_the_work_that_is_queued(size):
    with on():
        rref = mpirpc.put(gpus.late(size))
    assert torch.equal(mpirpc.rpc_sync(1, mpirpc.RRef.to_here, (rref,)), gpus.numbers(size))
