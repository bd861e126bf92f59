"""The backend's sends and receives, with a GPU at either end."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI

from mpirpc._memory.gpu import buffers
from mpirpc._mpi.transfer import p2p, staged
from mpirpc.distributed._transfers import Transfer
from mpirpc.errors import DeadlineError, LimitError, MpirpcError
from tests.support import gpus
from tests.support.gpus import GPU, LARGE, SIZES, SMALL, holds, late, needs, numbers, on
from tests.support.peers import barrier

pytestmark = pytest.mark.mpi

ENDS = pytest.mark.parametrize("ends", ["gpu to gpu", "gpu to cpu", "cpu to gpu"])


def made(ends, rank, size, first=0):
    """`numbers` at this rank's end. Rank 0 sends."""
    return (late if ends.split(" to ")[rank] == "gpu" else numbers)(size, first)


def pass_on(tensor, rank, **terms):
    (dist.recv if rank else dist.send)(tensor, 1 - rank, **terms)


def check_a_message(rank, size, ends="gpu to gpu"):
    with on() as stream:
        pass_on(tensor := made(ends, rank, size, 9 * rank), rank)
    with on():
        at_once = tensor.cpu()
    stream.synchronize()
    assert torch.equal(at_once, numbers(size)) and torch.equal(tensor.cpu(), numbers(size))


@needs("p2p.is_ready:has_passed", "p2p._may_write:has_passed", "p2p.test:has_passed")
def test_a_small_message_comes_after_both_streams_and_is_ready_for_any(rank):
    check_a_message(rank, SMALL)


@needs("staged.is_ready:has_passed", "staged._copy_out:has_passed", "staged._copy_in:has_passed")
def test_so_is_a_large_one(rank):
    check_a_message(rank, LARGE)


@ENDS
@pytest.mark.parametrize("route", ["host", "mpi"], indirect=True)
def test_any_size_and_strides_into_a_longer_tensor_from_any_rank(rank, ends, route):
    for size in (0, 1, SMALL, LARGE):
        for step in (1, 2):
            with on():
                whole = made(ends, rank, step * (size + 3 * rank), 9 * rank)
                if rank == 0:
                    dist.send(whole[::step], 1)
                    continue
                assert dist.recv(whole[::step]) == 0
            expected = numbers(step * (size + 3), 9)
            expected[: step * size : step] = numbers(step * size)[::step]
            assert torch.equal(whole.cpu(), expected)


def test_a_message_from_a_cpu_whose_size_overflows_mpis_count(rank, monkeypatch):
    class Status(MPI.Status):
        count = MPI.UNDEFINED  # as Open MPI gives from 2 GiB

    monkeypatch.setattr(MPI, "Status", Status)
    check_a_message(rank, LARGE, "cpu to gpu")


@SIZES
def test_neither_end_waits_for_its_stream_and_nor_do_other_tags(rank, size):
    check_a_message(rank, size)  # CUDA's first allocations wait
    with gpus.stalled() as stream:
        with on(stream):
            tensor = late(size, 9 * rank)
            work = dist.irecv(tensor, 0) if rank else dist.isend(tensor, 1)
        with on():
            pass_on(beside := late(size, 1 + rank), rank, tag=1)
            assert holds(beside, size, 1) and not work.is_completed()
        barrier()
    work.wait()
    assert holds(tensor, size)


def test_messages_of_one_tag_keep_their_order(rank):
    kinds = [(late, SMALL), (numbers, SMALL), (late, LARGE), (numbers, 1), (late, SMALL)] * 2
    if rank == 0:
        with on(), gpus.steered(is_frozen=True):
            works = [dist.isend(make(size, at), 1) for at, (make, size) in enumerate(kinds)]
    else:
        tensors = [(late if at % 2 else numbers)(LARGE, -1) for at in range(len(kinds))]
        works = [dist.irecv(tensor, 0) for tensor in tensors]
    for work in reversed(works):
        work.wait()
    for at, (_, size) in enumerate(kinds if rank else ()):
        assert torch.equal(tensors[at][:size].cpu(), numbers(size, at))


def test_large_messages_are_taken_in_any_order_of_their_tags_and_groups(rank):
    group = dist.new_group([0, 1])
    places = [(each, tag) for each in (group, None) for tag in range(4)]
    works = [dist.isend(late(LARGE, at), 1 - rank, *place) for at, place in enumerate(places)]
    for at, place in reversed(list(enumerate(places))):
        dist.recv(tensor := late(LARGE, -1), 1 - rank, *place)
        assert holds(tensor, LARGE, at)
    for work in works:
        work.wait()


@pytest.mark.parametrize("members", [[0], [0, 1]])
def test_a_rank_sends_to_itself(rank, members):
    group = dist.new_group(members)
    if rank in members:
        sent = group.send([late(LARGE, 4)], rank, 0)
        assert holds(group.recv([late(LARGE)], rank, 0).get_future().wait()[0], LARGE, 4)
        sent.wait()


def test_a_future_opens_no_context_on_the_device_of_the_thread_that_ends_it(rank, monkeypatch):
    """The poller may end a transfer just as its future's own thread starts."""
    monkeypatch.setattr(Transfer, "_watch", lambda self: None)
    group = dist.group.WORLD
    work = group.recv([late(SMALL)], rank, 0)
    future = work.get_future()
    sent = group.send([late(SMALL, 4)], rank, 0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work.wait).result()
    sent.wait()
    assert holds(future.wait()[0], SMALL, 4)


@gpus.simulated_only
@ENDS
def test_a_large_message_pins_only_the_ring(rank, ends):
    with gpus.steered(largest_pinned=buffers.SLOT_BYTES):
        check_a_message(rank, 5 * LARGE, ends)


@pytest.mark.parametrize("ends", ["gpu to gpu", "gpu to cpu"])
@pytest.mark.parametrize("room", [1, SMALL])
def test_a_message_too_large_for_its_tensor_fails_only_its_receive(rank, ends, room):
    if rank == 0:
        dist.send(late(LARGE), 1)
    else:
        with pytest.raises(MpirpcError, match="rank 1: recv.* larger than the tensor"):
            dist.recv(made(ends, rank, room), 0)
    check_a_message(rank, LARGE, ends)


@pytest.mark.parametrize("device", [GPU, "cpu"])
@pytest.mark.parametrize("length", [0, 3, 4, 5, 29, 30])  # an announcement has 29 bytes
def test_a_tensor_shorter_than_an_announcement_takes_only_what_fits(rank, device, length):
    whole = torch.full((40,), 9, dtype=torch.uint8).to(device)
    if rank == 0:
        dist.send(torch.ones(length, dtype=torch.uint8), 1)
    elif length > 4:
        with pytest.raises(MpirpcError, match="rank 1: recv.* larger than the tensor"):
            dist.recv(whole[:4], 0)
        assert whole.tolist()[4:] == [9] * 36
    else:
        dist.recv(whole[:4], 0)
        assert whole.tolist() == [1] * length + [9] * (40 - length)


@gpus.simulated_only
@pytest.mark.parametrize(
    ("control", "step", "lack"),
    [("largest_pinned", 1, "of pinned memory for"), ("largest_on_device", 2, "on")],
)
def test_a_shortage_fails_the_one_call(rank, control, step, lack):
    tensor = late(SMALL * step)[::step]
    problem = f"rank {rank}: .* cannot begin: this rank has no room for 400 bytes {lack} {GPU}"
    with gpus.steered(**{control: 64}), pytest.raises(LimitError, match=problem):
        pass_on(tensor, rank)
    check_a_message(rank, SMALL)


@gpus.simulated_only
def test_with_the_ring_taken_and_no_other_memory_a_piece_waits(rank, monkeypatch):
    tries = iter(range(5))

    def host_tensor(shape, dtype):
        if next(tries, None) is not None:
            raise MemoryError
        return torch.empty(shape, dtype=dtype)

    monkeypatch.setattr(buffers.ring, "take", lambda: None)
    monkeypatch.setattr(staged, "host_tensor", host_tensor)
    check_a_message(rank, LARGE)
    assert next(tries, None) is None


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_send_that_gives_up_fails_its_receive_and_spares_other_tags(rank, has_begun, monkeypatch):
    def never_copy(*_):
        while True:
            yield

    with monkeypatch.context() as patch:
        patch.setattr(staged, "_copy_out", never_copy)
        if not has_begun:
            patch.setattr(p2p.GpuSend, "is_ready", lambda _: False)
        dist.group.WORLD.set_timeout(timedelta(seconds=30 if rank else 0.2))
        problem = "rank 0 gave up on a send with tag 5" if rank else "send to rank 1 with tag 5"
        with pytest.raises(MpirpcError if rank else DeadlineError, match=problem):
            pass_on(late(LARGE), rank, tag=5)
    dist.group.WORLD.set_timeout(timedelta(seconds=30))
    check_a_message(rank, LARGE)
    assert len(buffers.ring._free) == buffers._SLOTS
