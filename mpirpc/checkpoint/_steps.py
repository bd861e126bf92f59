"""A manager's folder: which steps it holds, in what condition, and deleting some of them."""

from __future__ import annotations

import contextlib
import operator
import os
import re
from typing import NamedTuple

from mpirpc._process import network_files
from mpirpc.checkpoint._format import commit
from mpirpc.checkpoint._retention import Line, Record
from mpirpc.errors import CheckpointError, DamagedCheckpointError


def name_of(step: int) -> str:
    step = operator.index(step)
    if step < 0:
        raise ValueError(f"a step cannot be negative, as {step} is")
    return f"step-{step:08d}"


class _Cached(NamedTuple):
    stamp: tuple[int, int]  # of the manifest
    record: Record


class StepFolder:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._cache: dict[int, _Cached] = {}

    def path(self, step: int) -> str:
        return os.path.join(self.folder, name_of(step))

    def numbers(self) -> list[int]:
        """The steps that have a folder or a link, whatever is in it."""
        network_files.exists(self.folder)  # or another host's run could look empty
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            raise CheckpointError(
                f"{self.folder} is a file, and a CheckpointManager needs the folder of a run. "
                "To load one checkpoint, use checkpoint.load."
            ) from None
        steps = {int(name[5:]) for name in names if re.fullmatch(r"step-[0-9]{8,}", name)}
        paths = {step: self.path(step) for step in sorted(steps)}
        return [step for step, at in paths.items() if os.path.isdir(at) or os.path.islink(at)]

    def records(self) -> dict[int, Record]:
        """The steps whose manifest can be read. The others are not ours to count or delete."""
        records = {}
        for step in self.numbers():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, CheckpointError):
                records[step] = self._record(step)
        self._cache = {step: known for step, known in self._cache.items() if step in records}
        return records

    def _record(self, step: int) -> Record:
        network_files.exists(commit.manifest_path(self.path(step)))
        status = os.stat(commit.manifest_path(self.path(step)))
        stamp, known = (status.st_ino, status.st_mtime_ns), self._cache.get(step)
        if known is None or known.stamp != stamp:
            document = commit.read_document(self.path(step))
            notes, metric = document["notes"], document["notes"].get("metric")
            try:
                line = Line(int(notes.get("rollbacks", 0)), frozenset(notes.get("abandoned", ())))
            except (TypeError, ValueError) as error:
                raise DamagedCheckpointError(f"step {step} has malformed notes") from error
            metric = metric if isinstance(metric, float) else None
            known = _Cached(stamp, Record(document["generation"], metric, line))
            self._cache = {**self._cache, step: known}  # a background save may be reading it
        return known.record

    def loss(self, step: int) -> str:
        """What a step without a manifest has lost. Nothing, if it is what a killed save left."""
        path = self.path(step)
        if os.path.islink(path) and not os.path.isdir(path):
            return f"{path} is a link to {os.readlink(path)}, which is missing"
        with contextlib.suppress(FileNotFoundError):
            if not all(commit.generations(path).values()):
                return f"{commit.manifest_path(path)} is missing"
        return ""

    def check_is_no_checkpoint(self, of_any_kind: bool) -> None:
        """Raise if the folder is a manager's step or, with `of_any_kind`, any save of ours."""
        if self.numbers() or not os.path.isdir(self.folder) or not commit.generations(self.folder):
            return
        parent, name = os.path.split(os.path.realpath(self.folder))
        is_step = name.startswith("step-") and name[5:].isdecimal()
        if is_step or of_any_kind:
            way = f"Give it {parent}, and call restore(step={int(name[5:])})" if is_step else ""
            raise CheckpointError(
                f"{self.folder} is one checkpoint, and a CheckpointManager needs the folder that "
                f"holds a run's steps. {way or 'Use checkpoint.load for it'}."
            )

    def make_room(self, step: int, abandoned: Record | None) -> None:
        """Before a save, which must replace neither another run's step nor an abandoned one."""
        path = self.path(step)
        if abandoned is not None:
            os.rename(path, f"{path}.abandoned-{abandoned.generation[-8:]}")
        elif os.path.islink(path):
            raise CheckpointError(
                f"{path} is a link, and a save would replace what is in {os.readlink(path)}. "
                f"Save another step, or call delete({step}), which removes only the link."
            )

    def delete(self, step: int) -> None:
        path = self.path(step)
        with contextlib.suppress(FileNotFoundError):  # another rank or job was first
            if os.path.islink(path):
                os.unlink(path)
            else:
                commit.delete(path)

    def clear_debris(self) -> None:
        """Delete what killed saves and killed deletions have left."""
        for path in map(self.path, self.numbers()):
            if not (os.path.islink(path) or commit.has_manifest(path)):
                commit.clear_debris(path)
