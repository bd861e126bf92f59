"""Saves and loads that all ranks call, on MPI alone."""

import errno
import os
import signal
import threading
from random import Random

import pytest
import torch

from mpirpc import checkpoint
from mpirpc.checkpoint import (
    CheckpointError,
    CheckpointManager,
    CheckpointWarning,
    DamagedCheckpointError,
    PerRank,
    StateMismatchError,
)
from mpirpc.checkpoint._format import commit, safetensors
from mpirpc.sharding import ChunkShardingSpec
from tests.support.cuts import assert_holds, counting, cpus, cut, random_shape, random_spec
from tests.support.ranks import assert_same, data_files, flip

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.filterwarnings("error::mpirpc.checkpoint.CheckpointWarning"),
]


def make(world, value):
    spec = ChunkShardingSpec(0, cpus(range(world.size)))
    return {"step": value, "w": cut(counting(16, 3) * value, spec), "b": counting(3) * value}


def assert_saved(path, value):
    expected = {"step": value, "w": counting(16, 3) * value, "b": counting(3) * value}
    assert_same(checkpoint.read(path), expected)


def fail_on(world, rank, monkeypatch, name, number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    if world.rank == rank:
        monkeypatch.setattr(os, name, fail)


def test_any_sharding_loads_as_any_other_on_fewer_ranks_or_more(world, path):
    random = Random(0)
    wholes = [counting(*random_shape(random)) for _ in range(30)]
    few = world.size // 2
    comm = world.Split(world.rank < few)

    def sharded(ranks, scale):
        return [cut(whole * scale, random_spec(random, whole.shape, ranks)) for whole in wholes]

    original, smaller, again = sharded(world.size, 1), sharded(few, 0), sharded(world.size, 0)
    checkpoint.save(original, path)
    if world.rank < few:
        checkpoint.load(smaller, path, comm=comm)
        checkpoint.save(smaller, path, comm=comm)
    checkpoint.load(again, path)
    for tensor, whole in zip(again, wholes, strict=True):
        assert_holds(tensor, whole)
    assert_same(checkpoint.read(path), wholes)
    comm.Free()


def test_values_of_each_rank_follow_the_communicator_marked_or_not(world, path):
    comm = world.Split(0, -world.rank)
    generator = torch.Generator().manual_seed(world.rank)
    checkpoint.save({"rng": PerRank(generator), "unmarked": world.rank}, path, comm=comm)
    state = {"rng": PerRank(torch.Generator()), "unmarked": None}
    checkpoint.load(state, path, comm=comm)
    assert state["unmarked"] == world.rank
    assert_same(*(torch.rand(3, generator=g) for g in (state["rng"].value, generator)))
    comm.Free()


@pytest.mark.parametrize(
    ("rank", "call", "number"),
    [
        (1, "pwrite", errno.ENOSPC),
        (1, "open", errno.EACCES),
        (1, "fsync", errno.EIO),
        (0, "replace", errno.EROFS),
    ],
)
def test_a_failure_on_one_rank_raises_on_all_and_keeps_the_old(
    world, path, monkeypatch, rank, call, number
):
    checkpoint.save(make(world, 1), path)
    with monkeypatch.context() as patch:
        fail_on(world, rank, patch, call, number)
        with pytest.raises(CheckpointError, match=f"^rank {rank}: .*{os.strerror(number)}"):
            checkpoint.save(make(world, 2), path)
    assert_saved(path, 1)
    assert len(os.listdir(path)) == 2


def test_a_folder_that_one_rank_cannot_see_raises_on_all(world, path, tmp_path, monkeypatch):
    monkeypatch.setattr(commit, "VISIBLE_WITHIN", 0)
    checkpoint.save(make(world, 1), path)
    mine = tmp_path if world.rank == 1 else path
    for call in (checkpoint.save, checkpoint.load):
        with pytest.raises(CheckpointError, match="^rank 1: cannot see .* share") as caught:
            call(make(world, 2), mine)
        assert not isinstance(caught.value, DamagedCheckpointError)
    assert_saved(path, 1)


def test_one_ranks_bad_state_raises_on_all_before_any_changes(world, path):
    checkpoint.save(make(world, 1), path)
    state = make(world, 0)
    if world.rank == 1:
        state["b"] = torch.zeros(4)
    with pytest.raises(StateMismatchError, match=r"rank 1: 'b' has the shape \[4\]"):
        checkpoint.load(state, path)
    assert_holds(state["w"], torch.zeros(16, 3))
    assert list(checkpoint.load(state, path, strict=False).mismatched_keys) == ["b"]
    assert_holds(state["w"], counting(16, 3))
    for call in (checkpoint.save, checkpoint.async_save):
        with pytest.raises(CheckpointError, match="^rank 1: cannot store 'f'"):
            call({"f": print if world.rank == 1 else 0}, path)
    with pytest.raises(CheckpointError, match="rank 1: called checkpoint.load while the leading"):
        (checkpoint.load if world.rank == 1 else checkpoint.save)(state, path)


def test_training_and_its_collectives_go_on_during_an_async_save(world, path, monkeypatch):
    go, write = threading.Event(), safetensors.write
    monkeypatch.setattr(safetensors, "write", lambda *args: go.wait(60) and write(*args))
    state = make(world, 1)
    future = checkpoint.async_save(state, path)
    state["b"].zero_()
    state["w"].local_tensor().zero_()
    for step in range(20):
        assert world.allreduce(step) == step * world.size
    assert_holds(state["w"].reshard(ChunkShardingSpec(1, cpus([1]))), torch.zeros(16, 3))
    assert not future.done()
    go.set()
    future.result()
    assert_saved(path, 1)


def test_an_async_error_that_one_rank_has_not_seen_stops_the_next_save_on_all(
    world, path, monkeypatch
):
    with monkeypatch.context() as patch:
        fail_on(world, 0, patch, "pwrite", errno.ENOSPC)
        future = checkpoint.async_save(make(world, 1), path)
        checkpoint._background.wait()
    if world.rank != 1:
        with pytest.raises(CheckpointError, match="^rank 0: .*No space left"):
            future.result()
    with pytest.raises(CheckpointError, match="^rank 1: an earlier async_save .*No space left"):
        checkpoint.save(make(world, 2), path)
    checkpoint.save(make(world, 3), path)
    assert_saved(path, 3)


def test_all_ranks_fall_back_past_damage_that_one_of_them_finds(world, path):
    manager = CheckpointManager(path, keep=2)
    state = make(world, 0)
    assert manager.restore(state) is None
    manager.save(1, make(world, 1))
    manager.async_save(2, make(world, 2))
    manager.save(3, make(world, 3))
    assert manager.steps() == [2, 3]
    if world.rank == 0:
        flip(data_files(path / "step-00000003")[-1])
    with pytest.warns(CheckpointWarning, match="skipped step 3, .* wrong checksum"):
        assert manager.restore(state) == 2
    assert state["step"] == manager.latest_step() == 2
    assert_holds(state["w"], counting(16, 3) * 2)
    with pytest.raises(CheckpointError, match="rank 0 is saving step 4, but rank 1 step 5"):
        manager.save(4 + world.rank, state)


@pytest.fixture
def handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(("rank", "number"), [(0, signal.SIGTERM), (1, signal.SIGUSR1)])
def test_a_signal_to_one_rank_stops_all_at_the_same_step(world, path, handlers, rank, number):
    with CheckpointManager(path, signals=True) as manager:
        for step in range(1, 10):
            if (world.rank, step) == (rank, 4):
                signal.raise_signal(number)
            if manager.save_if_preempted(step, make(world, step)):
                break
    assert [step] == manager.steps() == [4]
    assert_saved(manager.path(4), 4)
