"""Ranks that never come, that break off, and that disagree."""

import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mpirpc.distributed import _queue
from mpirpc.errors import DeadlineError, MpirpcError
from tests.support.faults import LatePeer

pytestmark = [pytest.mark.mpi, pytest.mark.near_mpi]

SOON = timedelta(seconds=0.1)


@pytest.fixture
def hasty(rank):
    """A group with a short timeout. No rank leaves the test before all have."""
    group = dist.new_group()
    dist.barrier(group)
    group.set_timeout(SOON)
    yield group
    dist.barrier()


def test_a_timeout_names_the_operation_and_the_missing_rank(rank, size, hasty):
    if rank == size - 1:
        return
    with pytest.raises(DeadlineError, match=f"all_reduce timed out.*{size - 1} never entered it"):
        dist.all_reduce(torch.ones(1), group=hasty)
    with pytest.raises(MpirpcError, match="cannot run barrier.*an earlier collective"):
        dist.barrier(hasty)


def test_the_timeouts_of_init_and_new_group_hold(no_group):
    dist.init_process_group("mpi", timeout=timedelta(seconds=61))
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=1))
    if dist.get_rank() == 0:
        with pytest.raises(DeadlineError, match="barrier.* 1 s"):
            dist.barrier(group)
    dist.barrier()
    assert dist.group.WORLD._team.timeout == 61


def test_a_failure_reaches_the_work_its_future_and_those_queued_behind(rank, hasty):
    if rank > 0:
        return
    first, second = (dist.all_reduce(torch.ones(1), group=hasty, async_op=True) for _ in range(2))
    with pytest.raises(RuntimeError, match="all_reduce.*timed out"):
        first.get_future().wait()
    with pytest.raises(DeadlineError):
        first.wait()
    assert first.is_completed() and not first.is_success()
    assert isinstance(first.exception(), DeadlineError)
    with pytest.raises(MpirpcError, match="an earlier collective"):
        second.wait()


def test_a_timeout_under_ddp_is_raised_by_backward(rank):
    group = dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
    group.set_timeout(SOON)
    if rank == 0:
        with pytest.raises(RuntimeError, match="all_reduce.*timed out"):
            model(torch.ones(2)).sum().backward()
    dist.barrier()


def test_monitored_barrier_names_the_missing_rank(rank, size, gloo):
    dist.monitored_barrier()
    dist.monitored_barrier(gloo)
    group = dist.new_group()
    if rank != size - 1:
        with pytest.raises(DeadlineError, match=f"monitored_barrier.*{size - 1} never entered it"):
            dist.monitored_barrier(group, SOON, wait_all_ranks=True)
    dist.barrier()


def test_a_receive_that_timed_out_takes_no_later_message(rank, hasty):
    early, late = torch.zeros(1), torch.zeros(1)
    if rank == 0:
        with pytest.raises(DeadlineError, match="recv from rank 1 with tag 3"):
            dist.recv(early, 1, hasty, tag=3)
        with pytest.raises(RuntimeError, match="recv from any rank"):
            dist.irecv(early, group=hasty, tag=3).get_future().wait()
    hasty.set_timeout(timedelta(seconds=60))
    dist.barrier()
    if rank == 0:
        dist.recv(late, 1, hasty, tag=3)
        assert (early, late) == (0, 1)
    elif rank == 1:
        dist.send(torch.ones(1), 0, hasty, tag=3)


@pytest.mark.usefixtures("large_sends_wait")
def test_a_send_that_timed_out_is_not_taken_for_whole(rank, hasty):
    tensor = torch.ones(1 << 20)
    if rank == 0:
        with pytest.raises(DeadlineError, match="send to rank 1 with tag 3"):
            dist.send(tensor, 1, hasty, tag=3)
        tensor.fill_(-1)
    hasty.set_timeout(timedelta(seconds=60))
    dist.barrier()
    if rank == 0:
        dist.send(torch.tensor([5.0]), 1, hasty, tag=4)
    elif rank == 1:
        with pytest.raises(MpirpcError, match="rank 0 gave up on a send with tag 3"):
            dist.recv(tensor, 0, hasty, tag=3)
        dist.recv(tensor[:1], 0, hasty, tag=4)
        assert tensor[0] == 5
    dist.barrier(hasty)


@pytest.mark.parametrize("length", [2, 1 << 20])
def test_ctrl_c_in_a_collective_fails_the_group_and_spares_the_others(rank, size, length):
    group, tensor = dist.new_group(), torch.ones(length)
    dist.barrier(group)
    if rank == 0:
        main = threading.main_thread().ident
        with pytest.raises(KeyboardInterrupt):
            LatePeer(lambda: signal.pthread_kill(main, signal.SIGINT))
            dist.all_reduce(tensor, group=group)
        tensor.fill_(-1)
    dist.barrier()
    with pytest.raises(MpirpcError, match="rank 0(: all_reduce was stopped| was interrupted)"):
        for _ in range(2):  # a small sum may still finish, on a copy that rank 0 left with MPI
            dist.all_reduce(tensor, group=group)
            assert tensor.eq(size).all()
    dist.all_reduce(one := torch.ones(1))
    assert one == size


def test_a_callback_that_waits_for_a_later_future_times_out(rank, monkeypatch):
    monkeypatch.setattr(_queue, "_GUARD_SECONDS", 0.01)
    group = dist.new_group()
    if rank == 0:
        first, later = (dist.barrier(group, async_op=True).get_future() for _ in range(2))
        chained = first.then(lambda _: (group.set_timeout(SOON), later.wait()))
    dist.barrier()
    if rank == 0:
        with pytest.raises(RuntimeError, match="barrier timed out.*behind a callback"):
            chained.wait()
    else:
        dist.barrier(group)
    dist.barrier()


def test_abort_ends_what_is_running(rank):
    group = dist.new_group()
    if rank == 0:
        works = [dist.barrier(group, async_op=True), dist.irecv(torch.ones(1), 1, group)]
        group.abort()
        for work, reason in zip(works, ["aborted", "destroyed"], strict=True):
            with pytest.raises(MpirpcError, match=reason):
                work.wait()
    dist.barrier()


def refused(*sides):
    return pytest.raises(MpirpcError, match=".*".join(["mismatch between collectives", *sides]))


@pytest.mark.parametrize("length", [2, 100, 300_000])
@pytest.mark.parametrize("async_op", [False, True])
def test_ranks_that_disagree_all_raise_and_the_group_goes_on(rank, size, length, async_op):
    odd, tensor = rank == 1, torch.ones(length)
    longer = torch.ones(2 * length) if odd else tensor

    def call(collective, *arguments):
        if work := collective(*arguments, async_op=async_op):
            work.wait()

    with refused(f"{length} of", f"rank 1 called all_reduce.{2 * length} of"):
        call(dist.all_reduce, longer)
    with refused("rank 1 called all_reduce.0 of"):
        call(dist.all_reduce, tensor[:0] if odd else tensor)
    with refused("float32", "rank 1 called.*int32"):
        call(dist.all_reduce, tensor.int() if odd else tensor)
    with refused("bfloat16", "rank 1 called.*torch.float16"):
        call(dist.all_reduce, tensor.half() if odd else tensor.bfloat16())
    with refused("rank 1 called.*sparse"):
        call(dist.all_reduce, tensor.to_sparse() if odd else tensor)
    for other in ("MAX", "AVG"):
        with refused("op=SUM", f"rank 1 called.*op={other}"):
            call(dist.all_reduce, tensor, getattr(dist.ReduceOp, other if odd else "SUM"))
    with refused("called all_reduce", "rank 1 called broadcast"):
        call(dist.broadcast, tensor, 0) if odd else call(dist.all_reduce, tensor)
    with refused("called all_reduce", "rank 1 called barrier"):
        call(dist.barrier) if odd else call(dist.all_reduce, tensor)
    for rooted in (dist.broadcast, dist.reduce):
        with refused("root=0", "rank 1 called.*root=1"):
            call(rooted, tensor, int(odd))
        with refused(f"rank 1 called.*{2 * length} of"):
            call(rooted, longer, 0)
    with refused(f"rank 1 called all_gather.{2 * length} of"):
        call(dist.all_gather, [longer.clone() for _ in range(size)], longer)
    with refused(f"rank 1 called reduce_scatter.{2 * length} of"):
        call(dist.reduce_scatter, longer, [longer.clone() for _ in range(size)])
    blocks = [tensor.clone() for _ in range(size)] if rank == 0 else None
    with refused("rank 1 sends nothing", f"rank 0 expects {length} of"):
        call(dist.gather, tensor[:0] if odd else tensor, blocks, 0)
    with refused(f"rank 0 sends {length} of", f"rank 1 expects {2 * length} of"):
        call(dist.scatter, longer, blocks, 0)
    with refused("rank 0 sends 1 of", "rank 1 expects 2 of"):
        splits = [1 + odd] + [1] * (size - 1)
        call(dist.all_to_all_single, torch.ones(sum(splits)), torch.ones(size), splits)

    assert tensor.eq(1).all() and longer.eq(1).all()
    call(dist.all_reduce, tensor)
    assert tensor.eq(size).all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_ranks_may_differ_in_shape_and_in_the_form_of_a_call(rank, size):
    tensor = torch.arange(6.0).view((2, 3) if rank else (6,))
    if work := dist.all_reduce(tensor, async_op=rank == 0):
        work.wait()
    joined = torch.zeros(size, 6)
    if rank:
        dist.all_gather(list(joined), tensor.flatten())
    else:
        dist.all_gather_into_tensor(joined, tensor)
    assert joined.eq(size * torch.arange(6.0)).all()


def test_detailed_debugging_compares_shapes_too(rank, size):
    level = dist.get_debug_level()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group()
    dist.set_debug_level(level)
    odd, tensor = rank == 1, torch.ones(2, 3)
    with refused(r"\[2, 3\]", r"rank 1 called.*\[3, 2\]"):
        dist.all_reduce(tensor.T if odd else tensor, group=group)
    with refused(r"rank 1 sends.*\[6\]", r"rank 0 expects.*\[2, 3\]"):
        outputs = [tensor.clone() for _ in range(size)] if rank == 0 else None
        dist.gather(tensor.flatten() if odd else tensor, outputs, 0, group)

    assert tensor.eq(1).all()
    outputs = [torch.zeros(each) for each in range(size)]
    dist.all_gather(outputs, torch.ones(rank), group)  # uneven by right, and the group still works
    assert torch.cat(outputs).eq(1).all()


@pytest.mark.parametrize("length", [2, 100_000])
def test_a_receive_into_another_dtype_raises_and_shifts_no_later_message(rank, hasty, length):
    sent = [torch.ones(length, dtype=each) for each in (torch.int32, torch.float32) * 3]
    if rank == 0:
        with pytest.raises(DeadlineError):
            dist.recv(torch.ones(length), 1, hasty)
    hasty.set_timeout(timedelta(seconds=60))
    dist.barrier()
    if rank == 1:
        for tensor in sent:
            dist.send(tensor, 0, hasty)
    elif rank == 0:
        with pytest.raises(MpirpcError, match="larger than the tensor"):
            dist.recv(sent[0][1:].clone(), 1, hasty)
        with pytest.raises(MpirpcError, match="rank 1 sent torch.float32, and .* is torch.int32"):
            dist.recv(sent[0].clone(), group=hasty)
        received = [torch.zeros_like(each) for each in sent[2:]]
        into = [*received[:-1], received[-1].view(torch.uint8)]
        for work in reversed([dist.irecv(each, 1, hasty) for each in into]):
            work.wait()
        torch.testing.assert_close(received, sent[2:])
