"""Rank 0 of two is stopped at each line, runs out of memory, or loses a tensor's memory."""

import contextlib
import itertools
import re
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from mpirpc._mpi.transfer import collectives, failures
from mpirpc._mpi.transfer.failures import Notices
from mpirpc.distributed._group import Group
from mpirpc.distributed._store import MpiStore
from mpirpc.errors import DeadlineError, MpirpcError
from tests.support import injection, memory_mpi
from tests.support.faults import ERRORS, Allocator, LatePeer, attempt, forget

pytestmark = pytest.mark.slow

SMALL, LARGE = 2, 64
ROUNDS = range(3)


@pytest.fixture(autouse=True)
def allocator(monkeypatch):
    """With small limits, `LARGE` elements take two rounds, and several pieces."""
    monkeypatch.setattr(collectives, "SMALL_BYTES", 16)
    monkeypatch.setattr("mpirpc._mpi.transfer.rounds.SLICE_BYTES", 64)
    monkeypatch.setattr(collectives, "PIECE_BYTES", 96)
    return Allocator(monkeypatch)


@contextlib.contextmanager
def two_groups(allocator):
    with memory_mpi.Job(2, eager_bytes=16) as job:
        allocator.job = job
        groups = [Group("mpi", team, dist.HashStore()) for team in job.teams()]
        try:
            yield job, *groups
        finally:
            for group in groups:
                group.abort()


def options(kind, is_async=False):
    opts = kind()
    opts.asyncOp = is_async
    return opts


def given(rank, turn, length):
    return torch.arange(length, dtype=torch.float32) + 1000 * turn + 100 * rank


def both(turn, length):
    return given(0, turn, length), given(1, turn, length)


# Each starts a call on an input and an output of the same length, and the second gives the output
# that one process would compute from both inputs.
CALLS = {
    "barrier": (
        lambda group, _, out, wait: group.barrier(options(c10d.BarrierOptions, not wait)),
        lambda rank, inputs: inputs[rank],
    ),
    "all_reduce": (
        lambda group, _, out, wait: group.allreduce(
            [out], options(c10d.AllreduceOptions, not wait)
        ),
        lambda rank, inputs: sum(inputs),
    ),
    "broadcast": (
        lambda group, _, out, wait: group.broadcast(
            [out], options(c10d.BroadcastOptions, not wait)
        ),
        lambda rank, inputs: inputs[0],
    ),
    "reduce": (
        lambda group, _, out, wait: group.reduce([out], options(c10d.ReduceOptions, not wait)),
        lambda rank, inputs: inputs[1] if rank else sum(inputs),
    ),
    "all_gather": (
        lambda group, mine, out, wait: group.allgather(
            [out.chunk(2)], [mine.chunk(2)[0]], options(c10d.AllgatherOptions, not wait)
        ),
        lambda rank, inputs: torch.cat([each.chunk(2)[0] for each in inputs]),
    ),
    "reduce_scatter": (
        lambda group, mine, out, wait: group.reduce_scatter_single(
            out.chunk(2)[0], mine, options(c10d.ReduceScatterOptions, not wait)
        ),
        lambda rank, inputs: torch.cat([sum(inputs).chunk(2)[rank], inputs[rank].chunk(2)[1]]),
    ),
    "all_to_all": (
        lambda group, mine, out, wait: group.all_to_all_single(
            out, mine, [], [], options(c10d.AllToAllOptions, not wait)
        ),
        lambda rank, inputs: torch.cat([each.chunk(2)[rank] for each in inputs]),
    ),
    "scatter": (
        lambda group, mine, out, wait: group.scatter(
            [out.chunk(2)[0]], [mine.chunk(2)], options(c10d.ScatterOptions, not wait)
        ),
        lambda rank, inputs: torch.cat([inputs[0].chunk(2)[rank], inputs[rank].chunk(2)[1]]),
    ),
    "send": (
        lambda group, mine, out, _: (
            group.recv([out], 0, 7) if group.rank() else group.send([mine], 1, 7)
        ),
        lambda rank, inputs: inputs[0],
    ),
    "recv": (
        lambda group, mine, out, _: (
            group.send([mine], 0, 7) if group.rank() else group.recv([out], 1, 7)
        ),
        lambda rank, inputs: inputs[1],
    ),
    "recv_anysource": (
        lambda group, mine, out, _: (
            group.send([mine], 0, 7) if group.rank() else group.recv_anysource([out], 7)
        ),
        lambda rank, inputs: inputs[1],
    ),
}


class Call:
    """One rank's side of one round."""

    def __init__(self, job, group, turn, name, length, style="blocking"):
        self.group, self.style, self.work = group, style, None
        self._start, expect = CALLS[name]
        self.expected = expect(group.rank(), both(turn, length))
        self.tensors = [job.guard(given(group.rank(), turn, length)) for _ in range(2)]
        if style == "strided":
            self.tensors = [job.guard(each.repeat_interleave(2))[::2] for each in self.tensors]

    def start(self):
        self.work = self._start(self.group, *self.tensors, self.style not in ("async", "future"))

    def run(self):
        """Also goes on from wherever an exception has left it."""
        if self.work is None:
            self.start()
        future = self.work.get_future() if self.style == "future" else None
        self.work.is_completed()
        self.work.wait()
        if future is not None:
            future.wait()
        assert torch.equal(self.tensors[1], self.expected)
        return "right"

    def go_on(self):
        """What a program may do with its tensors after it has caught an exception."""
        for tensor in self.tensors:
            tensor.fill_(-1)
            tensor.data = torch.empty(0)


def rounds(job, group, case, turns=ROUNDS):
    return [attempt(Call(job, group, turn, *case).run) for turn in turns]


def assert_fails_for_good(results):
    """No wait has lasted until its deadline, and nothing has worked after a failure."""
    after = list(itertools.dropwhile("right".__eq__, results))
    assert all(each.startswith("MpirpcError: rank") for each in after), results


CASES = [
    ("barrier", SMALL, "blocking"),
    ("all_reduce", SMALL, "blocking"),
    ("all_reduce", SMALL, "strided"),
    ("all_reduce", LARGE, "blocking"),
    ("all_reduce", LARGE, "async"),
    ("all_reduce", SMALL, "future"),
    ("broadcast", LARGE, "blocking"),
    ("broadcast", SMALL, "blocking"),
    ("reduce", SMALL, "blocking"),
    ("reduce", LARGE, "blocking"),
    ("all_gather", SMALL, "blocking"),
    ("all_gather", LARGE, "strided"),
    ("reduce_scatter", LARGE, "blocking"),
    ("all_to_all", LARGE, "blocking"),
    ("all_gather", LARGE, "relayed"),
    ("reduce_scatter", LARGE, "relayed"),
    ("all_to_all", SMALL, "relayed"),
    ("scatter", LARGE, "relayed"),
    ("send", SMALL, "blocking"),
    ("send", LARGE, "blocking"),
    ("recv", LARGE, "strided"),
    ("recv", LARGE, "future"),
    ("recv_anysource", LARGE, "blocking"),
]


@pytest.fixture(scope="module")
def done():
    """The points that earlier cases have tried, for each mode and kind of call."""
    return {}


@pytest.mark.parametrize("mode", injection.MODES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_an_exception_at_any_line_gives_no_wrong_value(allocator, done, case, mode):
    name, length, style = case

    def scenario(run):
        with two_groups(allocator) as (job, mine, theirs):
            for transport in (mine._transport, theirs._transport):
                transport.relays = transport._rounds.relays = transport._trees.relays = (
                    style == "relayed"
                )
            peer = LatePeer(lambda: rounds(job, theirs, (name, length)))
            call = Call(job, mine, 0, *case)
            outcome = run(call.run)
            assert outcome.error is outcome.injected
            first = "right"
            if mine._state.failure is not None:
                call.go_on()
                first = "MpirpcError: rank 0 was stopped"
            elif outcome.error is not None:
                # Only a call that had not begun, or a wait that can be repeated, spares the group.
                assert call.work is not None or outcome.place.event == "call"
                first = call.run()
            forget(outcome.error)
            del call
            peer.go()
            results = [first, *rounds(job, mine, case, ROUNDS[1:])]
            assert_fails_for_good(results)
            assert_fails_for_good(peer.result())
            assert first != "right" or results == peer.result() == ["right"] * len(ROUNDS)

    tried = done.setdefault((mode, name if name == "send" else name.startswith("recv")), set())
    visits = 2 if mode == injection.BARE else 1
    injection.everywhere(scenario, mode, error=ERRORS[mode], done=tried, visits=visits)
    assert len(tried) > 50


@pytest.mark.parametrize("mode", injection.MODES)
@pytest.mark.parametrize("rank", [0, 1])
def test_the_store_works_on_after_an_exception_at_any_line(rank, mode):
    with memory_mpi.Job(2, eager_bytes=16) as job:
        stores = [MpiStore(team, timedelta(seconds=10)) for team in job.teams()]
        store, keys = stores[rank], map(str, itertools.count())

        def scenario(run):
            first, second = next(keys), next(keys)
            outcome = run(lambda: (store.set(first, first * 50), store.get(first)))
            assert outcome.error is outcome.injected
            assert outcome.error or outcome.result[1] == first.encode() * 50
            store.set(second, second)
            assert store.add(f"count {second}", 5) == 5
            assert store.get(second) == second.encode()

        try:
            assert injection.everywhere(scenario, mode, error=ERRORS[mode]) > 20
        finally:
            for each in reversed(stores):
                each.close()


@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "all_to_all", "send", "recv"])
def test_a_failed_allocation_gives_its_size_and_fails_every_rank(allocator, name):
    case = name, LARGE, "strided"
    for allocator.fails in itertools.count(1):
        with two_groups(allocator) as (job, mine, theirs):
            allocator.count = 0
            peer = LatePeer(lambda: rounds(job, theirs, case))
            results = rounds(job, mine, case)
            assert_fails_for_good(results)
            assert_fails_for_good(peer.result())
        if allocator.count < allocator.fails:
            break
        failure = next(each for each in results if each != "right")
        assert re.search(r"rank 0: .* out of memory \(cannot allocate (128|256) bytes\)", failure)
        assert "rank 0 was interrupted, or had an error" in peer.result()[-1]
    assert allocator.fails > len(ROUNDS)


LENDING = [name for name in CALLS if name != "barrier"]


@pytest.mark.parametrize("style", ["async", "queued"])
@pytest.mark.parametrize("name", LENDING)
def test_a_tensor_may_be_given_other_memory_during_an_operation(allocator, name, style):
    with two_groups(allocator) as (job, mine, theirs):
        earlier = mine.barrier() if style == "queued" else None
        call = Call(job, mine, 0, name, LARGE, "async")
        call.start()
        while not (earlier or job.lent() or name == "recv_anysource"):
            assert not call.work.is_completed()
        source, result = call.tensors
        old = result.data
        source.data = torch.full((3,), -1.0)
        result.set_(torch.full((5,), -2.0))
        if earlier:
            theirs.barrier().wait()
        assert Call(job, theirs, 0, name, LARGE).run() == "right"
        assert call.work.wait() and torch.equal(old, call.expected)
        assert (source.tolist(), result.tolist()) == ([-1] * 3, [-2] * 5)


@pytest.mark.parametrize("name", LENDING)
def test_a_storage_that_is_resized_during_an_operation_fails_it_on_both_ranks(allocator, name):
    with two_groups(allocator) as (job, mine, theirs):
        call = Call(job, mine, 0, name, LARGE, "async")
        call.start()
        for tensor in call.tensors:
            tensor.untyped_storage().resize_(0)
        with pytest.raises(MpirpcError, match="rank 0: .*storage was resized or freed"):
            call.work.wait()
        with pytest.raises(MpirpcError, match="rank 1: .*rank 0 .* had an error"):
            Call(job, theirs, 0, name, LARGE).run()
        job.contexts.clear()  # nothing can keep a resized storage's old memory


@pytest.mark.parametrize("name", ["all_reduce", "broadcast", "all_gather", "all_to_all"])
def test_a_late_rank_does_not_finish_on_the_tensors_of_one_that_timed_out(allocator, name):
    with two_groups(allocator) as (job, mine, theirs):
        mine.set_timeout(timedelta(milliseconds=5))
        call = Call(job, mine, 0, name, LARGE)
        with pytest.raises(DeadlineError):
            call.run()
        call.go_on()
        with pytest.raises(MpirpcError, match="rank 1: .*rank 0 gave up waiting"):
            Call(job, theirs, 0, name, LARGE).run()


def test_a_receive_whose_storage_was_freed_is_withdrawn_before_it_is_posted(allocator):
    with two_groups(allocator) as (job, mine, theirs):
        call = Call(job, mine, 0, "recv_anysource", LARGE)
        call.start()
        with call.work._testing:  # or the group's thread might see it before the message is there
            call.tensors[1].untyped_storage().resize_(0)
            theirs.send([given(1, 0, LARGE)], 0, 7)
        with pytest.raises(MpirpcError, match="rank 0: .*storage was resized or freed"):
            call.work.wait()
        assert mine._team.comm.Iprobe(1, 7)


def test_every_rank_blames_the_first_to_break_off():
    with memory_mpi.Job(3) as job:
        first, second, third = (Notices(team, 0) for team in job.teams())
        first._tell([1], failures._BROKE_OFF, 0)  # its notice to the third is still on its way
        for notices in (second, third):
            with pytest.raises(MpirpcError, match="rank 0 was interrupted"):
                notices.check("all_reduce")
            notices.send(is_urgent=True)


@pytest.mark.parametrize(
    ("act", "message"),
    [(Group.shutdown, "was aborted"), (lambda g: Call.start(g.next_call), "in the middle of")],
    ids=["destroys the group", "starts another"],
)
def test_a_handler_that_uses_the_group_inside_a_collective_does_not_hang(allocator, act, message):
    with two_groups(allocator) as (job, mine, _):
        mine.next_call = Call(job, mine, 1, "barrier", SMALL)
        previous = signal.signal(signal.SIGUSR1, lambda *_: act(mine))
        LatePeer(lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1))
        try:
            with pytest.raises(MpirpcError, match=message):
                Call(job, mine, 0, "all_reduce", LARGE).run()
        finally:
            signal.signal(signal.SIGUSR1, previous)
