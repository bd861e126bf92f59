"""A saved state that is open for reading: its tree, and the files that a subclass opens.

The tree has the state's dicts, lists and tuples. Its leaves are the `Saved...` classes, which say
where the data lies and hold none of it. Leaves are told apart by their `id`.
"""

from __future__ import annotations

import abc
import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from mpirpc._memory.views import DTYPES
from mpirpc._state import gc_pause
from mpirpc._state.modules import ModuleNote
from mpirpc._state.plan import Stored
from mpirpc._state.stateful import ModuleState
from mpirpc._state.values import Path
from mpirpc.errors import DamagedCheckpointError
from mpirpc.sharding.internal import Box, Shape, cells_in

MOST_OPEN_FILES = 64


@dataclass(eq=False)
class SavedValue:
    get: Callable[[], object]


@dataclass(eq=False)
class SavedTensor:
    stored: Stored
    is_array: bool = False

    @property
    def shape(self) -> Shape:
        return self.stored.shape


@dataclass(eq=False)
class SavedSparse(SavedValue):
    shape: Shape
    rows: Callable[[slice], torch.Tensor]


@dataclass(eq=False)
class SavedPerRank:
    """A value that each rank saved for itself. `Source.per_rank` gives one rank's."""

    name: str
    is_marked: bool = True  # with a PerRank; otherwise the save found that the ranks' copies differ


Saved: TypeAlias = (
    dict[Hashable, "Saved"]
    | list["Saved"]
    | tuple["Saved", ...]
    | SavedValue
    | SavedTensor
    | SavedPerRank
)


def children(node: Saved) -> Iterable[tuple[Hashable, Saved]]:
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def leaves(node: Saved, path: Path = ()) -> Iterator[tuple[Path, Saved]]:
    """Yield each leaf with its path. An empty container counts as a leaf."""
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


class Translation(NamedTuple):
    """A saved module under the keys of the module that loads it."""

    saved: dict[Hashable, Saved]
    used: Sequence[Saved] = ()  # the original leaves that were converted, or are obsolete
    spare: Sequence[Saved] = ()  # the leaves to pass over with a warning, if no rank wants them
    optional: Collection[Hashable] = ()  # the module's keys that need not have been saved


class File(Protocol):
    """Holds at most one cell of each tensor."""

    def close(self) -> None: ...

    def check(self, name: str, dtype: str, cell: Box) -> None:
        """Raise unless the file holds this cell."""

    def read(self, name: str, dtype: str, cell: Box, region: Box, into: torch.Tensor) -> bool:
        """Copy a region of the cell. Return False if some values overflow the dtype of `into`."""

    def scan(self, name: str) -> Iterator[int]:
        """Read all of a cell, to find damage. Yield the number of bytes of each part."""


Pieces = dict[int, list[tuple[Read, Box]]]  # for each file, the reads that need a cell of it


class Source(abc.ABC):
    """What all formats have in common."""

    format: str
    tree: Saved
    tensors: Mapping[str, Stored]
    callers = 1  # how many ranks saved it
    optimizers: Mapping[str, str] = {}  # the class of each, by its dotted key, where that is known
    modules: Mapping[str, ModuleNote] = {}  # likewise
    # The ids of the nodes that only other ranks saved, inside a container that this rank saved too.
    others: Collection[int] = ()
    has_data_files = False  # whether any range of a tensor's bytes can be read by itself
    foreign = True  # another program wrote it, so keys are strings, and may be whole dotted paths
    verb, lacks = "saved", "is missing from it"  # for messages

    def __init__(self, path: str) -> None:
        self.path = path
        self._open: dict[int, File] = {}
        self._added: dict[int, File] = {}

    @abc.abstractmethod
    def _open_file(self, number: int) -> File: ...

    def add_file(self, file: File) -> int:
        """Take a file that makes its cells out of the stored tensors. Return its number."""
        self._added[number := -1 - len(self._added)] = file
        return number

    def per_rank(self, name: str, position: int) -> Saved | None:
        """Return the tree of one rank for a `SavedPerRank`, or None if that rank saved none."""
        return None

    def as_saved_by(self, position: int, saved: Saved) -> Saved | None:
        """Return a tree in which each `SavedPerRank` is replaced by one rank's value."""
        if isinstance(saved, SavedPerRank):
            return self.per_rank(saved.name, position)
        if not (isinstance(saved, dict | list | tuple) and saved):
            return saved
        mine = ((key, child) for key, child in children(saved) if id(child) not in self.others)
        found = ((key, self.as_saved_by(position, child)) for key, child in mine)
        own = {key: it for key, it in found if it is not None}
        return own if isinstance(saved, dict) else type(saved)(own.values())

    def translate(
        self, module: ModuleState, state: Mapping[Hashable, Any], saved: dict[Hashable, Saved]
    ) -> Translation | None:
        """Return how this format's keys map to a module's, or None if they are simply the same."""
        return None

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    @contextlib.contextmanager
    def file(self, number: int, wanted: Iterable[str]) -> Iterator[File]:
        """Open a file. `wanted` has the tensors to name in an error.

        Files stay open up to a limit, so that a save that deletes them cannot stop a load.
        """
        file = self._open.get(number) or self._added.get(number)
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
        with gc_pause.paused():
            for read in reads:
                for cell, number in cells_in(read.stored.layout, read.box):
                    pieces[number].append((read, cell))
        for number, wanted in pieces.items():
            with self.file(number, (read.stored.name for read, _ in wanted)) as file:
                for read, cell in wanted:
                    file.check(read.stored.name, read.stored.dtype, cell)
        return pieces

    def fill(
        self, pieces: Pieces, progress: Callable[[int], object] = lambda nbytes: None
    ) -> list[Read]:
        """Do the reads. Return those whose values overflowed the dtype of their memory."""
        overflows = []
        with torch.inference_mode():  # in which any tensor may be written to
            for number, wanted in pieces.items():
                with self.file(number, (read.stored.name for read, _ in wanted)) as file:
                    for read, cell in wanted:
                        stored, box, into = read
                        region = box.overlap(cell)
                        assert region is not None
                        target = region.view(into, box)
                        if not file.read(stored.name, stored.dtype, cell, region, target):
                            overflows.append(read)
                        progress(target.nbytes)
        return overflows

    def whole(self, stored: Stored) -> torch.Tensor:
        return self.part(stored, Box.whole(stored.shape), DTYPES[stored.dtype])

    def part(self, stored: Stored, box: Box, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(box.sizes, dtype=dtype, device="cpu")
        self.fill(self.locate([Read(stored, box, tensor)]))
        return tensor
