"""`init_rpc` and `shutdown`."""

import threading
from functools import partial

import pytest
import torch

import mpirpc
from tests.support.peers import (
    barrier,
    echo,
    event,
    eventually,
    hold,
    me,
    peer,
    signal,
    token,
    world,
)

pytestmark = pytest.mark.mpi

PENDING = (
    "pending_calls",
    "deadlines",
    "running_handlers",
    "queued_handlers",
    "owned_rrefs",
    "held_rrefs",
    "autograd_contexts",
    "pooled_bytes",
    "shared_bytes",
)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    eventually(lambda: set(threading.enumerate()) <= before)


def job_rank():
    return world().rank


def test_rpc_works_again_after_shutdown():
    for run in range(5):
        with mpirpc.init_rpc(f"run{run}_{job_rank()}") as info:
            assert info == mpirpc.WorkerInfo(f"run{run}_{job_rank()}", job_rank())
            assert mpirpc.rpc_sync(f"run{run}_{peer()}", job_rank) == peer()
            with pytest.raises(RuntimeError, match="already initialized"):
                mpirpc.init_rpc()
        for call in (mpirpc.shutdown, mpirpc.get_worker_info, lambda: mpirpc.rpc_sync(0, int)):
            with pytest.raises(RuntimeError, match="has been shut down"):
                call()


def test_ranks_may_differ_from_mpis():
    last = world().size - 1
    with mpirpc.init_rpc(rank=last - job_rank(), world_size=last + 1):
        assert mpirpc.get_worker_info().name == f"worker{last - job_rank()}"
        assert mpirpc.rpc_all(job_rank) == list(range(last, -1, -1))
        assert mpirpc.remote(peer(), echo, (torch.ones(100_000),)).to_here().sum() == 100_000


def test_parts_of_the_job_run_rpc_side_by_side():
    half = world().Split(job_rank() % 2)
    with mpirpc.init_rpc(comm=half):
        assert me() == half.rank
        assert mpirpc.rpc_all(job_rank) == list(range(job_rank() % 2, world().size, 2))
    if job_rank() % 2:
        with mpirpc.init_rpc(comm=half):  # the other half has no part in this
            assert mpirpc.rpc_sync(0, job_rank) == 1
    half.Free()
    backwards = list(range(job_rank() % 2, world().size, 2))[::-1]
    with mpirpc.init_rpc(comm=backwards):
        assert mpirpc.rpc_all(job_rank) == backwards
    with mpirpc.init_rpc():
        assert mpirpc.rpc_all(job_rank) == list(range(world().size))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"name": "worker0"}, "the name 'worker0' is not unique: ranks 0, 1"),
        ({"name": "other", "rank": 0}, "rank=0 is not unique"),
        ({"rank": 99}, "rank 1 gave rank=99"),
        ({"world_size": 99}, "rank 1 gave world_size=99.*-n 99"),
        ({"name": "two words"}, "rank 1: Worker name must match"),
        ({"rpc_backend_options": mpirpc.Options(device_maps={"ps": {0: 0}})}, "ps.*no such worker"),
    ],
    ids=["name", "rank", "range", "size", "spelling", "map"],
)
def test_one_ranks_mistake_fails_every_rank_with_the_cause(arguments, cause):
    with pytest.raises(mpirpc.LaunchError, match=cause):
        mpirpc.init_rpc(**arguments if job_rank() == 1 else {})
    with mpirpc.init_rpc():
        assert mpirpc.rpc_sync(peer(), job_rank) == peer()


def test_ranks_may_have_different_options():
    options = mpirpc.Options(inline_bytes=100 ** (job_rank() % 3), piece_bytes=1000 + job_rank())
    with mpirpc.init_rpc(rpc_backend_options=options):
        for length in (1, 100, 10_000):
            sent = torch.arange(length)
            assert torch.equal(mpirpc.rpc_sync(peer(), echo, (sent,)), sent)


def hop(left, home, name):
    if not left:
        mpirpc.rpc_async(home, signal, (name,))
    elif left % 3 == 0:
        mpirpc.rpc_async(peer(), hop, (left - 1, home, name))
    elif left % 3 == 1:
        mpirpc.remote(peer(), hop, (left - 1, home, name))
    else:
        mpirpc.rpc_async(peer(), int).then(lambda _: hop(left - 1, home, name))


def test_shutdown_waits_for_calls_that_are_still_hopping():
    for hops in (0, 1, 2, 90):
        name = token()
        mpirpc.init_rpc()
        hop(hops, me(), name)
        mpirpc.shutdown()
        assert event(name).is_set()


def test_a_rank_in_shutdown_serves_the_others():
    mpirpc.init_rpc()
    if me() == 1:
        eventually(lambda: "rank 0 is serving calls until" in mpirpc.diagnose())
        assert mpirpc.remote(0, job_rank).to_here() == 0
    mpirpc.shutdown()


def test_shutdown_does_not_mind_live_rrefs():
    with mpirpc.init_rpc():
        theirs, cycle = mpirpc.remote(peer(), list), mpirpc.RRef([])
        theirs.rpc_sync().append(cycle)
        cycle.local_value().append(theirs)
    assert {name: mpirpc.stats()[name] for name in PENDING} == dict.fromkeys(PENDING, 0)
    with mpirpc.init_rpc():
        for use in (theirs.to_here, cycle.local_value, partial(mpirpc.rpc_sync, 0, id, (theirs,))):
            with pytest.raises(RuntimeError, match="died with `shutdown`"):
                use()
        del theirs, cycle, use
        assert mpirpc.remote(peer(), job_rank).to_here() == peer()


def test_nothing_is_left_after_a_training_loop():
    threads = set(threading.enumerate())
    mpirpc.init_rpc()
    model = mpirpc.remote(peer(), torch.nn.Linear, (200, 4))
    for _ in range(10):
        with mpirpc.autograd.context() as context:
            outputs = [model.remote().forward(torch.ones(100, 200)) for _ in range(2)]
            mpirpc.autograd.backward(context, [sum(out.to_here().sum() for out in outputs)])
    mpirpc.shutdown()
    assert {name: mpirpc.stats()[name] for name in PENDING} == dict.fromkeys(PENDING, 0)
    assert set(threading.enumerate()) <= threads


def test_a_shutdown_that_times_out_names_the_ranks_that_never_arrived():
    mpirpc.init_rpc()
    if me() == 0:
        with pytest.raises(TimeoutError, match=r"worker1 \(rank 1\).* never arrived"):
            mpirpc.shutdown(timeout=0.05)
        barrier()
    else:
        barrier()
        mpirpc.shutdown()


def test_shutting_down_at_once_fails_calls_in_both_directions():
    mpirpc.init_rpc()
    name, rank = "left at once", me()
    if rank == 0:
        future = mpirpc.rpc_async(1, hold, (name,))
        hold("called")
        mpirpc.shutdown(graceful=False)
        with pytest.raises(RuntimeError, match="shut down before worker1"):
            future.wait()
        signal(name)
    elif rank == 1:
        future, rref = mpirpc.rpc_async(0, hold, (name,)), mpirpc.remote(0, hold, (name,))
        mpirpc.rpc_async(0, signal, ("called",)).add_done_callback(lambda _: None)
        for wait in (future.wait, rref.to_here, lambda: mpirpc.rpc_sync(0, int)):
            with pytest.raises(mpirpc.WorkerLostError, match="worker0.*shut down without waiting"):
                wait()
        signal(name)
    if rank:
        assert mpirpc.rpc_sync(1, job_rank) == 1
        mpirpc.shutdown()


def test_messages_from_before_an_abrupt_shutdown_do_not_reach_the_next_run():
    for run in range(4):
        mpirpc.init_rpc()
        assert mpirpc.rpc_all(echo, (run,)) == [run] * world().size
        barrier()
        for _ in range(20):
            mpirpc.rpc_async(peer(), echo, ("old",))
        mpirpc.shutdown(graceful=False)


def test_a_block_that_fails_does_not_wait_for_the_others():
    if job_rank() == 0:
        with pytest.raises(KeyError), mpirpc.init_rpc():
            raise KeyError
        barrier()
    else:
        with mpirpc.init_rpc():
            barrier()


def test_a_handler_cannot_wait_for_shutdown(rpc):
    with pytest.raises(RuntimeError, match="cannot be called from one"):
        rpc.rpc_sync(peer(), rpc.shutdown)
