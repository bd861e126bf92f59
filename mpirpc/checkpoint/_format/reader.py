"""Opens whatever is at a path, and reads a checkpoint in our own format."""

from __future__ import annotations

import contextlib
import json
import os

from mpirpc._process import network_files
from mpirpc._state import gc_pause
from mpirpc._state.plan import Stored
from mpirpc._state.source import Saved, SavedPerRank, Source, leaves
from mpirpc._state.tree import tree_of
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
    """The manifest of a checkpoint of ours, or None for anything else."""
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
        self.callers = len(self.manifest.ranks)
        self._per_rank: dict[int, dict[str, Saved]] = {}
        with parsing(where):
            self.tree = tree_of(self, self.manifest.tree, self.tensors)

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
        """Tell files that a save has replaced from files that are lost."""
        with contextlib.suppress(DamagedCheckpointError):
            if commit.read_document(self.path)["generation"] != self.manifest.generation:
                raise CheckpointError(f"{self.path} was saved to while it was read; read it again")

    def per_rank(self, name: str, position: int) -> Saved | None:
        number = self.manifest.ranks[position]
        if number not in self._per_rank and number in self.manifest.files:
            with self.file(number, [name]) as file:
                assert isinstance(file, DataFile)
                with parsing(f"the header of {file.path}"):
                    self._per_rank[number] = _per_rank_trees(self, file, number)
        return self._per_rank.get(number, {}).get(name)


def _per_rank_trees(source: Source, file: DataFile, number: int) -> dict[str, Saved]:
    if PER_RANK not in file.metadata:
        return {}
    document, tensors = json.loads(file.metadata[PER_RANK]), {}
    for name, entry in document["tensors"].items():
        whole = Box.whole(shape_from(entry["shape"]))
        tensors[name] = Stored(name, entry["dtype"], whole.sizes, layout_of([(whole, number)], 1))
        if manifest.nbytes([tensors[name]]):
            file.check(name, entry["dtype"], whole)
    trees = {name: tree_of(source, node, tensors) for name, node in document["values"].items()}
    if any(isinstance(leaf, SavedPerRank) for _, leaf in leaves(list(trees.values()))):
        raise ValueError("a PerRank lies inside another")
    return trees
