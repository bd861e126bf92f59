"""Ranks on several hosts read what they all want only once."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mpirpc import checkpoint
from mpirpc.checkpoint import CheckpointManager, CheckpointWarning, _sharing
from mpirpc.checkpoint._format import safetensors
from mpirpc.errors import DeadlineError
from mpirpc.sharding import ChunkShardingSpec
from tests.support.cuts import assert_holds, counting, cpus, cut
from tests.support.ranks import assert_same, data_files, flip

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def several_hosts(world, monkeypatch):
    monkeypatch.setattr(_sharing, "host", lambda: f"host{world.rank}")
    monkeypatch.setattr(_sharing, "LEAST_BYTES", 1)
    monkeypatch.setattr(_sharing, "BATCH_BYTES", 256)
    monkeypatch.setattr(safetensors, "BLOCK_BYTES", 64)


def test_each_byte_is_read_once_whatever_the_memory_that_it_goes_to(world, path, monkeypatch):
    def by(dim, tensor):
        return cut(tensor, ChunkShardingSpec(dim, cpus(range(world.size))))

    wholes = [counting(40, 9) + n for n in range(5)] + [counting(n) for n in range(9)]
    wholes += [torch.tensor(True), counting(3, dtype=torch.complex128)]
    checkpoint.save([by(0, wholes[0]), by(1, wholes[1]), *wholes[2:]], path)
    state = [torch.zeros_like(whole) for whole in wholes]
    if world.rank:
        state[2:5] = torch.zeros(9, 40).T, torch.zeros(40, 9).double(), np.zeros((40, 9), ">f4")
    counts, read = [], safetensors.DataFile._read_block
    with monkeypatch.context() as patch:
        count = lambda *args: counts.append(len(args[-1])) or read(*args)  # noqa: E731
        patch.setattr(safetensors.DataFile, "_read_block", count)
        checkpoint.load(state, path)
    assert world.allreduce(sum(counts)) == sum(whole.nbytes for whole in wholes) > sum(counts)
    assert [each.tolist() for each in state] == [whole.tolist() for whole in wholes]

    state[0], state[1] = by(0, torch.zeros(40, 9)), torch.zeros(40, 9)
    checkpoint.load(state if world.rank else dict(enumerate(state[:2])), path, strict=False)
    if world.rank:
        assert_holds(state[0], wholes[0])
        assert_same(state[1], wholes[1])


def test_safetensors_are_shared_and_an_overflow_is_noticed(world, path):
    saved = {"a": counting(100) * 1e4, "b": counting(70)}
    if not world.rank:
        save_file(saved, path)
    world.barrier()
    state = {"a": torch.zeros(100).to(torch.half if world.rank else torch.float), "b": None}
    with pytest.raises(checkpoint.CheckpointError, match="'a' overflow float16"):
        checkpoint.load(state, path)
    state["a"] = torch.zeros(100).to(torch.double if world.rank else torch.float)
    checkpoint.load(state, path)
    assert_same(state, {**saved, "a": saved["a"].to(state["a"].dtype)})


def test_damage_that_one_reader_finds_sends_all_to_the_step_before(world, path):
    manager = CheckpointManager(path)
    for step in (1, 2):
        manager.save(step, [counting(500) * step])
    if not world.rank:
        flip(data_files(path / "step-00000002")[0], -1000)
    world.barrier()
    state = [torch.zeros(500)]
    with pytest.warns(CheckpointWarning, match="skipped step 2, .* wrong checksum"):
        assert manager.restore(state) == 1
    assert_same(state, [counting(500)])


def test_a_reader_that_leaves_is_a_timeout_and_the_next_load_works(world, path, monkeypatch):
    def leave(*_):
        raise KeyboardInterrupt

    checkpoint.save([counting(500)], path)
    state = [torch.zeros(500)]
    with monkeypatch.context() as patch:
        if world.rank == 1:
            patch.setattr(_sharing.SharedReads, "_read", leave)
        with pytest.raises(KeyboardInterrupt if world.rank == 1 else DeadlineError):
            checkpoint.load(state, path, timeout=2)
    world.barrier()
    checkpoint.load(state := [torch.zeros(500)], path)
    assert_same(state, [counting(500)])
