"""A host that has looked for a checkpoint too early sees it as soon as another host has made it."""

import contextlib
import errno
import os
from pathlib import Path

import pytest
import torch

from mpirpc import checkpoint
from mpirpc.checkpoint._format import commit


class Client:
    """As in nfs(5): a failed lookup is remembered until the folder that it failed in is opened."""

    def __init__(self):
        self.absent = set()

    @contextlib.contextmanager
    def mounted(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in ("stat", "lstat", "open", "listdir"):
                patch.setattr(os, name, self._through_cache(getattr(os, name), name == "listdir"))
            yield

    def _through_cache(self, function, refreshes):
        def call(path, *args, **kwargs):
            for part in [*reversed(Path(path).parents), Path(path)]:
                if part in self.absent or not os.access(part, os.F_OK):
                    self.absent.add(part)
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            if refreshes:
                self.absent = {each for each in self.absent if each.parent != Path(path)}
            return function(path, *args, **kwargs)

        return call


def joins_a_save(manager):
    (generation,) = os.scandir(manager.path(5))  # not through the cache
    commit.check_visible(manager.path(5), generation.name)


def lists_the_step(manager):
    assert manager.latest_step() == 5


def restores(manager):
    state = {"x": torch.zeros(3)}
    assert manager.restore(state) == 5 and state["x"].tolist() == [1, 1, 1]


def loads(manager):
    state = {"x": torch.zeros(3)}
    checkpoint.load(state, manager.path(5), collective=False)
    assert state["x"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("use", [joins_a_save, lists_the_step, restores, loads])
@pytest.mark.parametrize("existing", ["", "a", "a/b/run", "a/b/run/step-00000005"])
def test_no_stale_entry_on_the_way_hides_a_checkpoint(tmp_path, monkeypatch, existing, use):
    monkeypatch.setattr(commit, "VISIBLE_WITHIN", 0)
    (tmp_path / existing).mkdir(parents=True, exist_ok=True)
    here, there = (
        checkpoint.CheckpointManager(tmp_path / "a/b/run", collective=False) for _ in range(2)
    )
    client = Client()
    with client.mounted():
        assert here.latest_step() is None and not commit.has_manifest(here.path(5))
    there.save(5, {"x": torch.ones(3)})
    if use is joins_a_save:
        os.unlink(commit.manifest_path(there.path(5)))
    with client.mounted():
        use(here)
