"""A manager's folder: which steps it holds, in what condition, and deleting some of them."""

from __future__ import annotations

import contextlib
import json
import operator
import os
import re
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from mpirpc._process import network_files
from mpirpc.checkpoint._format import commit, foreign
from mpirpc.checkpoint._format.io import sync_folder
from mpirpc.checkpoint._retention import Line, Record, latest_line
from mpirpc.errors import CheckpointError, DamagedCheckpointError

_LINE = "rollbacks.json"


def notes_of(line: Line) -> dict[str, Any]:
    return {"rollbacks": line.rollbacks, "abandoned": sorted(line.abandoned)}


def _line_in(notes: Mapping[str, Any]) -> Line:
    return Line(int(notes.get("rollbacks", 0)), frozenset(notes.get("abandoned", ())))


def name_of(step: int) -> str:
    if not hasattr(step, "__index__"):
        raise TypeError(f"a step is a whole number, not a {type(step).__qualname__}")
    step = operator.index(step)
    if step < 0:
        raise ValueError(f"a step cannot be negative, as {step} is")
    return f"step-{step:08d}"


def other_contents(folder: str) -> str:
    """What a folder holds that one checkpoint saved there would be confused with, if anything."""
    if os.path.isdir(folder) and StepFolder(folder).numbers():
        return "the steps of a CheckpointManager, whose restore reads only those"
    if foreign.has_weights(folder):
        return "weights in another format, which from_pretrained and other programs go on reading"
    return ""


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
                line = _line_in(notes)
            except (TypeError, ValueError) as error:
                raise DamagedCheckpointError(f"step {step} has malformed notes") from error
            metric = metric if isinstance(metric, float) else None
            known = _Cached(stamp, Record(document["generation"], metric, line))
            self._cache = {**self._cache, step: known}  # a background save may be reading it
        return known.record

    def line(self, records: Mapping[int, Record]) -> Line:
        """The latest line of saves, even if its own steps are gone."""
        return latest_line(records, self._kept_line())

    def _kept_line(self) -> Line:
        path = os.path.join(self.folder, _LINE)
        network_files.exists(path)
        try:
            with open(path, "rb") as file:
                return _line_in(json.load(file))
        except FileNotFoundError:
            return Line()
        except (AttributeError, TypeError, ValueError) as error:
            raise DamagedCheckpointError(
                f"{path}, which lists the abandoned steps, is damaged: {error}. Delete it to go by "
                "the steps' own manifests."
            ) from error

    def keep_line(self) -> None:
        """Copy the latest line out of the manifests, which may be deleted or lost."""
        line = self.line(self.records())
        if line.rollbacks <= self._kept_line().rollbacks:
            return
        partial = os.path.join(self.folder, f".{_LINE}.{secrets.token_hex(4)}")
        try:
            with open(partial, "x", encoding="ascii") as file:
                json.dump(notes_of(line), file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, os.path.join(self.folder, _LINE))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)
        sync_folder(self.folder)

    def set_aside(self) -> list[str]:
        """The names of the abandoned steps that `make_room` has renamed."""
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        return sorted(name for name in names if re.match(r"step-[0-9]{8,}\.abandoned-", name))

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
