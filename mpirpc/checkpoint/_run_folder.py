"""A manager's folder: which steps it holds, in what condition, and moving or deleting them.

    step-00000300/                        a step
    step-00000300.abandoned-9f2c41d7/     an abandoned step whose number has been saved again
    step-00000300.incoming-9f2c41d7/      that save, until it is committed and the two are renamed
    rollbacks.json                        a copy of the newest lineage

The old step stays in its place until the new one is whole, so a killed save changes nothing.
"""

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
from mpirpc.checkpoint._retention import Lineage, Record, leading_to, newest_lineage
from mpirpc.errors import CheckpointError, DamagedCheckpointError

_LINEAGE = "rollbacks.json"
_MOVED = re.compile(r"(step-[0-9]{8,})\.(abandoned|incoming)-([0-9a-f]+)")
# How other programs name a training step's checkpoint, and others that have no step's number.
_OTHERS_STEP = re.compile(r"(?:(?:global_)?step|checkpoint|ckpt|iter)?[-_=]?([0-9]+)(\.\w+)?")
_OTHERS_CHECKPOINT = re.compile(
    r"(?i)(last|latest|checkpoints?|ckpts?)\b.*|.*(step|epoch|iter)\D?\d.*"
)


def notes_of(lineage: Lineage) -> dict[str, Any]:
    return {"rollbacks": lineage.rollbacks, "abandoned": sorted(lineage.abandoned)}


def _lineage_in(notes: Mapping[str, Any]) -> Lineage:
    return Lineage(int(notes.get("rollbacks", 0)), frozenset(notes.get("abandoned", ())))


def name_of(step: int) -> str:
    if step is None:
        raise TypeError("the step is None, which `latest_step` gives for a folder with no steps")
    if not hasattr(step, "__index__"):
        raise TypeError(
            f"a step is a whole number, not a {type(step).__qualname__}. A manager's save takes "
            "the step first, and then the state."
        )
    step = operator.index(step)
    if step < 0:
        raise ValueError(f"a step cannot be negative, as {step} is")
    return f"step-{step:08d}"


def check_has_no_other_state(folder: str) -> None:
    """Raise if the folder holds a state that its readers would still take after a save there."""
    if os.path.isdir(folder) and RunFolder(folder).numbers():
        other = "the steps of a CheckpointManager, whose restore reads only those"
    elif names := foreign.well_known_weights(folder):
        other = f"{names[0]}, which from_pretrained and other programs would go on reading"
    else:
        return
    raise CheckpointError(f"{folder} holds {other}. Give a checkpoint a folder of its own.")


class _Cached(NamedTuple):
    stamp: tuple[int, int]  # the manifest's inode and time of change
    record: Record


class RunFolder:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._cache: dict[int, _Cached] = {}

    def path(self, step: int) -> str:
        return os.path.join(self.folder, name_of(step))

    def _names(self) -> list[str]:
        network_files.exists(self.folder)  # NFS could otherwise hide a run that another host made
        try:
            return sorted(os.listdir(self.folder))
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            raise CheckpointError(
                f"{self.folder} is a file, and a CheckpointManager needs the folder of a run. "
                "To load one checkpoint, use checkpoint.load."
            ) from None

    def numbers(self) -> list[int]:
        """Return the steps that have a folder or a link, whatever is in it."""
        names = self._names()
        steps = {int(name[5:]) for name in names if re.fullmatch(r"step-[0-9]{8,}", name)}
        paths = {step: self.path(step) for step in sorted(steps)}
        return [step for step, at in paths.items() if os.path.isdir(at) or os.path.islink(at)]

    def records(self) -> dict[int, Record]:
        """Return the steps whose manifest can be read."""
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
                lineage = _lineage_in(notes)
            except (TypeError, ValueError) as error:
                raise DamagedCheckpointError(f"step {step} has malformed notes") from error
            metric = metric if isinstance(metric, float) else None
            known = _Cached(stamp, Record(document["generation"], metric, lineage))
            self._cache = {**self._cache, step: known}  # a background save may be reading it
        return known.record

    def line_of(self, step: int, records: Mapping[int, Record]) -> dict[int, str]:
        """Return the generation of a step and of those that led to it, by their numbers."""
        ancestors = commit.read_document(self.path(step))["notes"].get("ancestors")
        named = set(str(ancestors).split()) if ancestors is not None else None
        return leading_to(step, records, named, self.lineage(records))

    def generations(self, records: Mapping[int, Record]) -> dict[int, set[str]]:
        """Return the committed generations of each step, also if its manifest cannot be read."""
        found: dict[int, set[str]] = {}
        for step in self.numbers():
            found[step] = {records[step].generation} if step in records else set()
            if step not in records:
                with contextlib.suppress(OSError):
                    listed = commit.generations(self.path(step))
                    found[step] = {name for name, is_debris in listed.items() if not is_debris}
        return found

    def lineage(self, records: Mapping[int, Record]) -> Lineage:
        """Return the newest lineage, even if the steps that recorded it are gone."""
        present = set().union(*self.generations(records).values())
        return newest_lineage(records, self._kept_lineage(), present)

    def live_steps(self) -> list[int]:
        """Return the steps that are not abandoned, in any condition."""
        records = self.records()
        abandoned = self.lineage(records).abandoned
        return [step for step, own in self.generations(records).items() if not own & abandoned]

    def committed(self) -> dict[int, set[str]]:
        """Return the committed generations of each step that has any."""
        return {step: own for step, own in self.generations(self.records()).items() if own}

    def _kept_lineage(self) -> Lineage:
        path = os.path.join(self.folder, _LINEAGE)
        network_files.exists(path)
        try:
            with open(path, "rb") as file:
                return _lineage_in(json.load(file))
        except FileNotFoundError:
            return Lineage()
        except (AttributeError, TypeError, ValueError) as error:
            raise DamagedCheckpointError(
                f"{path}, which lists the abandoned steps, is damaged: {error}. If the run's "
                "last saved step is still there, delete this file: that step has the same list."
            ) from error

    def keep_lineage(self) -> None:
        """Copy the newest lineage out of the manifests, which may be deleted or lost."""
        lineage = self.lineage(self.records())
        if lineage.rollbacks <= self._kept_lineage().rollbacks:
            return
        partial = os.path.join(self.folder, f".{_LINEAGE}.{secrets.token_hex(4)}")
        try:
            with open(partial, "x", encoding="ascii") as file:
                json.dump(notes_of(lineage), file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, os.path.join(self.folder, _LINEAGE))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)
        sync_folder(self.folder)

    def moved(self, kind: str) -> list[str]:
        """Return the names of the folders of one kind: "abandoned" or "incoming"."""
        return [it[0] for it in map(_MOVED.fullmatch, self._names()) if it and it[2] == kind]

    def loss(self, step: int) -> str:
        """Return what a step without a manifest has lost, or "" if it never was a checkpoint."""
        path = self.path(step)
        if os.path.islink(path) and not os.path.isdir(path):
            return f"{path} is a link to {os.readlink(path)}, which is missing"
        with contextlib.suppress(FileNotFoundError):
            if not all(commit.generations(path).values()):
                return f"{commit.manifest_path(path)} is missing"
        return ""

    def check_is_no_checkpoint(self) -> None:
        """Raise if the folder has no steps, and is itself a checkpoint."""
        if self.numbers() or not os.path.isdir(self.folder) or not commit.generations(self.folder):
            return
        parent, name = os.path.split(os.path.realpath(self.folder))
        advice = "Use checkpoint.load for it"
        if name.startswith("step-") and name[5:].isdecimal():
            advice = f"Give it {parent}, and call restore(step={int(name[5:])})"
        raise CheckpointError(
            f"{self.folder} is one checkpoint, and a CheckpointManager needs the folder that "
            f"holds a run's steps. {advice}."
        )

    def other_state(self, after: int | None) -> str | None:
        """Return the path of a state that is no step of ours, and may be newer than step `after`.

        With None for `after`, the run is about to start afresh, and any such state counts.
        """
        if commit.has_manifest(self.folder):
            return commit.manifest_path(self.folder)
        well_known = foreign.well_known_weights(self.folder) if after is None else []
        for name in self._names():
            path, numbered = os.path.join(self.folder, name), _OTHERS_STEP.fullmatch(name)
            if name in well_known:
                return path
            if numbered:
                is_suspect = after is None or int(numbered[1]) > after
                if is_suspect and name == name_of(int(numbered[1])):
                    is_suspect = not self._is_ours(path)
            else:
                is_suspect = after is None and bool(_OTHERS_CHECKPOINT.fullmatch(name))
            if is_suspect and not _MOVED.fullmatch(name) and foreign.may_hold_weights(path):
                return path
        return None

    @staticmethod
    def _is_ours(path: str) -> bool:
        """Whether a step's folder has a checkpoint in our format, or what is left of one."""
        if commit.has_manifest(path) or not os.path.isdir(path):
            return True
        with contextlib.suppress(FileNotFoundError):  # another job is deleting it
            others = (name for name in os.listdir(path) if not name.startswith("generation-"))
            return not any(foreign.may_hold_weights(os.path.join(path, name)) for name in others)
        return True

    def is_occupied(self, step: int) -> bool:
        """Whether a save into a step's folder would replace something."""
        path = self.path(step)
        return os.path.islink(path) or commit.has_manifest(path) or bool(self.loss(step))

    @staticmethod
    def incoming_suffix() -> str:
        return f".incoming-{secrets.token_hex(4)}"

    def replace(self, step: int, suffix: str) -> None:
        """Set a step aside, and give its place to the checkpoint whose folder has this suffix."""
        path = self.path(step)
        os.rename(path, path + suffix.replace("incoming", "abandoned"))
        try:
            os.rename(path + suffix, path)
        except FileNotFoundError:  # a reader's `finish_replacing` may have been quicker
            if not commit.has_manifest(path):
                raise
        sync_folder(self.folder)

    def finish_replacing(self) -> None:
        """Do the second rename of a `replace` that was killed between the two."""
        set_aside = self.moved("abandoned")
        for name in self.moved("incoming"):
            path = os.path.join(self.folder, name.partition(".")[0])
            if name.replace("incoming", "abandoned") in set_aside and not os.path.lexists(path):
                with contextlib.suppress(FileNotFoundError):  # the save is still running
                    os.rename(os.path.join(self.folder, name), path)

    def delete(self, step: int) -> None:
        path = self.path(step)
        with contextlib.suppress(FileNotFoundError):  # another rank or job was first
            if os.path.islink(path):
                os.unlink(path)
            else:
                commit.delete(path)

    def clear_debris(self) -> None:
        """Delete what killed saves and killed deletions have left."""
        incoming = [os.path.join(self.folder, name) for name in self.moved("incoming")]
        for path in (*map(self.path, self.numbers()), *incoming):
            if not (os.path.islink(path) or commit.has_manifest(path)):
                commit.clear_debris(path)
