"""A manager deletes only the steps of its own run, and a restart goes on from the newest save."""

import itertools
import os
import shutil
from random import Random

import pytest
import torch

from mpirpc.checkpoint import CheckpointError, CheckpointManager, CheckpointWarning, read
from mpirpc.checkpoint._format import commit
from tests.support.ranks import data_files, flip, save


def manager_of(path, keep=2):
    return CheckpointManager(path, keep, collective=False)


def labelled(label):
    return {"label": label, "w": torch.ones(2)}


def on_disk(path):
    return {read(file.parent)["label"] for file in path.glob("*/manifest.json")}


def restored(path):
    state = labelled(None)
    manager_of(path).restore(state)
    return state["label"]


@pytest.mark.filterwarnings("ignore::mpirpc.checkpoint.CheckpointWarning")
@pytest.mark.parametrize("seed", range(25))
def test_whatever_jobs_share_a_folder_a_save_deletes_only_what_led_to_it(path, seed):
    """The answer comes from a record of which save followed which, kept apart from the files."""
    random, labels = Random(seed), itertools.count()
    history = {None: []}  # for each save, the saves that led to it, each with its step
    jobs, newest = [(manager_of(path), None)] * 2, None
    jobs[1] = manager_of(path), None
    for _ in range(30):
        manager, last = jobs[at := random.randrange(2)]
        action = random.random()
        if action < 0.15:
            jobs[at] = manager_of(path), None
        elif action < 0.35 and newest is not None:
            state, step = labelled(None), random.choice([None, *manager.steps()])
            manager = manager_of(path)
            manager.restore(state, step=step)
            jobs[at] = manager, state["label"]
        else:
            line = history[last]
            step = max(0, (line[-1][1] if line else 5) + random.choice([-3, 1, 1, 1, 2, 5]))
            line = [] if line and step < line[-1][1] else line
            before, newest = on_disk(path), next(labels)
            manager.save(step, labelled(newest))
            history[newest], jobs[at] = [*line, (newest, step)], (manager, newest)
            assert before - on_disk(path) <= {label for label, _ in line}
            assert restored(path) == newest


def test_a_run_that_restores_keeps_no_more_steps_than_asked(path):
    for start in (0, 3, 6):
        manager = manager_of(path)
        assert (manager.restore(labelled(None)) or 0) == start
        for step in range(start + 1, start + 4):
            manager.save(step, labelled(step))
    assert sorted(os.listdir(path)) == ["step-00000008", "step-00000009"]


def test_a_loop_that_counts_from_zero_again_is_told_and_loses_nothing(path):
    first = manager_of(path, keep=None)
    for step in (10, 20, 30):
        first.save(step, labelled(f"old {step}"))
    manager = manager_of(path, keep=1)
    manager.restore(labelled(None))
    with pytest.warns(CheckpointWarning, match="step 15 was saved after step 30.* 10, 20, 30"):
        manager.save(15, labelled("new 15"))
    for step in (20, 40):
        manager.save(step, labelled(f"new {step}"))
    assert on_disk(path) == {"old 10", "old 20", "old 30", "new 40"}


def test_only_a_step_that_this_manager_has_just_saved_is_overwritten(path):
    first = manager_of(path)
    for label in "ab":
        first.save(1, labelled(label))
    manager = manager_of(path)
    manager.restore(labelled(None))
    manager.save(1, labelled("c"))
    assert on_disk(path) == {"b", "c"} and restored(path) == "c"


@pytest.mark.parametrize("lost", ["*/*.safetensors", "manifest.json"])
@pytest.mark.parametrize("steps", [[20, 30, 40], [15], [30, 40]])
def test_a_step_that_was_passed_over_outlasts_the_run_and_never_takes_its_place(
    path, tmp_path, lost, steps
):
    first = manager_of(path)
    for step in (10, 20):
        first.save(step, labelled(f"old {step}"))
    (file,) = (path / "step-00000020").glob(lost)
    file.rename(tmp_path / "away")
    manager = manager_of(path, keep=1)
    with pytest.warns(CheckpointWarning, match="skipped step 20"):
        assert manager.restore(labelled(None)) == 10
    for step in steps:
        manager.save(step, labelled(f"new {step}"))
    (folder,) = path.glob("step-00000020*")
    (tmp_path / "away").rename(folder / file.relative_to(path / "step-00000020"))
    assert on_disk(path) == {"old 20", f"new {steps[-1]}"}
    assert restored(path) == f"new {steps[-1]}"


def test_a_step_copied_in_from_another_run_is_never_deleted(path, tmp_path):
    manager_of(tmp_path / "other").save(1, labelled("theirs"))
    manager_of(path).save(5, labelled("ours"))
    shutil.copytree(tmp_path / "other/step-00000001", path / "step-00000001")
    manager = manager_of(path, keep=1)
    manager.restore(labelled(None))
    manager.save(6, labelled("next"))
    assert on_disk(path) == {"theirs", "next"}


def test_two_jobs_that_save_one_step_at_once_do_not_overwrite_each_other(path, monkeypatch):
    begin = commit.Generation.begin

    def let_the_other_finish(generation):
        begin(generation)
        monkeypatch.setattr(commit.Generation, "begin", begin)
        manager_of(path).save(1, labelled("quick"))

    monkeypatch.setattr(commit.Generation, "begin", let_the_other_finish)
    with pytest.raises(CheckpointError, match="another job has just saved"):
        manager_of(path).save(1, labelled("slow"))
    assert on_disk(path) == {"quick"}


def write_weights(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(labelled("theirs"), file)


@pytest.mark.parametrize(
    "name",
    [
        "step-00000500/pytorch_model.bin",
        "step-00000500/model/weights.pt",
        "step-500/model.safetensors",
        "step_500.pt",
        "checkpoint-500/model.safetensors",
        "global_step500/mp_rank_00_model_states.pt",
        "500/__0_0.distcp",
    ],
)
def test_restore_neither_starts_afresh_nor_goes_back_beside_a_newer_step(path, name):
    write_weights(path / name)
    manager = manager_of(path)
    with pytest.raises(CheckpointError, match="500.* would start afresh"):
        manager.restore(labelled(None))
    manager.save(400, labelled(400))
    with pytest.raises(CheckpointError, match="500.* would go back to step 400"):
        manager.restore(labelled(None))
    assert manager.restore(labelled(None), step=400) == 400
    manager.save(600, labelled(600))
    assert restored(path) == 600 and (path / name).exists()


@pytest.mark.parametrize(
    ("name", "is_a_checkpoint"),
    [
        ("last.ckpt", True),
        ("checkpoints/epoch=3-step=70.ckpt", True),
        ("model.safetensors", True),
        ("tokens.bin", False),
        ("data/train.pt", False),
        ("step-00000001/notes.txt", False),
    ],
)
def test_a_fresh_start_is_refused_only_beside_what_looks_like_a_checkpoint(
    path, name, is_a_checkpoint
):
    write_weights(path / name)
    if is_a_checkpoint:
        with pytest.raises(CheckpointError, match="would start afresh"):
            restored(path)
    else:
        assert restored(path) is None


def test_a_plain_checkpoint_among_the_steps_stops_a_restore(path, tmp_path):
    """The last release allowed such a save, with a warning."""
    manager_of(path).save(1, labelled("step"))
    save(labelled("final"), tmp_path / "final")
    shutil.copytree(tmp_path / "final", path, dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match="manifest.json is not a step"):
        restored(path)
    assert read(path)["label"] == "final"
    assert manager_of(path).restore(labelled(None), step=1) == 1


def test_a_failed_save_abandons_and_moves_nothing(path):
    manager_of(path).save(1, labelled("old"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError):
        patch.setattr(os, "pwrite", None)
        manager_of(path).save(1, labelled("new"))
    assert restored(path) == "old"
    flip(data_files(path / "step-00000001")[0])
    with pytest.raises(CheckpointError, match="every checkpoint .* is damaged"):
        restored(path)


def test_restore_says_which_keys_it_left_out(path):
    manager_of(path).save(1, {"w": torch.ones(2), "old": 1, "shape": torch.ones(1)})
    state = {"w": torch.zeros(2), "new": 2, "shape": torch.zeros(3)}
    with pytest.warns(CheckpointWarning, match="old values of: 'new', 'shape'; .* state: 'old'"):
        assert manager_of(path).restore(state, strict=False) == 1
