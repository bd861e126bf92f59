"""Many ranks in one process: the real participants and the real leader, without MPI."""

import contextlib
import functools
import pickle

import numpy as np
import torch

from mpirpc import checkpoint
from mpirpc._state.participants import Participants
from mpirpc._state.stateful import LocalState
from mpirpc.checkpoint import _load, _save
from mpirpc.testing import fake_world

save = functools.partial(checkpoint.save, collective=False)
load = functools.partial(checkpoint.load, collective=False)
async_save = functools.partial(checkpoint.async_save, collective=False)


class Together(Participants):
    def __init__(self, make, states):
        size = len(states)
        self.everyone = [
            Participants(make(LocalState([((), state)], {}, rank, size, rank, size, True)), "test")
            for rank, state in enumerate(states)
        ]
        super().__init__(self.everyone[0].own, "test")

    def name(self, ranks):
        return f"ranks {ranks}: "

    def _everyone(self, phase, arguments):
        return [
            pickle.loads(pickle.dumps(participants.perform(phase, arguments)))
            for participants in self.everyone
        ]

    def close(self):
        for participants in self.everyone:
            participants.close()


def on_ranks(size, build):
    states = []
    for rank in range(size):
        with fake_world(rank, size):
            states.append(build(rank))
    return states


def save_together(states, path, memories=()):
    """Returns the warnings."""
    with contextlib.closing(
        Together(functools.partial(_save.Saver, str(path), None), states)
    ) as participants:
        for each, memory in zip(participants.everyone, memories, strict=False):
            each.own.memory = memory
        participants.run(_save.capture)
        return participants.run(
            lambda participants: _save.write_and_commit(participants, _save.Destination(path))
        )


def load_together(states, path, strict=True):
    with contextlib.closing(
        Together(functools.partial(_load.Loader, str(path)), states)
    ) as participants:
        return participants.run(lambda participants: _load.direct_load(participants, strict)[0])


def data_files(path):
    return sorted(path.glob("generation-*/*.safetensors"))


def flip(file, position=-1):
    data = bytearray(file.read_bytes())
    data[position] ^= 0x04
    file.write_bytes(data)


def assert_same(found, expected):
    """Equal in type and bit for bit, at every depth."""
    if isinstance(expected, dict):
        assert isinstance(found, dict) and set(found) == set(expected)
        for key in expected:
            assert_same(found[key], expected[key])
        return
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        raw = [
            t.new_empty(t.numel()).copy_(t.flatten()).view(torch.uint8) for t in (found, expected)
        ]
        assert torch.equal(*raw)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, float | complex):
        assert repr(found) == repr(expected)
    else:
        assert found == expected
