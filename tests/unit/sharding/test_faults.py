"""Rank 0 of two is stopped at each line, or runs out of memory, while shards move."""

import contextlib
import itertools
import re

import pytest
import torch

from mpirpc import sharding
from mpirpc._mpi.transfer import bulk, staged
from mpirpc.errors import MpirpcError
from mpirpc.sharding import ChunkShardingSpec, _world
from mpirpc.testing import fake_world
from tests.support import injection, memory_mpi
from tests.support.cuts import cpus, cut
from tests.support.faults import ERRORS, Allocator, LatePeer, attempt, forget

pytestmark = pytest.mark.slow

ROWS, COLUMNS = (ChunkShardingSpec(dim, cpus([0, 1])) for dim in (0, 1))
# The rest of the package is geometry, which has no effect.
FILES = [f"sharding/_{name}" for name in ("create", "meeting", "moving", "tensor", "world")]
SOURCE = tuple(injection.SOURCE + name for name in ("_mpi", "_memory", *FILES))


@pytest.fixture
def allocator(monkeypatch):
    monkeypatch.setattr(staged, "PIECE_BYTES", 24)
    return Allocator(monkeypatch)


@contextlib.contextmanager
def two_ranks(allocator):
    with memory_mpi.Job(2, eager_bytes=16) as job, pytest.MonkeyPatch.context() as patch:
        allocator.job = job
        teams = [iter(each) for each in zip(job.teams(), job.teams(), strict=True)]
        patch.setattr(_world, "open_team", lambda *_: next(teams[_world.pretended.get().rank]))
        yield job, teams


class Call:
    """One rank's side of one round."""

    def __init__(self, job, rank, turn, name):
        self.rank, self.name = rank, name
        self.whole = torch.arange(32.0).reshape(4, 8) + 100 * turn
        with fake_world(rank, 2):
            self.tensor = cut(self.whole.clone(), ROWS if name == "reshard" else COLUMNS)
        self.old = job.guard(self.tensor.local_tensor())

    def run(self):
        with fake_world(self.rank, 2):
            if self.name == "reshard":
                got = self.tensor.reshard(COLUMNS).local_tensor()
                assert torch.equal(got, self.whole.chunk(2, dim=1)[self.rank])
            elif self.name == "full_tensor":
                assert torch.equal(self.tensor.full_tensor(), self.whole)
            elif self.name == "shard_tensor":
                given = None if self.rank else self.old
                got = sharding.shard_tensor(given, ROWS).local_tensor()
                assert torch.equal(got, self.whole[:, :4].chunk(2)[self.rank])
            elif (got := self.tensor.gather(1)) is not None:
                assert torch.equal(got, self.whole)
        return "right"

    def check_and_go_on(self):
        """It has its old shards or its new ones. Then the program writes to them and drops them."""
        dim = self.tensor.sharding_spec().dim
        assert torch.equal(self.tensor.local_tensor(), self.whole.chunk(2, dim)[self.rank])
        self.old.fill_(-1)
        self.old.data = torch.empty(0)


def assert_the_next_call_works(job, name):
    job.is_past_deadlines = False
    peer = LatePeer(Call(job, 1, 1, name).run)
    peer.go()
    assert Call(job, 0, 1, name).run() == peer.result() == "right"


@pytest.fixture(scope="module")
def done():
    return {mode: set() for mode in injection.MODES}


@pytest.mark.parametrize("mode", injection.MODES)
@pytest.mark.parametrize("name", ["reshard", "gather", "full_tensor", "shard_tensor"])
def test_an_exception_at_any_line_gives_no_wrong_value(allocator, done, name, mode):
    def scenario(run):
        with two_ranks(allocator) as (job, teams):
            call, theirs = Call(job, 0, 0, name), Call(job, 1, 0, name)
            peer = LatePeer(lambda: attempt(theirs.run))
            peer.go()
            outcome = run(call.run)
            assert outcome.error is outcome.injected
            call.check_and_go_on()
            forget(outcome.error)
            has_met = teams[0].__length_hint__() < 2
            if not has_met:
                next(teams[0])
            # Only a bare exception can come between the making of a team and its first use.
            is_told = has_met and mode == injection.SIGNAL
            job.is_past_deadlines = outcome.error is not None and not is_told
            if peer.result() != "right":
                assert outcome.error is not None
                assert not is_told or "rank 0 was interrupted" in peer.result()
            assert_the_next_call_works(job, name)

    tried = done[mode]
    injection.everywhere(scenario, mode, error=ERRORS[mode], source=SOURCE, done=tried, visits=1)
    assert len(tried) > 200


@pytest.mark.parametrize("name", ["reshard", "full_tensor"])
def test_a_failed_allocation_gives_its_size_and_fails_both_ranks(allocator, name):
    for allocator.fails in itertools.count(1):
        with two_ranks(allocator) as (job, _):
            allocator.count = 0
            call, theirs = Call(job, 0, 0, name), Call(job, 1, 0, name)
            peer = LatePeer(lambda: attempt(theirs.run))  # noqa: B023
            if (result := attempt(call.run)) == "right":
                break
            assert re.search(r"rank 0: .* out of memory \(cannot allocate (32|64) bytes\)", result)
            assert "rank 0 was interrupted, or had an error" in peer.result()
            call.check_and_go_on()
            assert_the_next_call_works(job, name)
    assert allocator.fails > 1


def test_a_shard_that_is_resized_while_it_moves_fails_both_ranks(allocator, monkeypatch):
    with two_ranks(allocator) as (job, _):
        tensors = []
        for rank in range(2):
            with fake_world(rank, 2):
                tensors.append(sharding.ones(ROWS, 4, 8))
        storage, start = tensors[0].local_tensor().untyped_storage(), bulk.HostOutflow.post

        def post(flow):
            start(flow)
            storage.resize_(0)

        def gather(rank):
            with fake_world(rank, 2):
                return tensors[rank].gather(1)

        monkeypatch.setattr(bulk.HostOutflow, "post", post)
        peer = LatePeer(lambda: attempt(gather, 1))
        with pytest.raises(MpirpcError, match="rank 0: gather failed: .*storage was resized"):
            gather(0)
        assert re.search("MpirpcError: rank 1: gather .*rank 0", peer.result())
        job.contexts.clear()  # nothing can keep a resized storage's old memory
