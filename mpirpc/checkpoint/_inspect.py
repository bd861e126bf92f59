"""What `mpirpc ckpt` does to a checkpoint, in one process: listing and verifying it."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from mpirpc._state.plan import Stored
from mpirpc._state.source import (
    Saved,
    SavedPerRank,
    SavedSparse,
    SavedTensor,
    SavedValue,
    Source,
    children,
    leaves,
)
from mpirpc._state.values import Path, dotted
from mpirpc.checkpoint._format import manifest
from mpirpc.checkpoint._format.reader import Checkpoint
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import Box, cells_in

Progress = Callable[[int], object]  # told of each further number of bytes


def details(source: Source) -> list[tuple[str, str]]:
    """What only our own format records: the ranks, the files, and a manager's notes."""
    if not isinstance(source, Checkpoint):
        return []
    files = f"{len(source.manifest.files)} in {source.manifest.generation}"
    notes = [(k, repr(value)) for k, value in source.manifest.notes.items() if value is not None]
    return [("ranks", str(source.callers)), ("files", files), *notes]


def rows(source: Source) -> Iterator[tuple[str, str]]:
    """Each key, and what is saved under it."""
    firsts: dict[str, Path] = {}
    for path, leaf in leaves(source.tree):
        if isinstance(leaf, SavedTensor):
            name, dtype, shape, layout = leaf.stored
            shards = sum(math.prod(repeat.times for repeat in tiling.repeats) for tiling in layout)
            text = f"{dtype} {list(shape)}" + (f" in {shards} shards" if shards > 1 else "")
            if firsts.setdefault(name, path) != path:
                text += f", tied to {dotted(firsts[name])}"
        elif isinstance(leaf, SavedSparse):
            text = f"sparse {list(leaf.shape)}"
        elif isinstance(leaf, SavedPerRank):
            text = f"PerRank, from {source.callers} ranks"
        else:
            try:
                text = f"= {leaf.get() if isinstance(leaf, SavedValue) else leaf!r}"
            except (CheckpointError, ValueError):  # a pickle, or a number too long to print
                text = "a value that cannot be shown"
            text = text if len(text) <= 80 else f"{text[:77]}..."
        yield dotted(path), text


def verify(source: Source, progress: Progress) -> tuple[list[str], list[str]]:
    """Read every byte. Gives a message for each damage, and for each value that cannot be read."""
    expected: dict[int, list[tuple[Stored, Box]]] = defaultdict(list)
    if isinstance(source, Checkpoint):
        expected.update((number, []) for number in source.manifest.files)
    for stored in source.tensors.values():
        for cell, number in cells_in(stored.layout, Box.whole(stored.shape)):
            expected[number].append((stored, cell))
    faults: list[str] = []
    unread: list[str] = []

    @contextlib.contextmanager
    def noting_damage() -> Iterator[None]:
        try:
            yield
        except DamagedCheckpointError as error:
            faults.append(str(error))

    for number, cells in expected.items():
        names = [stored.name for stored, _ in cells]
        with noting_damage(), source.file(number, names) as file:
            for stored, cell in cells:
                file.check(stored.name, stored.dtype, cell)
            for name in getattr(file, "entries", names):
                with noting_damage():
                    for nbytes in file.scan(name):
                        progress(nbytes)
    for _, leaf in leaves(source.tree):
        if isinstance(leaf, SavedValue):
            try:
                leaf.get()
            except CheckpointError as error:
                (faults if isinstance(error, DamagedCheckpointError) else unread).append(str(error))
    return faults, unread


def subtree(tree: Saved, key: str) -> Saved | None:
    """What is saved under a dotted key. Keys may hold dots themselves."""
    if not key:
        return tree
    for name, child in children(tree):
        if key == str(name):
            return child
        if key.startswith(f"{name}.") and (found := subtree(child, key[len(f"{name}.") :])):
            return found
    prefix = f"{key}."
    flat = {str(name): child for name, child in children(tree)}
    return {
        k.removeprefix(prefix): child for k, child in flat.items() if k.startswith(prefix)
    } or None


def tree_nbytes(tree: Saved) -> int:
    return manifest.nbytes(leaf.stored for _, leaf in leaves(tree) if isinstance(leaf, SavedTensor))
