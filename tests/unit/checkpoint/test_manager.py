import os
import shutil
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
    _load,
    read,
)
from mpirpc.testing import fake_world
from tests.support.ranks import assert_same, data_files, flip, save


@pytest.fixture(autouse=True)
def one_rank():
    with fake_world(0, 1):
        yield


def at(step):
    return {"step": step, "w": torch.full((3,), float(step))}


def filled(path, steps, **options):
    """A job that goes on from the folder's latest step."""
    manager = CheckpointManager(path, **options)
    manager.restore(at(0))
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
        manager.restore(at(0))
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
    manager = filled(path, [10], keep=1)
    filled(path, [30], keep=2)
    damage(path, 30)
    with pytest.raises(CheckpointError, match="cannot store"):
        manager.save(40, {"bad": print})
    with pytest.warns(CheckpointWarning, match="skipped step 30"):
        assert manager.restore(at(0)) == 10


def test_a_damaged_checkpoint_neither_counts_as_kept_nor_is_deleted(path):
    manager = filled(path, [1, 2], keep=2)
    damage(path, 2)
    with pytest.warns(CheckpointWarning):
        manager.restore(at(0))
    manager.save(3, at(3))
    assert manager.steps() == [1, 3]
    manager.save(4, at(4))
    assert sorted(os.listdir(path)) == ["rollbacks.json", *(f"step-0000000{n}" for n in "234")]


def test_only_damage_is_a_reason_to_fall_back(path):
    manager = filled(path, [1])
    manager.save(2, {**at(2), "more": 1})
    with pytest.raises(StateMismatchError):
        manager.restore(at(0))
    with pytest.warns(CheckpointWarning, match="restored in part.*'more'"):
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


def restarted(path):
    state = at(0)
    step = CheckpointManager(path).restore(state)
    assert step == CheckpointManager(path).latest_step()
    assert_same(state, at(step))
    return step


def test_a_restart_follows_the_line_of_the_last_rollback(path):
    manager = filled(path, [100, 200, 300, 400], keep=4)
    manager.restore(at(0), step=200)
    assert restarted(path) == 400  # looking abandons nothing
    manager.async_save(210, at(210)).result()
    assert restarted(path) == 210
    assert filled(path, [220, 500], keep=1).steps() == [300, 400, 500]
    manager.delete(500)
    manager.restore(at(0), step=400)
    manager.restore(at(0), step=300)
    manager.save(310, at(310))
    damage(path, 310)
    with pytest.warns(CheckpointWarning, match="skipped step 310"):
        assert CheckpointManager(path).restore(at(0)) == 300


def test_a_rollback_can_be_taken_back(path):
    manager = filled(path, [1, 5], keep=None)
    for start, step in [(1, 2), (2, 3), (5, 6)]:
        manager.restore(at(0), step=start)
        manager.save(step, at(step), metric=step)
        assert restarted(path) == step
    assert manager.best_step() == 6
    assert filled(path, [7], keep=1).steps() == [2, 3, 7]


def test_an_abandoned_step_stays_when_its_number_is_saved_again(path):
    manager = filled(path, [1, 2, 3])
    manager.restore(at(0), step=1)
    manager.save(2, at(9))
    manager.save(2, at(2))
    (aside,) = path.glob("step-00000002.abandoned-*")
    assert_same(read(aside), at(2))
    assert restarted(path) == 2 and manager.steps() == [1, 2, 3]


def test_nothing_is_deleted_or_replaced_through_a_link(path, tmp_path):
    old = filled(tmp_path / "old", [1, 2, 3])
    (tmp_path / "old/step-00000002/manifest.json").unlink()
    before = sorted((tmp_path / "old").rglob("*"))
    path.mkdir()
    for step in (1, 2, 3):
        (path / f"step-{step:08d}").symlink_to(old.path(step))
    new = CheckpointManager(path, keep=1)
    assert new.restore(at(0)) == 3
    with pytest.raises(CheckpointError, match=r"is a link.* delete\(3\)"):
        new.save(3, at(4))
    new.save(4, at(4))
    new.delete(2)
    assert sorted(os.listdir(path)) == ["rollbacks.json", "step-00000004"]
    assert sorted((tmp_path / "old").rglob("*")) == before


def test_a_link_to_a_deleted_step_is_no_fresh_start(path):
    path.mkdir()
    (path / "step-00000001").symlink_to("gone")
    with pytest.raises(DamagedCheckpointError, match="link to gone, which is missing"):
        CheckpointManager(path).restore(at(0))


@pytest.mark.parametrize("lose", [os.unlink, lambda file: os.truncate(file, 60)])
def test_steps_without_manifests_are_an_error_and_only_delete_removes_them(path, lose):
    manager = filled(path, [1, 2])
    files = sorted(path.rglob("*.safetensors"))
    for file in path.glob("*/manifest.json"):
        lose(file)
    with pytest.raises(DamagedCheckpointError, match="every checkpoint .* is damaged"):
        manager.restore(at(0))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError):
        patch.setattr(os, "pwrite", None)
        manager.save(2, at(2))
    manager = CheckpointManager(path, keep=1)
    with pytest.warns(CheckpointWarning, match="without a restore"):
        manager.save(3, at(3))
    manager.save(4, at(4))
    assert all(file.exists() for file in files)
    for step in (1, 2, 2, 9):
        manager.delete(step)
    assert sorted(os.listdir(path)) == ["rollbacks.json", "step-00000004"]


def test_delete_refuses_what_is_not_ours(path):
    (path / "step-00000001").mkdir(parents=True)
    (path / "step-00000001/manifest.json").write_text("mine")
    with pytest.raises(CheckpointError, match="cannot delete .* is not mpirpc's"):
        CheckpointManager(path).delete(1)


def test_a_manager_on_one_checkpoint_says_so(path, tmp_path):
    manager = CheckpointManager(filled(path, [7]).path(7))
    for call in (lambda: manager.restore(at(0)), lambda: manager.save(8, at(8))):
        with pytest.raises(CheckpointError, match=r"is one checkpoint.*restore\(step=7\)"):
            call()
    save(at(1), tmp_path / "plain")
    for name in ("plain", "plain/manifest.json"):
        with pytest.raises(CheckpointError, match="checkpoint.load"):
            CheckpointManager(tmp_path / name).restore(at(0))


def test_a_tilde_is_expanded_and_a_url_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    filled("~/run", [1])
    assert_same(read("home/run/step-00000001"), at(1))
    for url in ("s3://bucket/run", Path("gs://bucket/run"), "simplecache::s3://bucket"):
        for call in (CheckpointManager, read, lambda to: save(at(1), to)):
            with pytest.raises(ValueError, match="bucket.* is a URL"):
                call(url)
    assert os.listdir() == ["home"]


def rolled_back(path):
    manager = filled(path, [10, 20, 30], keep=5)
    manager.restore(at(0), step=10)
    manager.save(11, at(11))
    return manager


def test_steps_stay_abandoned_when_the_newer_ones_go(path):
    manager = rolled_back(path)
    (path / "step-00000011/manifest.json").unlink()
    with pytest.warns(CheckpointWarning, match="skipped step 11"):
        assert restarted(path) == 10
    manager.delete(11)
    assert restarted(path) == 10
    manager.delete(10)
    with pytest.raises(CheckpointError, match="only abandoned steps: step-00000020, step-0+30"):
        manager.restore(at(0))
    manager.restore(at(0), step=20)
    manager.save(21, at(21))
    manager.delete(21)
    assert restarted(path) == 20


def test_a_damaged_list_of_abandoned_steps_is_named_and_written_again(path):
    manager = rolled_back(path)
    (path / "rollbacks.json").write_text("{")
    with pytest.raises(DamagedCheckpointError, match=r"rollbacks.json, .* delete this file"):
        manager.restore(at(0))
    (path / "rollbacks.json").unlink()
    manager.delete(11)
    assert restarted(path) == 10


@pytest.mark.parametrize("first", [5, 10])
def test_a_run_that_did_not_restore_abandons_the_old_runs_steps(path, first):
    filled(path, [10, 20, 30])
    manager = CheckpointManager(path, keep=1)
    with pytest.warns(CheckpointWarning, match="without a restore.* steps 10, 20, 30") as caught:
        manager.save(first, at(first))
        manager.save(20, {**at(20), "step": "new"})
    state = at(0)
    assert len(caught) == 1 and CheckpointManager(path).restore(state) == 20
    assert state["step"] == "new"
    steps = sorted(str(read(each)["step"]) for each in path.glob("step-*"))
    assert steps == [
        "10",
        "20",
        "30",
        "new",
    ]


def test_restoring_a_step_that_is_gone_lists_the_others(path):
    with pytest.raises(CheckpointError, match="step 1 in .*: it has the steps 2, 3"):
        filled(path, [1, 2, 3], keep=2).restore(at(0), step=1)


def test_swapped_arguments_are_named(path):
    with pytest.raises(TypeError, match="not a dict. save and load take the state first"):
        save(path, at(1))
    with pytest.raises(TypeError, match="a step is a whole number, not a dict"):
        CheckpointManager(path).save(at(1), 1)


def test_a_save_beside_another_state_is_refused(path, tmp_path):
    filled(path, [1])
    with pytest.raises(CheckpointError, match="holds the steps of a CheckpointManager"):
        save(at(1), path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(CheckpointError, match="holds model.safetensors, which from_pretrained"):
        save(at(1), tmp_path)
    assert not list(tmp_path.glob("generation-*")) + list(path.glob("generation-*"))
    save(at(1), tmp_path / "plain")
    with pytest.raises(CheckpointError, match="is one checkpoint"):
        CheckpointManager(tmp_path / "plain").save(2, at(2))


def test_a_step_that_is_saved_again_without_a_metric_stays_the_best(path):
    manager = CheckpointManager(path, keep=1, keep_best=1)
    for step, metric in [(10, 0.5), (20, 0.1), (20, None), (30, 0.9)]:
        manager.save(step, at(step), metric)
    assert (manager.steps(), manager.best_step()) == ([20, 30], 20)


def gone_back_to_10(path, times=1):
    manager = filled(path, [10, 20, 30], keep=None)
    for _ in range(times):
        manager.restore(at(0), step=10)
        manager.save(15, at(15))
    return manager


def test_an_abandoned_step_that_is_moved_away_and_back_stays_abandoned(path, tmp_path):
    manager = gone_back_to_10(path)
    shutil.move(manager.path(30), tmp_path / "archive")
    manager.save(16, at(16))
    manager.restore(at(0), step=15)
    manager.save(17, at(17))
    shutil.move(tmp_path / "archive", manager.path(30))
    assert CheckpointManager(path).restore(at(0)) == 17


def test_a_step_from_another_folder_does_not_undo_a_rollback(path, tmp_path):
    manager, other = gone_back_to_10(path), gone_back_to_10(tmp_path / "other", times=3)
    shutil.copytree(other.path(15), manager.path(2))
    assert CheckpointManager(path).restore(at(0)) == 15


def test_a_step_from_a_copy_of_the_folder_is_never_deleted(path, tmp_path):
    manager = filled(path, [10])
    fork = filled(shutil.copytree(path, tmp_path / "fork"), [15])
    manager.save(20, at(20))
    shutil.move(fork.path(15), manager.path(15))
    assert filled(path, [30, 40], keep=1).steps() == [15, 40]


def test_the_latest_step_is_not_none_beside_an_unreadable_manifest(path):
    Path(filled(path, [10]).path(10), "manifest.json").write_text("{")
    assert CheckpointManager(path).latest_step() == 10


def test_a_reader_follows_a_job_that_deletes_the_step_being_read(path, monkeypatch):
    trainer, direct_load = filled(path, [0, 1], keep=1, keep_every=100), _load.direct_load

    def overtaken(*arguments):
        monkeypatch.undo()
        filled(path, [2], keep=1, keep_every=100)
        return direct_load(*arguments)

    monkeypatch.setattr(_load, "direct_load", overtaken)
    assert CheckpointManager(path).restore(state := at(9)) == 2
    assert state["step"] == 2 and trainer.steps() == [0, 2]


@pytest.mark.parametrize("schedule", ["StepLR", "ReduceLROnPlateau"])
def test_restoring_into_state_dicts_reaches_their_optimizer_and_scheduler(path, schedule):
    def build():
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        options = {"step_size": 1} if schedule == "StepLR" else {"patience": 0}
        return model, optimizer, getattr(torch.optim.lr_scheduler, schedule)(optimizer, **options)

    def state_of(objects):
        return dict(
            zip(("model", "optim", "sched"), (it.state_dict() for it in objects), strict=True)
        )

    model, optimizer, scheduler = trained = build()
    for _ in range(3):
        model(torch.ones(2)).backward()
        optimizer.step()
        scheduler.step(*[1.0] * (schedule != "StepLR"))
    CheckpointManager(path).save(3, state_of(trained))
    fresh, twin = build(), build()
    state, untouched = state_of(fresh), state_of(twin)
    CheckpointManager(path).restore(state)
    for got in (state, state_of(fresh)):
        assert_same(got, state_of(trained))
    assert_same(state_of(twin), untouched)


def test_a_new_head_is_not_left_as_to_empty_found_it(path):
    def build(*more):
        return torch.nn.Sequential(torch.nn.Linear(2, 2), *more)

    (manager := CheckpointManager(path)).save(1, build())
    model = build(torch.nn.Linear(2, 1)).to("meta").to_empty(device="cpu")
    with pytest.raises(StateMismatchError, match="'1.weight', '1.bias' is not in .* to_empty"):
        manager.restore(model, strict=False)
    model[1].reset_parameters()
    with pytest.warns(CheckpointWarning, match="restored in part"):
        assert manager.restore(model, strict=False) == 1
