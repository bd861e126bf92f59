"""Decides which rank supplies which box of each tensor. It is plain data, with no I/O.

Participants with the same keys, shapes and layouts form a *cohort*, which is described only once. A
layout does not list its shards, so the work here grows with ranks plus tensors, not their product.

Where several ranks hold a value under one key, they compare fingerprints of their copies. Equal
copies are stored once. Of copies that differ, the first holder's goes into the state's tree, and a
checkpoint keeps the others beside it.
"""

from __future__ import annotations

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpirpc._memory.views import DTYPES
from mpirpc._state import gc_pause
from mpirpc._state.modules import ModuleNote
from mpirpc._state.values import SPARSE_MARK, Path, dotted, encode, quoted
from mpirpc.errors import CheckpointError
from mpirpc.sharding.internal import Box, Cell, Layout, Shape, layout_of

# Every rank reads every replicated tensor, so few files should hold such tensors, unless they are
# large enough to pay for more writers.
FEW_WRITERS = 8
BYTES_PER_WRITER = 4 << 20
SMALLEST_SPLIT = 1 << 20


class OptimizerNote(NamedTuple):
    kind: str | None  # the name of its class
    sharers: int  # how many ranks hold a share of it


class Item(NamedTuple):
    """The description of what a state holds at one path."""

    kind: str  # "dict", "list", "tuple", "value", "per_rank", "tensor" or "array"
    value: Any = None  # a "value" in encoded form; for a "dict", a ModuleNote or an OptimizerNote
    dtype: str = ""
    shape: Shape = ()
    layout: Layout | None = None  # None where each holder has the whole tensor
    tied_to: Path | None = None  # an earlier path that has the same memory
    is_buffer: bool = False  # of a module

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def is_whole(self) -> bool:
        """Whether it is a leaf of which each holder has a complete copy."""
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


class Differing(NamedTuple):
    """A value that is not the same on all ranks that hold it."""

    name: str  # under which each rank records its own
    is_buffer: bool


class Plan(NamedTuple):
    """What every participant needs in order to supply its part."""

    tensors: dict[Path, Stored]  # tied tensors are only under their first path
    per_rank: dict[Path, str]  # the name of each PerRank
    differing: dict[Path, Differing]
    first_copies: dict[Path, str]  # for each tensor in those values, the name of the first copy
    # The other copies of a sharded tensor that differs, by the layout of the ranks that hold each.
    other_copies: dict[tuple[Path, Layout], Stored]
    uneven: list[Path]  # the containers whose holders do not all have the same keys

    def all_tensors(self) -> list[tuple[Path, Stored]]:
        """Return every tensor that has a layout in the plan, once."""
        others = {stored.name: (path, stored) for (path, _), stored in self.other_copies.items()}
        return [*self.tensors.items(), *others.values()]


class Names:
    """Gives each path a name that safetensors accepts: its dotted path, where that is free."""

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
    """Joins the cohorts' shares into one state.

    `shared` lists the paths of which several ranks hold a copy. Their differences must be given to
    `take_differences` before `plan`. Unless it `keeps_all_buffers`, the planner takes a module's
    buffers from their first holder, and has them compared with no other.
    """

    @gc_pause.paused()
    def __init__(self, cohorts: Sequence[Cohort], keeps_all_buffers: bool = True) -> None:
        self._cohorts = cohorts
        self._holders: dict[Path, list[int]] = defaultdict(list)  # positions in `cohorts`
        for number, cohort in enumerate(cohorts):
            for path in cohort.items:
                self._holders[path].append(number)
        copied = [path for path in self._holders if self._has_copies(path)]
        self._from_first = {p for p in copied if not keeps_all_buffers and self._is_buffer(p)}
        self.shared = [path for path in copied if path not in self._from_first]
        self.differing: dict[Path, list[int]] = {}  # the ranks whose copy is not the first holder's
        self._odd_layouts: dict[Path, set[Layout]] = {}  # of those ranks, for a sharded tensor
        self._made_for: object = None  # the differences that `_plan` was made for
        self._plan: Plan
        self._names: dict[Path, str]

    def _descriptions(self, path: Path) -> list[Item]:
        return [self._cohorts[number].items[path] for number in self._holders[path]]

    def _is_buffer(self, path: Path) -> bool:
        return all(item.is_buffer for item in self._descriptions(path))

    def _ranks(self, holders: Iterable[int]) -> list[int]:
        return sorted(rank for number in holders for rank in self._cohorts[number].ranks)

    def first_holder(self, path: Path) -> int:
        return self._cohorts[self._holders[path][0]].ranks[0]

    def items(self) -> dict[Path, Item]:
        """Return the whole state, with each path as its first holder describes it."""
        return {path: self._cohorts[held[0]].items[path] for path, held in self._holders.items()}

    def _has_copies(self, path: Path) -> bool:
        first, *others = self._descriptions(path)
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
        """Take each cohort's present plain values, and forget the last differences."""
        for cohort, items in zip(self._cohorts, values, strict=True):
            cohort.items.update(items)
        self.differing, self._odd_layouts = {}, {}

    def reference(self, fingerprints: Sequence[bytes]) -> bytes:
        """Return the first holder's fingerprint for each path in `shared`.

        The argument has, for each cohort, its first rank's fingerprints of the paths that it holds.
        """
        firsts: dict[Path, int] = {}
        for cohort, row in reversed(list(zip(self._cohorts, fingerprints, strict=True))):
            paths = [path for path in self.shared if path in cohort.items]
            firsts.update(zip(paths, np.frombuffer(row, np.uint64).tolist(), strict=True))
        return np.array([firsts[path] for path in self.shared], np.uint64).tobytes()

    def take_differences(self, differences: Mapping[int, bytes]) -> None:
        """Fill `differing`, from what `Share.differences` gave on each rank.

        No one rank has a copy of a sharded tensor. The fingerprint of such a copy is the sum of its
        shards' fingerprints, over the ranks that have the same layout.
        """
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
            layouts = [item.layout or () for item in self._descriptions(path)]
            first = by_layout[layouts[0]] % 2**64
            if odd := {layout for layout in layouts if by_layout[layout] % 2**64 != first}:
                pairs = zip(self._holders[path], layouts, strict=True)
                self.differing[path] = self._ranks(n for n, layout in pairs if layout in odd)
                self._odd_layouts[path] = odd

    @gc_pause.paused()
    def plan(self, job_size: int) -> Plan:
        """Return the plan. It is the same object as last time if the same values differ."""
        differences = set(self.differing), self._odd_layouts
        if self._made_for != differences:
            self._plan, self._names = self._assign(self.items(), job_size)
            self._made_for = differences
        return self._plan

    @gc_pause.paused()
    def tree(self) -> Any:
        """Return the state's tree for the last plan, in the manifest's form."""
        return trees(self.items(), self._names)[()]

    def _assign(self, items: dict[Path, Item], job_size: int) -> tuple[Plan, dict[Path, str]]:
        """Return a plan, and the name of each tensor and each PerRank."""
        names, layouts = Names(), {}
        named: dict[Path, str] = {}
        replicated: dict[tuple[int, ...], list[Path]] = defaultdict(list)
        given: Counter[int] = Counter()  # the bytes that each cohort's layouts supply so far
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
            is_from_first = path in self.differing or path in self._from_first
            if item.layout is not None:
                chosen = holders[0] if is_from_first else min(holders, key=given.__getitem__)
                given[chosen] += item.nbytes
                layouts[path] = self._cohorts[chosen].items[path].layout or ()
            elif is_from_first:
                cell = Box.whole(item.shape), self.first_holder(path)
                layouts[path] = layout_of([cell], job_size)
            else:
                layouts[path] = ()
                replicated[tuple(holders)].append(path)
        for cohorts, paths in replicated.items():
            spread = _spread([items[path] for path in paths], self._ranks(cohorts))
            for path, cells in zip(paths, spread, strict=True):
                layouts[path] = layout_of(cells, job_size)
        differing = self._differing_values(items, names)
        plan = Plan(
            tensors={
                path: Stored(named[path], items[path].dtype, items[path].shape, layout)
                for path, layout in layouts.items()
            },
            per_rank={path: named[path] for path, item in items.items() if item.kind == "per_rank"},
            differing=differing,
            first_copies={p: name for p, name in named.items() if _value_of(p, items) in differing},
            other_copies=self._other_copies(items, named, names),
            uneven=self._uneven(items),
        )
        return plan, named

    def _differing_values(self, items: dict[Path, Item], names: Names) -> dict[Path, Differing]:
        paths = (_value_of(path, items) for path in self.shared if path in self.differing)
        return {
            path: Differing(names.new(path, "@ranks"), self._is_buffer(path))
            for path in dict.fromkeys(paths)
        }

    def _other_copies(
        self, items: dict[Path, Item], named: dict[Path, str], names: Names
    ) -> dict[tuple[Path, Layout], Stored]:
        copies: dict[tuple[Path, Layout], Stored] = {}
        by_name: dict[tuple[str, Layout], Stored] = {}  # so that tied tensors share one
        for path, layouts in self._odd_layouts.items():
            for layout in sorted(layouts):
                if (key := (named[path], layout)) not in by_name:
                    name = names.new(path, f"@shards{layout[0].holder}")
                    by_name[key] = Stored(name, items[path].dtype, items[path].shape, layout)
                copies[path, layout] = by_name[key]
        return copies

    def _uneven(self, items: dict[Path, Item]) -> list[Path]:
        """Not the state of a ZeroRedundancyOptimizer, whose shares make up one value together."""
        if len(self._cohorts) == 1:
            return []
        parents = {
            path[:-1]: None
            for path, holders in self._holders.items()
            if path and len(holders) < len(self._holders.get(path[:-1], ()))
        }
        return [path for path in parents if getattr(items[path[:-1]].value, "sharers", 1) == 1]

    def modules(self) -> dict[str, ModuleNote]:
        """Return the note of each module, by its dotted key, joined from all that hold a part."""
        notes: dict[str, ModuleNote] = {}
        for cohort in self._cohorts:
            for path, item in cohort.items.items():
                if type(item.value) is ModuleNote:
                    versions, prefixes = notes.setdefault(dotted(path), ModuleNote({}, []))
                    versions.update(item.value.versions)
                    prefixes.extend(p for p in item.value.ddp_prefixes if p not in prefixes)
        return notes

    def optimizers(self) -> dict[str, str]:
        """Return the class of each optimizer, by its dotted key. Raise if a share is absent."""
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
                        f"{quoted(path)} is shared by {note.sharers} ranks, and only {count} "
                        "saved it under that key. Save it on all of those ranks, or consolidate "
                        "it and save its state_dict()."
                    )
        return kinds

    def largest(self) -> Path:
        """Return the path that takes the most room in the manifest."""
        return max(self._holders, key=lambda path: len(repr(self._descriptions(path)[0])))

    def _is_tied(self, path: Path, other: Path) -> bool:
        everywhere = all(item.tied_to == other for item in self._descriptions(path))
        return everywhere and self._holders[path] == self._holders[other]


def _value_of(path: Path, items: Mapping[Path, Item]) -> Path:
    """Return the path of the sparse tensor that this path is a part of, or else the path itself."""
    return next((p for p in (path[:-1], path[:-2]) if (*p, SPARSE_MARK) in items), path)


def _summary(item: Item) -> str:
    if item.layout is not None:
        return f"a sharded tensor, {list(item.shape)} of {item.dtype},"
    names = {"per_rank": "a PerRank", "value": "a plain value", "array": "an array"}
    return names.get(item.kind, f"a {item.kind}")


def _spread(items: Sequence[Item], ranks: Sequence[int]) -> Iterator[list[Cell]]:
    """Yield the cells of each replicated tensor, so that the writers get equal numbers of bytes.

    Think of the tensors laid end to end, and each writer taking one stretch of that. A small tensor
    goes to the writer of its middle byte, and a large one is cut where a stretch ends.
    """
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
    """Return the manifest's node for every path."""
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
