"""Opens whatever is at a path, and reads a checkpoint in our own format."""

from __future__ import annotations

import contextlib
import functools
import json
import operator
import os
from collections.abc import Hashable
from typing import Any, NamedTuple

from mpirpc._process import network_files
from mpirpc._state import gc_pause
from mpirpc._state.plan import Stored
from mpirpc._state.source import Saved, SavedPerRank, Source, children, leaves
from mpirpc._state.tree import tree_of
from mpirpc._state.values import Path, decode
from mpirpc.checkpoint._format import commit, manifest
from mpirpc.checkpoint._format.foreign import open_foreign
from mpirpc.checkpoint._format.io import InputFile, parsing
from mpirpc.checkpoint._format.safetensors import PER_RANK, DataFile, shape_from
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import Box, layout_of


def open_source(path: str | os.PathLike[str]) -> Source:
    path = commit.absolute(path)
    try:
        data = manifest_in(path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    return open_foreign(path) if data is None else Checkpoint(path, data)


def manifest_in(path: str) -> bytes | None:
    """Return the manifest of a checkpoint of ours, or None for anything else.

    Another job's save may replace the generation just after the manifest is read. It is then read
    again.
    """
    if not commit.has_manifest(path):
        return None
    for _ in range(3):
        data = commit.read_manifest(path)
        generation = os.path.join(path, commit.document_in(path, data)["generation"])
        if network_files.exists(generation) and os.path.isdir(generation):
            return data
    raise DamagedCheckpointError(f"{generation} is missing, with every tensor")


class Checkpoint(Source):
    """A checkpoint in our own format."""

    format = f"mpirpc, version {manifest.VERSION}"
    foreign = False
    has_data_files = True

    @gc_pause.paused()
    def __init__(self, path: str, data: bytes) -> None:
        super().__init__(path)
        where = commit.manifest_path(path)
        self.manifest = manifest.from_bytes(data, where)
        self.tensors = self.manifest.tensors
        self.optimizers = self.manifest.optimizers
        self.modules = self.manifest.modules
        self.callers = len(self.manifest.ranks)
        self._records: dict[int, _RankRecord] = {}  # by the number of the rank's file
        # Where nothing says which rank's copy to take, a buffer gets the first holder's.
        self._undecided: dict[Path, Saved] = {
            path: SavedPerRank(name, is_marked=False)
            for path, (name, is_buffer) in self.manifest.differing.items()
            if not is_buffer
        }
        with parsing(where):
            self.tree = tree_of(self, self.manifest.tree, self.tensors, replaced=self._undecided)

    def show_as_saved_by(self, position: int) -> None:
        """Where the ranks saved different values under one key, put this rank's into the tree.

        One leaf takes the place of another, so the leaves stay in the same order on all ranks.
        """
        if not (self.manifest.differing or self.manifest.uneven):
            return
        record = self._record_of(position)
        names = {path: how.name for path, how in self.manifest.differing.items()}
        own = {path: record.values[name] for path, name in names.items() if name in record.values}
        with parsing(commit.manifest_path(self.path)):
            replaced = self._undecided | own
            self.tree = tree_of(self, self.manifest.tree, self.tensors, replaced=replaced)
            self.others = {
                id(child)
                for number, keys in record.keys.items()
                for key, child in children(_node_at(self.tree, self.manifest.uneven[number]))
                if key not in keys
            }

    def _open_file(self, number: int) -> DataFile:
        name = os.path.join(self.manifest.generation, manifest.file_name(number))
        if number not in self.manifest.files:
            raise DamagedCheckpointError(f"the manifest in {self.path} does not list {name}")
        try:
            file = InputFile(self.path, name)
        except DamagedCheckpointError:
            self._check_current()
            raise
        return DataFile(file, self.manifest.files[number], self.manifest.block_bytes)

    def check_visible(self) -> None:
        try:
            commit.check_visible(self.path, self.manifest.generation)
        except CheckpointError:
            self._check_current()
            raise

    def _check_current(self) -> None:
        """Raise if a file is absent only because another job's save has replaced it."""
        with contextlib.suppress(DamagedCheckpointError):
            if commit.read_document(self.path)["generation"] != self.manifest.generation:
                raise CheckpointError(f"{self.path} was saved to while it was read; read it again")

    def per_rank(self, name: str, position: int) -> Saved | None:
        return self._record_of(position).values.get(name)

    def _record_of(self, position: int) -> _RankRecord:
        number = self.manifest.ranks[position]
        if number not in self._records and number in self.manifest.files:
            with self.file(number, []) as file:
                assert isinstance(file, DataFile)
                with parsing(f"the header of {file.path}"):
                    self._records[number] = _read_record(self, file, number)
        return self._records.get(number, _RankRecord({}, {}))


class _RankRecord(NamedTuple):
    """What one rank has recorded in the header of its own file."""

    values: dict[str, Saved]  # its PerRank values, and its copies of those that differ, by name
    keys: dict[int, set[Hashable]]  # its keys in each uneven container, by that container's number


def _read_record(source: Source, file: DataFile, number: int) -> _RankRecord:
    if PER_RANK not in file.metadata:
        return _RankRecord({}, {})
    document, own = json.loads(file.metadata[PER_RANK]), {}
    for name, entry in document["tensors"].items():
        whole = Box.whole(shape_from(entry["shape"]))
        own[name] = Stored(name, entry["dtype"], whole.sizes, layout_of([(whole, number)], 1))
        if manifest.nbytes([own[name]]):
            file.check(name, entry["dtype"], whole)
    tensors = {**source.tensors, **own}
    trees = {name: tree_of(source, node, tensors) for name, node in document["values"].items()}
    if any(isinstance(leaf, SavedPerRank) for _, leaf in leaves(list(trees.values()))):
        raise ValueError("a PerRank lies inside another")
    keys = {int(at): set(map(decode, own)) for at, own in document.get("keys", {}).items()}
    return _RankRecord(trees, keys)


def _node_at(tree: Any, path: Path) -> Saved:
    return functools.reduce(operator.getitem, path, tree)
