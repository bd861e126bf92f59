"""Whatever stops a save, and whoever else saves, the path holds one whole checkpoint."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import threading
import warnings

import pytest

from mpirpc.checkpoint import CheckpointError, CheckpointManager, read
from mpirpc.checkpoint._format import commit
from mpirpc.sharding import ChunkShardingSpec
from tests.support.cuts import counting, cpus, cut
from tests.support.ranks import assert_same, data_files, on_ranks, save, save_together

OPERATIONS = ["mkdir", "open", "pwrite", "fsync", "close", "replace", "unlink", "rmdir", "listdir"]


def whole(value):
    return {"step": value, "w": counting(4, 2) * value}


def save_on_two(value, path):
    spec = ChunkShardingSpec(0, cpus([0, 1]))
    save_together(on_ranks(2, lambda _: {"step": value, "w": cut(whole(value)["w"], spec)}), path)


def saved_value(path):
    state = read(path)
    assert_same(state, whole(state["step"]))
    return state["step"]


@contextlib.contextmanager
def before_each_operation(hook):
    """Calls `hook(name, arguments)` before each file operation, other than the hook's own."""
    inside = False

    def wrap(name, real):
        def operation(*arguments, **options):
            nonlocal inside
            if not inside:
                inside = True
                try:
                    hook(name, arguments)
                finally:
                    inside = False
            return real(*arguments, **options)

        return operation

    with pytest.MonkeyPatch.context() as patch:
        for name in OPERATIONS:
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        yield


def at_operation(number, action):
    """A hook that acts at one operation. Its `fired` says whether there were so many."""
    counter = itertools.count()

    def hook(name, arguments):
        if next(counter) == number:
            hook.fired = True
            action(name, arguments)

    hook.fired = False
    return hook


def fail(name, arguments):
    if name == "close":
        os.close(*arguments)  # as the kernel does
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_each_file_operation_may_fail(path):
    outcomes = set()
    for number in itertools.count():
        save_on_two(1, path)
        assert len(os.listdir(path)) == 2
        hook, raised = at_operation(number, fail), False
        with before_each_operation(hook):
            try:
                save_on_two(2, path)
            except CheckpointError as error:
                raised = True
                assert "No space left" in str(error)
        outcomes.add((raised, saved_value(path)))
        if not hook.fired:
            break
    assert number > 30
    assert outcomes == {(True, 1), (True, 2), (False, 2)}


def states_on_the_way(folder, work):
    """A copy of the folder before each file operation: what a kill there would leave."""
    copies = []

    def copy(name, arguments):
        if folder.exists():
            copies.append(shutil.copytree(folder, folder.with_name(f"copy{len(copies)}")))

    with before_each_operation(copy):
        work()
    return copies


def test_a_kill_before_any_file_operation_leaves_the_old_or_the_new(path):
    save_on_two(1, path)
    copies = states_on_the_way(path, lambda: save_on_two(2, path))
    values = [saved_value(copy) for copy in copies]
    assert values == sorted(values) and set(values) == {1, 2}
    for copy in copies:
        save_on_two(3, copy)
        assert saved_value(copy) == 3 and len(os.listdir(copy)) == 2


def resumed(folder):
    """A manager that has restored without a warning, and the value that it found."""
    manager, state = CheckpointManager(folder, keep=1, collective=False), whole(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        manager.restore(state)
    return manager, state


def test_a_kill_in_a_managers_save_or_pruning_leaves_a_step_to_restore(path):
    (first := resumed(path)[0]).save(1, whole(1))
    steps = []
    for copy in states_on_the_way(path, lambda: first.save(2, whole(2))):
        manager, state = resumed(copy)
        steps.append(manager.latest_step())
        assert_same(state, whole(steps[-1]))
        manager.save(3, whole(3))
        assert os.listdir(copy) == ["step-00000003"]
    assert steps == sorted(steps) and set(steps) == {1, 2}


def test_a_kill_while_a_killed_save_is_cleared_away_looks_like_no_loss(path, tmp_path):
    (first := resumed(path)[0]).save(1, whole(1))
    copies = states_on_the_way(path, lambda: first.save(2, whole(2)))
    killed = [copy for copy in copies if list(copy.glob("*/*.pending"))][-1]
    killed = shutil.copytree(killed, tmp_path / "again" / "run")
    second, _ = resumed(killed)
    for copy in states_on_the_way(killed, lambda: second.save(2, whole(2))):
        manager, _ = resumed(copy)
        assert manager.latest_step() in (1, 2)
        manager.save(3, whole(3))
        assert os.listdir(copy) == ["step-00000003"]


def test_a_kill_while_a_step_is_set_aside_leaves_the_old_one_or_both(path):
    resumed(path)[0].save(1, whole(1))
    (manager, _), values = resumed(path), []
    for copy in states_on_the_way(path, lambda: manager.save(1, whole(2))):
        _, state = resumed(copy)
        values.append(saved_value(copy / "step-00000001"))
        assert_same(state, whole(values[-1]))
        assert 1 in [saved_value(file.parent) for file in copy.glob("*/manifest.json")]
    assert values == sorted(values) and set(values) == {1, 2}


def test_data_reaches_the_disk_before_the_manifest_and_that_before_any_deletion(path):
    save_on_two(1, path)
    events = []

    def note(name, arguments):
        if name == "fsync":
            events.append(os.fstat(*arguments).st_ino)
        elif name == "replace" or (name == "unlink" and arguments[0].endswith(".safetensors")):
            events.append(name)

    with before_each_operation(note):
        save_on_two(2, path)
    files = data_files(path)
    commit = events.index("replace")
    needed = [*files, files[0].parent, path, path / "manifest.json"]
    assert {file.stat().st_ino for file in needed} <= set(events[:commit])
    assert path.stat().st_ino in events[commit : events.index("unlink")]


def without_locks(monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("locks", [True, False])
def test_another_job_may_save_at_any_moment_of_a_save(path, monkeypatch, locks):
    if not locks:
        without_locks(monkeypatch)
    outcomes = set()
    for number in itertools.count():
        save_on_two(1, path)
        hook, raised = at_operation(number, lambda *_: save_on_two(3, path)), False
        with before_each_operation(hook):
            try:
                save_on_two(2, path)
            except CheckpointError:
                raised = True
        outcomes.add((raised, saved_value(path)))
        if not hook.fired:
            break
    assert outcomes == {(False, 2), (False, 3)} | (set() if locks else {(True, 3)})


@pytest.mark.parametrize("locks", [True, False])
def test_two_jobs_that_keep_saving_never_leave_a_mixture(path, monkeypatch, locks):
    if not locks:
        without_locks(monkeypatch)
    save_on_two(1, path)

    def keep_saving(value):
        for _ in range(5):
            with contextlib.suppress(CheckpointError):
                save_on_two(value, path)

    for _ in range(10):
        jobs = [threading.Thread(target=keep_saving, args=(value,)) for value in (2, 3)]
        for job in jobs:
            job.start()
        for job in jobs:
            job.join()
        assert saved_value(path) in (1, 2, 3)


def test_a_reader_gets_one_whole_checkpoint_or_is_told_of_the_save(path):
    outcomes = set()
    for number in itertools.count():
        save_on_two(1, path)
        hook = at_operation(number, lambda *_: save_on_two(2, path))
        with before_each_operation(hook):
            try:
                outcomes.add(saved_value(path))
            except CheckpointError as error:
                assert "was saved to while it was read" in str(error)
        if not hook.fired:
            break
    assert outcomes == {1, 2}


def test_files_that_are_not_ours_stay(path, tmp_path):
    save(whole(1), path)
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    (path / "generation-notes").mkdir()
    (path / f"generation-{'0' * 16}").symlink_to(elsewhere)
    theirs = [
        path / "notes.txt",
        path / "00000.safetensors",
        path / "generation-notes" / "00000.safetensors",
        data_files(path)[0].with_name("model.safetensors"),
        elsewhere / "00000.safetensors",
    ]
    for file in theirs:
        file.write_text("mine")
    save(whole(2), path)
    assert [file.read_text() for file in theirs] == ["mine"] * 5
    assert saved_value(path) == 2


def test_a_save_does_not_replace_what_is_not_a_checkpoint(path):
    path.write_text("mine")
    with pytest.raises(CheckpointError, match="is a file, and a checkpoint is a folder"):
        save(whole(1), path)
    path.unlink()
    path.mkdir()
    for text, message in [
        ('{"name": "web app"}', "is not mpirpc's"),
        ('{"format": "mpirpc-checkpoint", "version": 2, "more": 1}', "newer format"),
    ]:
        (path / "manifest.json").write_text(text)
        with pytest.raises(CheckpointError, match=message):
            save(whole(1), path)
        assert [file.read_text() for file in path.iterdir()] == [text]


def test_a_failed_save_spares_the_files_of_a_damaged_manifest_and_a_good_one_replaces_it(
    path, monkeypatch
):
    save(whole(1), path)
    files = data_files(path)
    (path / "manifest.json").write_bytes(b"")
    with monkeypatch.context() as patch, pytest.raises(CheckpointError):
        patch.setattr(commit, "write_at", lambda *arguments: fail("pwrite", arguments))
        save(whole(2), path)
    assert data_files(path) == files
    save(whole(3), path)
    assert saved_value(path) == 3 and len(os.listdir(path)) == 2
