"""Asynchronous collectives, sends and receives."""

import gc
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mpirpc._memory import views
from mpirpc._mpi.waiting import wait_until
from mpirpc.errors import DeadlineError, MpirpcError
from tests.support.data import on_devices, same, strided, values

pytestmark = pytest.mark.mpi

BRIEFLY = timedelta(milliseconds=5)


@pytest.fixture
def meet(rank):
    """A barrier that does not queue behind the default group's collectives."""
    group = dist.new_group()
    return lambda: dist.barrier(group)


def test_a_collective_runs_while_its_caller_does_something_else(rank, size, meet):
    tensor, ended = torch.ones(600_000), threading.Event()
    if rank > 0:
        meet()
    work = dist.all_reduce(tensor, async_op=True)
    work.get_future().add_done_callback(lambda _: ended.set())
    if rank == 0:
        assert not work.is_completed() and not work.is_success()
        with pytest.raises(DeadlineError, match="rank 0: all_reduce timed out"):
            work.wait(BRIEFLY)
        meet()
    assert ended.wait(60)  # with no call into the backend
    assert work.is_completed() and work.is_success() and work.exception() is None
    assert work.wait() and work.result()[0] is tensor
    same(work.get_future().value()[0], torch.full_like(tensor, size))


@pytest.mark.near_mpi
def test_collectives_keep_the_order_of_their_calls(rank, size):
    tensor = strided(torch.zeros(3, dtype=torch.float64))
    tensor += rank
    expected = [float(each) for each in range(size)]
    for step in range(20):
        if step % 2:
            dist.broadcast(tensor, step % size, async_op=True)
            expected = [expected[step % size]] * size
        else:
            dist.all_reduce(tensor, async_op=step % 3 != rank)  # some ranks block, some do not
            expected = [sum(expected)] * size
    dist.barrier()
    assert tensor.tolist() == [expected[0]] * 3


def test_a_callback_may_run_collectives_and_wait_for_later_ones(rank, size, meet):
    first, inner, later = torch.ones(1), torch.ones(2), torch.ones(3)
    if rank > 0:
        meet()

    def callback(_):
        return dist.all_reduce(inner, async_op=True).get_future().wait()

    chained = dist.all_reduce(first, async_op=True).get_future().then(callback)
    last = dist.all_reduce(later, async_op=True)
    if rank == 0:
        waited = chained.then(lambda _: last.wait())
        meet()
        assert waited.wait()
    last.wait()
    assert torch.cat([first, *chained.wait(), later]).tolist() == [size] * 6


@pytest.mark.usefixtures("large_sends_wait")
def test_a_dropped_work_keeps_its_tensor_only_until_the_end(rank, size, meet):
    if rank == 0:
        tensors = [torch.full((300_000,), 1.0), torch.full((300_000,), 2.0)]
        alive = [weakref.ref(each.untyped_storage()) for each in tensors]
        dist.all_reduce(tensors[0], async_op=True)
        dist.isend(tensors[1], 1)
        del tensors
        gc.collect()
        assert all(each() is not None for each in alive)
        meet()
        assert wait_until(lambda: all(each() is None for each in alive), 60)
    else:
        meet()
        tensor = torch.ones(300_000)
        dist.all_reduce(tensor)
        assert tensor.eq(size).all()
        if rank == 1:
            dist.recv(tensor, 0)
            assert tensor.eq(2).all()


@on_devices
@pytest.mark.parametrize("length", [0, 5, 100_000])
def test_a_ring_of_batched_sends(rank, size, length, device):
    after, before = (rank + 1) % size, (rank - 1) % size
    sent = strided(values(rank, (length,), torch.bfloat16).to(device))
    received = strided(torch.zeros(length, dtype=torch.bfloat16, device=device))
    batch = [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(received, values(before, (length,), torch.bfloat16))


def test_tags_select_messages_and_one_tag_keeps_its_order(rank):
    tags = [7, 0, 7, 32000]
    if rank == 0:
        for work in [dist.isend(torch.tensor(at), 1, tag=tag) for at, tag in enumerate(tags)]:
            work.wait()
    dist.barrier()  # a collective does not take a user's message
    if rank == 1:
        received = torch.zeros(4, dtype=torch.long)
        for place, tag in zip(received, [32000, 7, 0, 7], strict=True):
            dist.recv(place, 0, tag=tag)
        assert received.tolist() == [3, 0, 1, 2]


def test_receives_from_any_source_get_whole_messages(rank, size, monkeypatch):
    monkeypatch.setattr(views, "PIECE_BYTES", 1000)
    if rank > 0:
        dist.send(values(rank, (9001,)), 0)
        return
    tensors = [torch.empty(9001) for _ in range(1, size)]
    works = [dist.irecv(tensor) for tensor in tensors]
    for work in works:
        same(work.get_future().wait()[0], values(work.source_rank(), (9001,)))
    assert sorted(work.source_rank() for work in works) == list(range(1, size))


def test_receives_match_in_the_order_of_their_calls(rank, meet):
    received = torch.full((4,), -1)
    if rank == 0:
        sources = [None, 1, None, 1]
        works = [dist.irecv(*pair) for pair in zip(received, sources, strict=True)]
    meet()
    if rank == 0:
        assert all(work.wait() for work in reversed(works))
        assert received.tolist() == [0, 1, 2, 3]
    elif rank == 1:
        for value in range(4):
            dist.send(torch.tensor(value), 0)


def test_a_receive_goes_on_after_a_short_wait_and_ends_unattended(rank, meet):
    tensor = strided(torch.zeros(4))
    if rank == 0:
        work = dist.irecv(tensor, 1)
        with pytest.raises(DeadlineError, match="recv from rank 1 with tag 0"):
            work.wait(BRIEFLY)
        assert not work.is_completed()
    meet()
    if rank == 0:
        assert wait_until(lambda: tensor.tolist() == [1, 1, 1, 0], 60)
        assert work.wait() and work.is_success()
    elif rank == 1:
        dist.send(torch.ones(3), 0)  # shorter than the tensor


def test_a_message_too_large_for_its_tensor_is_an_error(rank):
    if rank == 0:
        dist.send(torch.ones(4), 1)
    elif rank == 1:
        with pytest.raises(MpirpcError, match="recv from rank 0.*larger than the tensor"):
            dist.recv(torch.ones(2), 0)
