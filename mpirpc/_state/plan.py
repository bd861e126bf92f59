"""Plans a save: from what the participants hold to who writes what. Plain data, with no I/O.

Participants with the same keys, shapes and layouts form a cohort, which is described only once. A
layout does not list its shards, so the work here grows with ranks plus tensors, not their product.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpirpc._memory.views import DTYPES
from mpirpc._state import gc_pause
from mpirpc._state.values import Path, dotted, encode, quoted
from mpirpc._text import FEW, name_ranks
from mpirpc.errors import CheckpointError
from mpirpc.sharding.internal import Box, Cell, Layout, Shape, layout_of

# Every rank reads every replicated tensor, so few files should hold them, unless they are large.
FEW_WRITERS = 8
BYTES_PER_WRITER = 4 << 20
SMALLEST_SPLIT = 1 << 20


class OptimizerNote(NamedTuple):
    kind: str | None  # the name of its class
    sharers: int


class Item(NamedTuple):
    """One place in a state."""

    kind: str  # "dict", "list", "tuple", "value", "per_rank", "tensor" or "array"
    value: Any = None  # of a "value", encoded; of an optimizer's "dict", an OptimizerNote
    dtype: str = ""
    shape: Shape = ()
    layout: Layout | None = None  # None where each holder has the whole tensor
    tied_to: Path | None = None  # an earlier place that has the same memory

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def is_whole(self) -> bool:
        return self.kind in ("value", "tensor", "array") and self.layout is None


class Cohort(NamedTuple):
    ranks: tuple[int, ...]
    items: dict[Path, Item]  # a container comes before what it holds


class Stored(NamedTuple):
    """A tensor in a checkpoint. The holders in its layout are file numbers."""

    name: str
    dtype: str
    shape: Shape
    layout: Layout


class Plan(NamedTuple):
    """What every participant needs in order to write its files."""

    tensors: dict[Path, Stored]
    per_rank: dict[Path, str]


class Names:
    """Gives each place a name that safetensors accepts: its dotted path, where that is free."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {"__metadata__", *taken}

    def new(self, path: Path, suffix: str = "") -> str:
        name = wanted = dotted(path).encode(errors="backslashreplace").decode() + suffix
        number = 1
        while name in self._taken:
            number += 1
            name = f"{wanted}#{number}"
        self._taken.add(name)
        return name


class Planner:
    """Joins the cohorts' states. `compare` the participants' copies of `shared`, then `plan`."""

    @gc_pause.paused()
    def __init__(self, cohorts: Sequence[Cohort]) -> None:
        self._cohorts = cohorts
        self._holders: dict[Path, list[int]] = defaultdict(list)  # positions in `cohorts`
        for number, cohort in enumerate(cohorts):
            for path in cohort.items:
                self._holders[path].append(number)
        self.shared = [path for path in self._holders if self._has_copies(path)]
        self.differing: dict[Path, list[int]] = {}  # the ranks whose copy is not the one saved
        self._made: tuple[set[Path], Plan, dict[Path, str]] | None = None

    def _versions(self, path: Path) -> list[Item]:
        return [self._cohorts[number].items[path] for number in self._holders[path]]

    def _ranks(self, holders: Iterable[int]) -> list[int]:
        return sorted(rank for number in holders for rank in self._cohorts[number].ranks)

    def _has_copies(self, path: Path) -> bool:
        first, *others = self._versions(path)
        for number, other in zip(self._holders[path][1:], others, strict=True):
            if not (first.is_whole and other.is_whole) and _summary(first) != _summary(other):
                ranks = [self._cohorts[n].ranks[0] for n in (self._holders[path][0], number)]
                raise CheckpointError(
                    f"{quoted(path)} is {_summary(first)} on rank {ranks[0]}, but "
                    f"{_summary(other)} on rank {ranks[1]}. Mark it PerRank, or use two keys."
                )
        if first.is_whole:
            return bool(others) or len(self._cohorts[self._holders[path][0]].ranks) > 1
        return any(other.layout != first.layout for other in others)

    def renew(self, values: Sequence[Mapping[Path, Item]]) -> None:
        """Take each cohort's present values, for another save of the same places."""
        for cohort, items in zip(self._cohorts, values, strict=True):
            cohort.items.update(items)
        self.differing = {}

    def reference(self, fingerprints: Mapping[int, bytes]) -> bytes:
        """For each of `shared`, the fingerprint of the copy that will be saved.

        The argument has those of each cohort's first rank, for the places that it holds.
        """
        firsts: dict[Path, int] = {}
        for cohort in reversed(self._cohorts):
            paths = [path for path in self.shared if path in cohort.items]
            row = np.frombuffer(fingerprints[cohort.ranks[0]], np.uint64).tolist()
            firsts.update(zip(paths, row, strict=True))
        return np.array([firsts[path] for path in self.shared], np.uint64).tobytes()

    def compare(self, fingerprints: Mapping[int, bytes]) -> None:
        """Take each rank's 64-bit fingerprints of those `shared` places that it holds."""
        reference, differences = self.reference(fingerprints), {}
        for ranks, items in self._cohorts:
            of = functools.cache(
                functools.partial(difference, self.shared, items, reference=reference)
            )
            differences.update({rank: of(fingerprints[rank]) for rank in ranks})
        self.take_differences(differences)

    def take_differences(self, differences: Mapping[int, bytes]) -> None:
        """As `compare`, from what `difference` gave on each rank, which is far less to send."""
        totals: dict[Path, Counter[Layout]] = defaultdict(Counter)
        for cohort in self._cohorts:
            paths = [path for path in self.shared if path in cohort.items]
            alike: dict[bytes, list[int]] = defaultdict(list)
            for rank in cohort.ranks:
                alike[differences[rank]].append(rank)
            for reply, ranks in alike.items():
                row = np.frombuffer(zlib.decompress(reply) if reply else b"", np.uint64)
                for column in np.flatnonzero(row).tolist():
                    if (layout := cohort.items[path := paths[column]].layout) is not None:
                        totals[path][layout] += int(row[column]) * len(ranks)
                    else:
                        self.differing.setdefault(path, []).extend(ranks)
        for ranks in self.differing.values():
            ranks.sort()
        for path, by_layout in totals.items():
            saved = by_layout[self._versions(path)[0].layout or ()] % 2**64
            pairs = zip(self._holders[path], self._versions(path), strict=True)
            if odd_cohorts := [n for n, i in pairs if by_layout[i.layout or ()] % 2**64 != saved]:
                self.differing[path] = self._ranks(odd_cohorts)

    def warnings(self) -> list[str]:
        """One for each first key: BatchNorm alone makes hundreds of values differ."""
        by_key: dict[Path, list[Path]] = defaultdict(list)
        for path in filter(self.differing.__contains__, self.shared):
            by_key[path[:1]].append(path)
        return [
            f"{', '.join(map(quoted, paths))} differ{'s' * (len(paths) == 1)} between ranks: the "
            f"copy of rank {self._cohorts[self._holders[paths[0]][0]].ranks[0]} was saved, not "
            f"that of {name_ranks(self.differing[paths[0]], FEW)}. To keep each, mark it PerRank."
            for paths in by_key.values()
        ]

    @gc_pause.paused()
    def plan(self, job_size: int) -> tuple[Plan, Any]:
        """The plan, and the state's tree for the manifest."""
        items = {path: self._cohorts[held[0]].items[path] for path, held in self._holders.items()}
        differing = {path for path in self.differing if items[path].dtype}
        if self._made is None or self._made[0] != differing:
            self._made = (differing, *self._assign(items, job_size))
        return self._made[1], trees(items, self._made[2])[()]

    def _assign(self, items: dict[Path, Item], job_size: int) -> tuple[Plan, dict[Path, str]]:
        names, layouts = Names(), {}
        named: dict[Path, str] = {}
        replicated: dict[tuple[int, ...], list[Path]] = defaultdict(list)
        given: Counter[int] = Counter()  # bytes so far, by the cohort whose layout was taken
        for path, item in items.items():
            if item.kind not in ("tensor", "array", "per_rank"):
                continue
            holders = self._holders[path]
            if item.tied_to is not None and self._is_tied(path, item.tied_to):
                named[path] = named[item.tied_to]
                continue
            named[path] = names.new(path)
            if item.kind == "per_rank":
                continue
            if item.layout is not None:
                chosen = (
                    holders[0] if path in self.differing else min(holders, key=given.__getitem__)
                )
                given[chosen] += item.nbytes
                layouts[path] = self._cohorts[chosen].items[path].layout or ()
            elif path in self.differing:
                first = self._cohorts[holders[0]].ranks[0]
                layouts[path] = layout_of([(Box.whole(item.shape), first)], job_size)
            else:
                layouts[path] = ()
                replicated[tuple(holders)].append(path)
        for cohorts, paths in replicated.items():
            spread = _spread([items[path] for path in paths], self._ranks(cohorts))
            for path, cells in zip(paths, spread, strict=True):
                layouts[path] = layout_of(cells, job_size)
        tensors = {
            path: Stored(named[path], items[path].dtype, items[path].shape, layout)
            for path, layout in layouts.items()
        }
        per_rank = {path: named[path] for path, item in items.items() if item.kind == "per_rank"}
        return Plan(tensors, per_rank), named

    def optimizers(self) -> dict[str, str]:
        """The class of each optimizer, by its dotted key. Raises if a share of one is absent."""
        kinds: dict[str, str] = {}
        for cohort in self._cohorts:
            for path, item in cohort.items.items():
                if type(note := item.value) is not OptimizerNote:
                    continue
                if note.kind:
                    kinds.setdefault(dotted(path), note.kind)
                holders = (len(self._cohorts[n].ranks) for n in self._holders[path])
                if note.sharers > 1 and (count := sum(holders)) < note.sharers:
                    raise CheckpointError(
                        f"{quoted(path)} is shared by {note.sharers} ranks, and only {count} saved "
                        "it under that key. Have all save it, or consolidate it and save its "
                        "state_dict()."
                    )
        return kinds

    def largest(self) -> Path:
        """The place that takes the most room in the manifest."""
        return max(self._holders, key=lambda path: len(repr(self._versions(path)[0])))

    def _is_tied(self, path: Path, other: Path) -> bool:
        everywhere = all(item.tied_to == other for item in self._versions(path))
        return everywhere and self._holders[path] == self._holders[other]


def difference(
    shared: Sequence[Path], items: Mapping[Path, Item], fingerprints: bytes, reference: bytes
) -> bytes:
    """What a rank tells the leader of its fingerprints: mostly nothing, since all are equal.

    A shard's is sent as it is, to be added to those of the other shards.
    """
    pairs = zip(shared, np.frombuffer(reference, np.uint64).tolist(), strict=True)
    held = [(items[path], saved) for path, saved in pairs if path in items]
    own = zip(held, np.frombuffer(fingerprints, np.uint64).tolist(), strict=True)
    row = [int(mine != saved) if item.layout is None else mine for (item, saved), mine in own]
    return zlib.compress(np.array(row, np.uint64).tobytes()) if any(row) else b""


def _summary(item: Item) -> str:
    if item.layout is not None:
        return f"a sharded tensor, {list(item.shape)} of {item.dtype},"
    names = {"per_rank": "a PerRank", "value": "a plain value", "array": "an array"}
    return names.get(item.kind, f"a {item.kind}")


def _spread(items: Sequence[Item], ranks: Sequence[int]) -> Iterator[list[Cell]]:
    """Deal whole tensors to ranks in even stretches, cutting large ones where a stretch ends."""
    total = sum(item.nbytes for item in items)
    writers = min(len(ranks), max(FEW_WRITERS, total // BYTES_PER_WRITER))
    stretch, start = max(total, 1) / writers, 0

    def writer(position: float) -> int:
        return ranks[min(int(position / stretch), writers - 1) * len(ranks) // writers]

    for item in items:
        whole, nbytes = Box.whole(item.shape), item.nbytes
        dim = next((d for d, size in enumerate(item.shape) if size > 1), None)
        if nbytes < SMALLEST_SPLIT or dim is None:
            yield [(whole, writer(start + nbytes / 2))]
        else:
            rows, cells, row = item.shape[dim], [], 0
            for turn in range(int(start / stretch), writers):
                share = ((turn + 1) * stretch - start) / nbytes
                end = rows if turn == writers - 1 else min(rows, round(share * rows))
                cells.append((whole.along(dim, row, end - row), writer((turn + 0.5) * stretch)))
                row = end
                if row == rows:
                    break
            yield cells
        start += nbytes


def trees(items: Mapping[Path, Item], names: Mapping[Path, str]) -> dict[Path, Any]:
    """The manifest's node for every place."""
    nodes: dict[Path, Any] = {}
    for path, item in items.items():
        if item.kind in ("dict", "list", "tuple"):
            node: Any = {item.kind: []}
        else:
            node = {item.kind: item.value if item.kind == "value" else names[path]}
        if path and (parent := nodes.get(path[:-1])):
            ((kind, children),) = parent.items()
            children.append([encode(path[-1], path), node] if kind == "dict" else node)
        nodes[path] = node
    return nodes
