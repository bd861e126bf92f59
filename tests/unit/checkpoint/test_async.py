import gc
import threading
import weakref

import numpy as np
import pytest
import torch

from mpirpc._state import staging
from mpirpc.checkpoint import CheckpointError, CheckpointManager, PerRank, read
from mpirpc.checkpoint._format import safetensors
from tests.support.cuts import counting
from tests.support.ranks import assert_same, async_save, load, save


@pytest.fixture
def go(monkeypatch):
    """Holds back the writing until it is set."""
    event, write = threading.Event(), safetensors.write
    monkeypatch.setattr(safetensors, "write", lambda *args: event.wait(60) and write(*args))
    yield event
    event.set()


def build():
    return {"w": counting(3, 4).T, "array": np.ones(2), "log": [1], "own": PerRank([counting(2)])}


def test_the_state_may_change_or_go_once_the_call_returns(path, go):
    state = build()
    future = async_save(state, path)
    state["w"].zero_()
    state["array"][:] = 0
    state["log"].append(2)
    state["own"].value[0].zero_()
    memory = weakref.ref(state.pop("array"))
    assert not future.done() and not future.cancel() and memory() is None
    go.set()
    assert_same(read(path), {**build(), "own": [[counting(2)]]})  # `read` waits for the save
    assert future.done() and future.result() is None


def test_staging_buffers_are_reused_and_not_pinned(path):
    def buffers(state):
        async_save(state, path).wait()
        assert_same(read(path), state)
        return [
            buffer for kept in staging._idle_buffers["checkpoint", 0].values() for buffer in kept
        ]

    first, second = (buffers([counting(5) + n, counting(5) - n, counting(2)]) for n in (1, 2))
    assert list(map(id, first)) == list(map(id, second)) and len(first) == 3
    assert [buffer.shape for buffer in buffers([counting(7)])] == [(7,)]
    assert not any(buffer.is_pinned() for buffer in first)


def test_saves_commit_in_the_order_of_their_calls(path):
    futures = [async_save({"step": step, "w": counting(1000) * step}, path) for step in range(5)]
    state = {"step": None, "w": torch.zeros(1000)}
    load(state, path)
    assert_same(state, {"step": 4, "w": counting(1000) * 4})
    assert all(future.done() for future in futures)


def test_an_error_is_raised_once_by_the_future_or_else_by_what_comes_next(path, tmp_path):
    blocked = tmp_path / "file"
    blocked.touch()
    with pytest.raises(CheckpointError, match="is a file"):
        async_save({}, blocked).result()
    save({"step": 1}, path)
    manager = CheckpointManager(path, collective=False)
    for call in (lambda: save({}, path), lambda: async_save({}, path), manager.close):
        async_save({}, blocked)
        assert read(path) == {"step": 1}
        with pytest.raises(CheckpointError, match="an earlier async_save failed: .* is a file"):
            call()
    save({"step": 2}, path)


def test_a_relative_path_is_fixed_at_the_call(tmp_path, monkeypatch, go):
    monkeypatch.chdir(tmp_path)
    future = async_save([counting(1)], "a/b")
    monkeypatch.chdir(tmp_path.parent)
    go.set()
    future.result()
    assert_same(read(tmp_path / "a" / "b"), [counting(1)])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tensors_on_a_gpu_are_staged_in_pinned_memory(path):
    async_save([counting(9).cuda()], path).result()
    assert_same(read(path), [counting(9)])
    assert all(
        b.is_pinned() for kept in staging._idle_buffers["checkpoint", 0].values() for b in kept
    )


def test_a_background_save_leaves_the_garbage_collector_alone(path, monkeypatch):
    switches = []
    for name in ("disable", "enable"):
        monkeypatch.setattr(gc, name, lambda name=name: switches.append(name))
    manager = CheckpointManager(path, collective=False)
    manager.async_save(1, {"w": torch.ones(2)}).result()
    assert switches == [] and manager.steps() == [1]
