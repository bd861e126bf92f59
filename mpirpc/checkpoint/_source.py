"""A checkpoint that is open for reading: the tree that was saved, and the files behind it."""

from __future__ import annotations

import abc
import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from mpirpc.checkpoint import _collector, _folder, _manifest
from mpirpc.checkpoint._errors import parsing
from mpirpc.checkpoint._files import Reader
from mpirpc.checkpoint._plan import Stored
from mpirpc.checkpoint._safetensors import PER_RANK, DataFile, shape_from
from mpirpc.checkpoint._tensors import ARRAY_DTYPES
from mpirpc.checkpoint._values import Path, decode, nested
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import Box, cells_in, layout_of

MOST_OPEN_FILES = 64


@dataclass(eq=False)
class SavedValue:
    get: Callable[[], Any]


@dataclass(eq=False)
class SavedTensor:
    stored: Stored
    is_array: bool = False


@dataclass(eq=False)
class SavedPerRank:
    name: str


def children(node: Any) -> Iterable[tuple[Hashable, Any]]:
    """A saved tree is dicts, lists and tuples of the three classes above."""
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """An empty container counts as a leaf."""
    if isinstance(node, dict | list | tuple) and node:
        for key, child in children(node):
            yield from leaves(child, (*path, key))
    else:
        yield path, node


class Read(NamedTuple):
    """A box of a stored tensor, and the memory that it goes to."""

    stored: Stored
    box: Box
    into: torch.Tensor


class File(Protocol):
    def close(self) -> None: ...
    def check(self, name: str, dtype: str, cell: Box) -> None: ...
    def read(self, name: str, dtype: str, cell: Box, region: Box, into: torch.Tensor) -> None: ...
    def scan(self, name: str) -> Iterator[int]: ...


Pieces = dict[int, list[tuple[Read, Box]]]  # for each file, the reads that need a cell of it


class Source(abc.ABC):
    """What all formats have in common."""

    format: str
    tree: Any
    tensors: Mapping[str, Stored]
    callers = 1  # how many ranks saved PerRank values
    foreign = True  # then keys are strings, and may be whole dotted paths

    def __init__(self, path: str) -> None:
        self.path = path
        self._open: dict[int, File] = {}

    @abc.abstractmethod
    def _open_file(self, number: int) -> File: ...

    def per_rank(self, name: str, position: int) -> Any:
        """The tree that one rank saved under a PerRank, or None."""
        return None

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    @contextlib.contextmanager
    def file(self, number: int, wanted: Iterable[str]) -> Iterator[Any]:
        """Files stay open where they can, so that a save that deletes them cannot stop a load."""
        file = self._open.get(number)
        if file is None:
            try:
                file = self._open_file(number)
            except DamagedCheckpointError as error:
                names = list(dict.fromkeys(wanted))
                more = f" and {len(names) - 5} more" if len(names) > 5 else ""
                holds = f"; it holds {', '.join(map(repr, names[:5]))}{more}" if names else ""
                raise DamagedCheckpointError(f"{error}{holds}") from error
            if len(self._open) < MOST_OPEN_FILES:
                self._open[number] = file
        try:
            yield file
        finally:
            if number not in self._open:
                file.close()

    def locate(self, reads: Iterable[Read]) -> Pieces:
        """Find the files for some reads, and check all that can be checked without reading data."""
        pieces: Pieces = defaultdict(list)
        with _collector.paused():
            for read in reads:
                for cell, number in cells_in(read.stored.layout, read.box):
                    pieces[number].append((read, cell))
        for number, wanted in pieces.items():
            with self.file(number, (read.stored.name for read, _ in wanted)) as file:
                for read, cell in wanted:
                    file.check(read.stored.name, read.stored.dtype, cell)
        return pieces

    def fill(self, pieces: Pieces, progress: Callable[[int], object] = lambda nbytes: None) -> None:
        with torch.inference_mode():  # in which any tensor may be written to
            for number, wanted in pieces.items():
                with self.file(number, (read.stored.name for read, _ in wanted)) as file:
                    for (stored, box, into), cell in wanted:
                        region = box.overlap(cell)
                        assert region is not None
                        target = region.view(into, box)
                        file.read(stored.name, stored.dtype, cell, region, target)
                        progress(target.nbytes)


class Checkpoint(Source):
    """A checkpoint in our own format."""

    format = f"mpirpc, version {_manifest.VERSION}"
    foreign = False

    @_collector.paused()
    def __init__(self, path: str, data: bytes) -> None:
        super().__init__(path)
        where = _folder.manifest_path(path)
        self.manifest = _manifest.from_bytes(data, where)
        self.tensors = self.manifest.tensors
        self.callers = len(self.manifest.ranks)
        self._per_rank: dict[int, dict[str, Any]] = {}
        with parsing(where):
            self.tree = _tree(self.manifest.tree, self.tensors)

    def _open_file(self, number: int) -> DataFile:
        name = os.path.join(self.manifest.generation, _manifest.file_name(number))
        if number not in self.manifest.files:
            raise DamagedCheckpointError(f"the manifest in {self.path} does not list {name}")
        try:
            file = Reader(self.path, name)
        except DamagedCheckpointError:
            self._check_current()
            raise
        return DataFile(file, self.manifest.files[number], self.manifest.block_bytes)

    def check_visible(self) -> None:
        try:
            _folder.check_visible(self.path, self.manifest.generation)
        except CheckpointError:
            self._check_current()
            raise

    def _check_current(self) -> None:
        """Tell files that a save has replaced from files that are lost."""
        with contextlib.suppress(DamagedCheckpointError):
            if _folder.read_document(self.path)["generation"] != self.manifest.generation:
                raise CheckpointError(f"{self.path} was saved to while it was read; read it again")

    def per_rank(self, name: str, position: int) -> Any:
        number = self.manifest.ranks[position]
        if number not in self._per_rank and number in self.manifest.files:
            with self.file(number, [name]) as file, parsing(f"the header of {file.path}"):
                self._per_rank[number] = _per_rank_trees(file, number)
        return self._per_rank.get(number, {}).get(name)


def _per_rank_trees(file: DataFile, number: int) -> dict[str, Any]:
    if PER_RANK not in file.metadata:
        return {}
    document, tensors = json.loads(file.metadata[PER_RANK]), {}
    for name, entry in document["tensors"].items():
        whole = Box.whole(shape_from(entry["shape"]))
        tensors[name] = Stored(name, entry["dtype"], whole.sizes, layout_of([(whole, number)], 1))
        if _manifest.nbytes([tensors[name]]):
            file.check(name, entry["dtype"], whole)
    trees = {name: _tree(node, tensors) for name, node in document["values"].items()}
    if any(isinstance(leaf, SavedPerRank) for _, leaf in leaves(trees)):
        raise ValueError("a PerRank lies inside another")
    return trees


def _tree(node: Any, tensors: Mapping[str, Stored], depth: int = 0) -> Any:
    ((kind, body),) = node.items()
    if kind == "dict":
        return {decode(key): _tree(child, tensors, depth + 1) for key, child in nested(body, depth)}
    if kind in ("list", "tuple"):
        items: Sequence[Any] = [_tree(child, tensors, depth + 1) for child in nested(body, depth)]
        return items if kind == "list" else tuple(items)
    if kind in ("tensor", "array"):
        if kind == "array" and tensors[body].dtype not in ARRAY_DTYPES:
            raise ValueError(f"NumPy has no {tensors[body].dtype}")
        return SavedTensor(tensors[body], is_array=kind == "array")
    if kind == "per_rank":
        return SavedPerRank(str(body))
    value = decode(node["value"], depth)
    return SavedValue(lambda: value)
