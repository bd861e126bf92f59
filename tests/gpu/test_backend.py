"""The "mpi" backend, resharding and checkpoints on tensors that side streams have yet to write."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mpirpc.distributed  # noqa: F401  (registers the backend)
from mpirpc import MpirpcError, checkpoint, sharding
from mpirpc._memory.gpu import buffers
from mpirpc.errors import LimitError
from mpirpc.sharding import ChunkShardingSpec
from tests.support import gpus
from tests.support.gpus import GPU, LARGE, SIZES, SMALL, holds, late, needs, numbers, on
from tests.support.peers import world

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore::FutureWarning")]
ROUTES = pytest.mark.parametrize("route", ["host", "mpi"], indirect=True)


@pytest.mark.parametrize("async_op", [False, True])
@needs("_access._stream_when_ready:hold_host", "_access._on_side_stream:hold_host")
def test_all_reduce_comes_after_the_stream_and_is_ready_for_any(rank, async_op):
    with on():
        tensor = late(SMALL, 2 * rank)
        work = dist.all_reduce(tensor, dist.ReduceOp.AVG, async_op=async_op)
    if async_op:
        work.wait()
    with on():
        assert holds(tensor, SMALL, 1)


@ROUTES
@SIZES
def test_the_collectives_that_only_move_data(rank, size, route):
    with on():
        dist.broadcast(copy := late(size, rank), 1)
        dist.all_gather_into_tensor(joined := late(2 * size, 9), late(size, rank * size))
        dist.all_gather(parts := [late(size, 9), late(size, 9)], late(size, rank))
        dist.all_to_all_single(swapped := late(2 * size, 9), late(2 * size, rank))
        received = late(size, 9)
        works = [dist.irecv(received, 1 - rank), dist.isend(late(size, rank), 1 - rank)]
    for work in works:
        work.wait()
    assert holds(copy, size, 1) and holds(joined, 2 * size) and holds(received, size, 1 - rank)
    assert holds(parts[0], size, 0) and holds(parts[1], size, 1)
    assert holds(swapped[:size], size, rank * size) and holds(swapped[size:], size, rank * size + 1)


def test_an_asynchronous_collective_waits_for_its_own_stream_only(rank):
    other = dist.new_group()
    dist.all_reduce(late(SMALL), group=other)
    with gpus.stalled() as stream:
        with on(stream):
            work = dist.all_reduce(tensor := late(SMALL), dist.ReduceOp.MAX, async_op=True)
        with on():
            dist.all_reduce(beside := late(SMALL, rank), dist.ReduceOp.MAX, group=other)
            assert holds(beside, SMALL, 1) and not work.is_completed()
    work.wait()
    assert holds(tensor, SMALL)


def test_a_waiter_comes_after_a_futures_callback(rank):
    def add_one(future):
        gpus.delay()
        return future.value()[0] + 1

    with on():
        work = dist.all_reduce(late(SMALL, rank), dist.ReduceOp.MAX, async_op=True)
        future = work.get_future().then(add_one)
    with on():
        assert holds(future.wait(), SMALL, 2)


@gpus.simulated_only
def test_a_collective_with_no_pinned_memory_makes_do_with_other(rank):
    with on(), gpus.steered(largest_pinned=[64, 2**62][rank]):
        dist.all_reduce(tensor := late(SMALL, rank), dist.ReduceOp.MAX)
    assert holds(tensor, SMALL, 1)


def test_a_collective_pins_no_more_than_its_share(rank, monkeypatch):
    sizes, pinned = [], buffers.pinned
    monkeypatch.setattr(buffers, "pinned", lambda *terms: sizes.append(terms[0]) or pinned(*terms))
    monkeypatch.setattr("mpirpc.distributed._access._PINNED_BYTES", 8 * LARGE)
    with on():
        dist.all_gather(parts := [late(LARGE, 9), late(LARGE, 9)], late(LARGE, rank))
    assert sizes == [(LARGE,)] * 2 and holds(parts[0], LARGE) and holds(parts[1], LARGE, 1)


@gpus.simulated_only
def test_a_collective_with_no_gpu_memory_fails_only_where_a_result_needs_some(rank):
    columns = torch.view_as_complex(late(400, rank).view(20, 10, 2))[:, 1::2].conj()
    mine = torch.zeros_like(columns, memory_format=torch.contiguous_format)
    strided = late(2 * SMALL)[::2]
    problem = f"rank 0: all_reduce cannot store its result: it has no room for 400 bytes on {GPU}"
    with gpus.steered(largest_on_device=[64, 2**62][rank]):
        dist.group.WORLD.broadcast([mine if rank else columns], 0).wait()
        with contextlib.nullcontext() if rank else pytest.raises(LimitError, match=problem):
            dist.all_reduce(strided, dist.ReduceOp.MAX)
    if rank:
        expected = torch.view_as_complex(numbers(400).view(20, 10, 2))[:, 1::2].conj()
        assert torch.equal(mine.cpu(), expected) and torch.equal(strided.cpu(), numbers(200)[::2])
    dist.all_reduce(tensor := late(SMALL, rank), dist.ReduceOp.MAX)
    assert holds(tensor, SMALL, 1)


def small_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))


def check_training(model, device, rank, whole=lambda parameter: parameter):
    reference, batches = small_model(), torch.randn(3, 2, 5, 8)
    for each, picked in ((model, batches[:, rank].to(device)), (reference, batches)):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for batch in picked:
            optimizer.zero_grad()
            each(batch).square().mean().backward()
            optimizer.step()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(found).detach().cpu(), expected.detach())


def test_ddp_on_a_side_stream(rank):
    with on():
        check_training(DistributedDataParallel(small_model().to(GPU)), GPU, rank)


def test_fsdp2(rank):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, GPU.type)
    model = small_model().to(GPU)
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    check_training(model, GPU, rank, lambda parameter: parameter.full_tensor())


@pytest.fixture
def mixed(request, monkeypatch):
    for name in ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(request.param, "mpi://" if "mpirpc" in request.param else None)
    assert dist.get_backend() == request.param
    yield dist.get_rank()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "mixed", [f"{GPU.type}:mpi,cpu:gloo", f"cpu:gloo,{GPU.type}:mpirpc"], indirect=True
)
def test_a_mixed_group_gives_each_device_to_its_backend(mixed):
    rank, group = mixed, dist.new_group([0, 1])
    for each in (dist.group.WORLD, group):
        entered = each.collectives_entered()
        dist.all_reduce(on_cpu := numbers(4, rank), dist.ReduceOp.MAX, each)
        dist.all_gather_into_tensor(joined := torch.zeros(8), numbers(4, 4 * rank), each)
        dist.reduce_scatter_tensor(part := torch.zeros(4), numbers(8), dist.ReduceOp.MAX, each)
        dist.all_to_all_single(swapped := torch.zeros(2), numbers(2, 2 * rank), group=each)
        batch = [dist.P2POp(dist.irecv, received := torch.zeros(4), 1 - rank, each)]
        batch.append(dist.P2POp(dist.isend, numbers(4, rank), 1 - rank, each))
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        dist.barrier(each)
        assert each.collectives_entered() == entered and type(batch[0].group) is dist.ProcessGroup
        assert torch.equal(on_cpu, numbers(4, 1)) and torch.equal(joined, numbers(8))
        assert torch.equal(part, numbers(4, 4 * rank)) and swapped.tolist() == [rank, rank + 2]
        assert torch.equal(received, numbers(4, 1 - rank))
        dist.all_reduce(on_gpu := late(SMALL, rank), dist.ReduceOp.MAX, each)
        assert each.collectives_entered() == entered + 1 and holds(on_gpu, SMALL, 1)
    check_training(DistributedDataParallel(small_model()), "cpu", rank)


@pytest.mark.parametrize("mixed", [f"{GPU.type}:mpi,cpu:gloo"], indirect=True)
def test_a_mixed_group_splits_into_mixed_groups(mixed):
    both = dist.split_group(split_ranks=[[1, 0]], group_desc="both")
    assert dist.get_backend(both) == dist.get_backend() and both.group_desc == "both"
    entered = both.collectives_entered()
    dist.all_reduce(on_cpu := numbers(4, mixed), dist.ReduceOp.MAX, both)
    dist.all_reduce(on_gpu := late(SMALL, mixed), dist.ReduceOp.MAX, both)
    assert torch.equal(on_cpu, numbers(4, 1)) and holds(on_gpu, SMALL, 1)
    assert both.collectives_entered() == entered + 1
    alone = dist.split_group(both, [[1]])
    nothing = dist.GroupMember.NON_GROUP_MEMBER if torch.__version__ >= "2.14" else None
    assert dist.get_process_group_ranks(alone) == [1] if mixed else alone == nothing
    if mixed:  # the other rank is not there for this one
        assert dist.get_process_group_ranks(dist.split_group(alone, [[0]])) == [1]
    dist.split_group(split_ranks=[[1]])
    for later in (dist.new_group(), dist.split_group(split_ranks=[[0, 1]])):
        dist.all_reduce(on_cpu := numbers(4), group=later)
        assert torch.equal(on_cpu, 2 * numbers(4))
    for wrong in (None, [[]], [[0], [0, 1]], [[2]]):
        with pytest.raises(ValueError, match="needs lists of distinct ranks from 0 to 1"):
            dist.split_group(split_ranks=wrong)


@pytest.mark.skipif(gpus.IS_SIMULATED or not dist.is_nccl_available(), reason="needs NCCL")
@pytest.mark.parametrize("mixed", ["cpu:mpi,cuda:nccl"], indirect=True)
def test_mpi_beside_nccl(mixed):
    dist.all_reduce(on_cpu := numbers(4, mixed), dist.ReduceOp.MAX)
    assert torch.equal(on_cpu, numbers(4, 1))
    # NCCL refuses two ranks on one GPU.
    for alone in (dist.new_subgroups(1)[0], dist.split_group(split_ranks=[[0], [1]])):
        entered = alone.collectives_entered()
        dist.all_reduce(on_gpu := late(SMALL), group=alone)
        assert holds(on_gpu, SMALL) and alone.collectives_entered() == entered
    dist.barrier()


def spec(dimension, *devices):
    return ChunkShardingSpec(dimension, [f"rank:{n}/{each}" for n, each in enumerate(devices)])


def late_rows(rows=2000, columns=2000):
    tensor = sharding.zeros(spec(0, GPU, GPU), rows, columns)
    share = rows * columns // 2
    tensor.local_tensor().copy_(late(share, world().rank * share).view(-1, columns))
    return tensor, numbers(rows * columns).view(rows, columns)


@needs("staged.is_ready:has_passed", "staged._copy_out:has_passed", "staged._copy_in:has_passed")
def test_resharding_from_a_side_stream():
    with on():
        tensor, whole = late_rows()
        columns = tensor.reshard(spec(1, GPU, GPU)).local_tensor()
        assert torch.equal(columns.cpu(), whole.chunk(2, 1)[world().rank])


@ROUTES
def test_resharding_between_a_gpu_and_the_host(route):
    with on():
        tensor, whole = late_rows()
        mixed = tensor.reshard(spec(1, "cpu", GPU))
        assert torch.equal(mixed.local_tensor().cpu(), whole.chunk(2, 1)[world().rank])
        rows = mixed.reshard(spec(0, GPU, "cpu")).local_tensor()
        assert torch.equal(rows.cpu(), whole.chunk(2)[world().rank])


@gpus.simulated_only
@pytest.mark.parametrize("control", ["largest_on_device", "largest_pinned"])
def test_resharding_with_no_memory_fails_the_one_call_on_every_rank(control):
    tensor, whole = late_rows()
    gpus.empty_the_ring()
    problem = r"rank 0" if world().rank else rf"rank 0.* [\d,]+ bytes .*{GPU}"
    with (
        gpus.steered(**{control: [64, 2**62][world().rank]}),
        pytest.raises(MpirpcError, match=problem),
    ):
        tensor.reshard(spec(1, GPU, GPU))
    columns = tensor.reshard(spec(1, GPU, GPU)).local_tensor()
    assert torch.equal(columns.cpu(), whole.chunk(2, 1)[world().rank])


@needs("staging.copy_to_host:hold_host")
def test_async_save_takes_the_state_as_the_stream_has_it_at_the_call(tmp_path, removed_wait):
    first = 7 * bool(removed_wait)  # or the pinned buffers of the last run would be right already
    with on():
        state = {"small": late(SMALL, first), "turned": late(LARGE).view(1000, -1).T}
        future = checkpoint.async_save(state, tmp_path / "saved", collective=False)
        for tensor in state.values():
            tensor.zero_()
        future.result()
        checkpoint.load(state, tmp_path / "saved", collective=False)
        assert holds(state["small"], SMALL, first) and holds(state["turned"].T.flatten(), LARGE)


def test_save_and_load_come_after_the_stream(tmp_path):
    with on():
        checkpoint.save([late(LARGE, 5)], tmp_path / "saved", collective=False)
        checkpoint.load(state := [late(LARGE)], tmp_path / "saved", collective=False)
    assert holds(state[0], LARGE, 5)


@gpus.simulated_only
def test_async_save_with_no_pinned_memory_says_so(tmp_path):
    state = [late(7777)]
    problem = f"31,108 bytes of pinned memory for {GPU}"
    with gpus.steered(largest_pinned=64), pytest.raises(MpirpcError, match=problem):
        checkpoint.async_save(state, tmp_path / "saved", collective=False).result()


@pytest.mark.skipif(gpus.IS_SIMULATED, reason="the simulated GPU cannot copy a conjugate view")
def test_async_save_resolves_conjugate_and_negative_views(tmp_path):
    values = torch.complex(numbers(4), numbers(4, 1))
    for name in ("warm", "late"):
        on_gpu = values.to(GPU)
        gpus.delay()
        state = [on_gpu.conj(), on_gpu[:1].conj().imag]
        checkpoint.async_save(state, tmp_path / name, collective=False).result()
        checkpoint.load(found := [values * 0, torch.zeros(1)], tmp_path / name, collective=False)
        assert torch.equal(found[0], values.conj()) and found[1].tolist() == [-1]


def test_async_save_pins_little_more_than_the_state(tmp_path, monkeypatch):
    sizes, pinned = [], buffers.pinned
    monkeypatch.setattr(buffers, "pinned", lambda *terms: sizes.append(*terms[0]) or pinned(*terms))
    state = [late(size, at) for at, size in enumerate([1152, 4304, 1, 0, 33] * 20)]
    checkpoint.async_save(state, tmp_path / "saved", collective=False).result()
    rounded_up = sum(1 << (size - 1).bit_length() for size in sizes)
    assert 1 <= rounded_up / sum(tensor.nbytes for tensor in state) < 1.15
    found = [torch.zeros(len(tensor)) for tensor in state]
    checkpoint.load(found, tmp_path / "saved", collective=False)
    assert all(torch.equal(tensor, numbers(len(tensor), at)) for at, tensor in enumerate(found))


def test_a_closed_store_says_that_it_has_no_key_and_raises_otherwise():
    dist.init_process_group("mpi")
    store = dist.distributed_c10d._get_default_store()
    store.set(key := f"key {dist.get_rank()}", "value")
    assert store.check([key])
    dist.destroy_process_group()
    assert not store.check([key])  # NCCL's heartbeat goes on asking
    with pytest.raises(dist.DistStoreError, match="the store was closed"):
        store.wait([key])
