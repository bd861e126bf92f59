import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from mpirpc._mpi.transfer import collectives, rounds
from tests.support.data import (
    DTYPES,
    direct_and_relayed,
    on_devices,
    ops_for,
    reduced,
    same,
    strided,
    values,
)

pytestmark = pytest.mark.mpi

reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@pytest.fixture(params=["small", "large"])
def length(request, monkeypatch):
    """Lengths that take each algorithm. The large one has several steps, the last one ragged."""
    if request.param == "large":
        monkeypatch.setattr(rounds, "HOST_AWARE_BYTES", 16)
        monkeypatch.setattr(collectives, "SMALL_BYTES", 8)
        monkeypatch.setattr(rounds, "SLICE_BYTES", 128)
    return 131


def check(name, actual, inputs):
    expected = reduced(name, inputs)
    if name == "AVG" and expected.is_complex():  # torch divides these by a reciprocal
        torch.testing.assert_close(actual.cpu(), expected)
    else:
        same(actual, expected, f"{name} of {expected.dtype}")


@on_devices
@direct_and_relayed
def test_every_reduction_of_every_dtype(rank, size, length, device):
    for dtype in DTYPES:
        inputs = [values(each, (size, length), dtype) for each in range(size)]
        mine = inputs[rank].to(device)
        for name, op in ops_for(dtype):
            tensor = mine[0].clone()
            dist.all_reduce(tensor, op)
            check(name, tensor, [each[0] for each in inputs])

            tensor = mine[0].clone()
            dist.reduce(tensor, size - 1, op)
            if rank == size - 1:
                check(name, tensor, [each[0] for each in inputs])
            else:
                same(tensor, inputs[rank][0])

            reduce_scatter_single(tensor, mine, op)
            check(name, tensor, [each[rank] for each in inputs])
        same(mine, inputs[rank])


@pytest.mark.parametrize("async_op", [False, True])
def test_the_smallest_reductions_and_those_just_too_long_for_the_tally(rank, size, async_op):
    def all_reduce(tensor, op=ReduceOp.SUM):
        if work := dist.all_reduce(tensor, op, async_op=async_op):
            work.wait()
        return tensor

    for dtype in DTYPES:
        for length in (1, 3, 15, 16, 31, 32):
            inputs = [values(each, (length,), dtype) for each in range(size)]
            for name, op in ops_for(dtype):
                check(name, all_reduce(inputs[rank].clone(), op), inputs)
    for dtype in (torch.int32, torch.int64, torch.float32, torch.float64):
        limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        extremes = torch.tensor([limits.max, limits.min, -1], dtype=dtype)
        same(all_reduce(extremes.clone()), extremes * size)


def test_results_equal_those_of_gloo(rank, gloo):
    for dtype in (torch.float32, torch.bfloat16, torch.int8, torch.int64, torch.complex64):
        for name, op in ops_for(dtype):
            if name != "AVG":
                ours, theirs = values(rank, (37,), dtype), values(rank, (37,), dtype)
                dist.all_reduce(ours, op)
                dist.all_reduce(theirs, op, group=gloo)
                same(ours, theirs, f"{name} of {dtype}")


@direct_and_relayed
def test_all_ranks_get_the_same_bits(rank, size):
    for count in (5, 700_001):
        inputs = [torch.randn(count, generator=torch.manual_seed(each)) for each in range(size)]
        tensor = inputs[rank].clone()
        dist.all_reduce(tensor)
        torch.testing.assert_close(tensor, sum(inputs))
        first = tensor.clone()
        dist.broadcast(first, 0)
        same(tensor, first)


@pytest.mark.filterwarnings("error")
@direct_and_relayed
def test_nan_and_infinity_reach_every_rank(rank, size, length):
    for dtype in (torch.float32, torch.float16):
        inputs = [torch.ones(length, dtype=dtype) for _ in range(size)]
        inputs[0][0] = inputs[-1][1] = torch.nan
        inputs[0][2], inputs[1][2] = torch.inf, -torch.inf
        for name, op in ops_for(dtype):
            tensor = inputs[rank].clone()
            dist.all_reduce(tensor, op)
            torch.testing.assert_close(tensor, reduced(name, inputs), equal_nan=True)


@direct_and_relayed
def test_a_mean_does_not_overflow_where_its_sum_would(rank):
    for dtype, value in ((torch.float16, 60000), (torch.int64, 2**63 - 1), (torch.int8, -128)):
        tensor = torch.full((3,), value, dtype=dtype)
        dist.all_reduce(tensor, ReduceOp.AVG)
        assert tensor.tolist() == [value] * 3


@direct_and_relayed
def test_narrow_floats_are_rounded_once(rank, size):
    inputs = torch.randint(-255, 256, (size, 70_001), generator=torch.manual_seed(0)).bfloat16()
    dist.all_reduce(tensor := inputs[rank].clone())
    same(tensor, inputs.double().sum(0).bfloat16())


@direct_and_relayed
def test_uneven_reduce_scatter(rank, size, length):
    inputs = [[values(9 * a + b, (b * length,)) for b in range(size)] for a in range(size)]
    output = strided(torch.empty(rank * length))
    dist.reduce_scatter(output, [strided(each) for each in inputs[rank]], ReduceOp.MAX)
    check("MAX", output, [each[rank] for each in inputs])


@direct_and_relayed
def test_reduce_scatter_into_its_own_input(rank, size, length):
    inputs = [values(each, (size, length)) for each in range(size)]
    for place in (rank, 0):
        joined = inputs[rank].clone()
        reduce_scatter_single(joined[place], joined)
        check("SUM", joined[place], [each[rank] for each in inputs])


def test_premultiplied_sum(rank, size):
    op = dist._make_nccl_premul_sum(rank + 0.5)
    expected = sum(values(each, (size,)) * (each + 0.5) for each in range(size))
    tensor, output = values(rank, (size,)), torch.empty(1)
    reduce_scatter_single(output, tensor, op)
    dist.all_reduce(tensor, op)
    same(tensor, expected)
    assert output == expected[rank]


@on_devices
@pytest.mark.parametrize("name", ["SUM", "AVG"])
@direct_and_relayed
def test_sparse_all_reduce(rank, size, name, device):
    def sparse(each):  # rank 0 has no entries, and the others have repeated ones
        indices = torch.tensor([[each, 0, 0] * each], dtype=torch.long)
        entries = values(each, (3 * each, 2))
        return torch.sparse_coo_tensor(indices, entries, (size + 1, 2), check_invariants=True)

    tensor = sparse(rank).to(device)
    (result,) = dist.all_reduce(tensor, getattr(ReduceOp, name), async_op=True).get_future().wait()
    assert result.is_sparse
    check(name, tensor.to_dense(), [sparse(each).to_dense() for each in range(size)])


def test_a_group_of_one(rank, size):
    group, _ = dist.new_subgroups(1)
    for dtype in (torch.float32, torch.bfloat16, torch.int8):
        for _, op in ops_for(dtype):
            tensor, output = values(rank, (50_000,), dtype), torch.empty(50_000, dtype=dtype)
            dist.all_reduce(tensor, op, group)
            reduce_scatter_single(output, tensor, op, group)
            same(output, values(rank, (50_000,), dtype))
