import os
import pickle
import signal
from pathlib import Path

import pytest
import torch

from mpirpc.checkpoint import (
    CheckpointError,
    CheckpointManager,
    CheckpointWarning,
    DamagedCheckpointError,
    StateMismatchError,
)
from mpirpc.testing import fake_world
from tests.support.ranks import assert_same, data_files, flip


@pytest.fixture(autouse=True)
def one_rank():
    with fake_world(0, 1):
        yield


def at(step):
    return {"step": step, "w": torch.full((3,), float(step))}


def filled(path, steps, **options):
    manager = CheckpointManager(path, **options)
    for step in steps:
        manager.save(step, at(step))
    return manager


def damage(path, step):
    flip(data_files(path / f"step-{step:08d}")[0])


def test_an_empty_folder_has_nothing_to_restore(path):
    manager = CheckpointManager(path)
    assert (manager.latest_step(), manager.best_step(), manager.restore(at(0))) == (None,) * 3
    assert not path.exists()


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [7, 8, 9]),
        ({"keep": None}, list(range(10))),
        ({"keep": 1, "keep_every": 4}, [0, 4, 8, 9]),
        ({"keep": 1, "keep_best": 2}, [3, 6, 9]),
        ({"keep": 2, "keep_best": 1, "mode": "max"}, [2, 8, 9]),
    ],
)
def test_the_policy_decides_what_stays_also_across_restarts(path, options, kept):
    metrics = [float("nan"), 5, torch.tensor(9.0), 1, None, 4, 2, 3, 3, 6]
    for step, metric in enumerate(metrics):
        manager = CheckpointManager(path, **options)
        manager.save(step, at(step), metric)
    assert manager.steps() == kept and len(os.listdir(path)) == len(kept)
    if "keep_best" in options:
        assert manager.best_step() == kept[0]
    state = at(0)
    assert manager.restore(state, step=kept[0]) == kept[0]
    assert_same(state, at(kept[0]))


def test_restore_falls_back_past_each_kind_of_damage(path):
    filled(path, range(1, 6), keep=None)
    damage(path, 5)
    flip(path / "step-00000004" / "manifest.json", 70)
    data_files(path / "step-00000003")[0].unlink()
    (path / "step-00000002" / "manifest.json").unlink()
    manager, state = CheckpointManager(path), at(0)
    with pytest.warns(CheckpointWarning) as caught:
        assert manager.restore(state) == 1
    assert [str(warning.message)[:14] for warning in caught] == [
        f"skipped step {n}" for n in "5432"
    ]
    assert_same(state, at(1))
    assert manager.latest_step() == 1
    with pytest.raises(DamagedCheckpointError):
        manager.restore(state, step=5)


def test_the_last_good_checkpoint_is_never_deleted(path):
    filled(path, [10, 30], keep=2)
    damage(path, 30)
    manager = filled(path, [20], keep=1)
    with pytest.raises(CheckpointError, match="cannot store"):
        manager.save(40, {"bad": print})
    with pytest.warns(CheckpointWarning, match="skipped step 30"):
        assert manager.restore(at(0)) == 20


def test_a_damaged_checkpoint_does_not_count_as_kept(path):
    manager = filled(path, [1, 2], keep=2)
    damage(path, 2)
    with pytest.warns(CheckpointWarning):
        manager.restore(at(0))
    manager.save(3, at(3))
    assert manager.steps() == [1, 3]
    manager.save(4, at(4))
    assert sorted(os.listdir(path)) == ["step-00000003", "step-00000004"]


def test_only_damage_is_a_reason_to_fall_back(path):
    manager = filled(path, [1])
    manager.save(2, {**at(2), "more": 1})
    with pytest.raises(StateMismatchError):
        manager.restore(at(0))
    assert manager.restore(at(0), strict=False) == 2
    (path / "step-00000002/manifest.json").write_text('{"format":"mpirpc-checkpoint","version":2,')
    with pytest.raises(CheckpointError, match="Upgrade"):
        manager.restore(at(0))


def test_a_run_does_not_start_afresh_when_every_checkpoint_is_damaged(path):
    manager = filled(path, [1, 2])
    damage(path, 1)
    damage(path, 2)
    with pytest.raises(DamagedCheckpointError, match="every checkpoint .* is damaged"):
        manager.restore(at(0))


def test_pruning_spares_files_that_are_not_ours(path):
    filled(path, [2])
    theirs = [path / name for name in ("log", "step-00000002/notes", "step-00000001/manifest.json")]
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    assert filled(path, [3], keep=1).steps() == [3]
    assert sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and "3" not in file.relative_to(path).parts[0]
    ) == sorted(theirs)


@pytest.mark.parametrize(
    "options", [{"keep": 0}, {"keep": 1.5}, {"keep_every": 0}, {"keep_best": -1}, {"mode": "low"}]
)
def test_bad_options_are_named(path, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must be"):
        CheckpointManager(path, **options)


def test_signals_are_caught_only_while_a_manager_watches(path):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(ValueError, match="signals=True"):
        CheckpointManager(path).preempted()
    with CheckpointManager(path, signals=True) as outer:
        with CheckpointManager(path, signals=True):
            pass
        assert signal.getsignal(signal.SIGTERM) is not before
        assert not outer.save_if_preempted(1, at(1)) and not path.exists()
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("collective", [True, False])
def test_a_signal_makes_the_next_step_save(path, collective):
    before = signal.getsignal(signal.SIGUSR2)
    with CheckpointManager(path, signals=[signal.SIGUSR2], collective=collective) as manager:
        signal.raise_signal(signal.SIGUSR2)
        assert manager.save_if_preempted(7, at(7))
    signal.raise_signal(signal.SIGUSR2)  # a second one must not kill a job that is leaving
    signal.signal(signal.SIGUSR2, before)
    assert manager.latest_step() == 7


def test_a_manager_that_an_earlier_release_pickled_still_saves_and_prunes(path):
    """It was built with keep=2, collective=False and signals=True, and pickled as text."""
    data = (Path(__file__).parents[2] / "data" / "manager-0.1.0.pickle").read_bytes()
    with pickle.loads(data.replace(b"/FOLDER", bytes(path))) as manager:
        for step in (1, 2, 3):
            manager.save(step, at(step))
        assert manager.steps() == [2, 3] and not manager.preempted()
