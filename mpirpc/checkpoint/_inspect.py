"""What `mpirpc ckpt` does to a checkpoint, in one process: listing, verifying and exporting it."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from mpirpc._state.match import read_tree
from mpirpc._state.plan import Names, Stored
from mpirpc._state.source import (
    Saved,
    SavedPerRank,
    SavedTensor,
    SavedValue,
    Source,
    children,
    leaves,
)
from mpirpc._state.values import Path, dotted
from mpirpc.checkpoint._format import manifest, safetensors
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
        elif isinstance(leaf, SavedPerRank):
            text = f"PerRank, from {source.callers} ranks"
        else:
            try:
                text = f"= {leaf.get() if isinstance(leaf, SavedValue) else leaf!r}"
            except (CheckpointError, ValueError):  # a pickle, or a number too long to print
                text = "a value that cannot be shown"
            text = text if len(text) <= 80 else f"{text[:77]}..."
        yield dotted(path), text


def verify(source: Source, progress: Progress) -> list[str]:
    """Read every byte. Returns a message for each damaged file or tensor."""
    expected: dict[int, list[tuple[Stored, Box]]] = defaultdict(list)
    if isinstance(source, Checkpoint):
        expected.update((number, []) for number in source.manifest.files)
    for stored in source.tensors.values():
        for cell, number in cells_in(stored.layout, Box.whole(stored.shape)):
            expected[number].append((stored, cell))
    faults: list[str] = []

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
            with noting_damage():
                leaf.get()
    return faults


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


def export(source: Source, tree: Saved, target: str, progress: Progress) -> list[str]:
    """Write a tree as one file, which appears whole or not at all. Returns the keys left out."""
    folder, name = os.path.split(target)
    partial = os.path.join(folder, f".{name[:100]}.{secrets.token_hex(4)}.partial")
    left_out: list[str] = []
    try:
        if target.endswith(".safetensors"):
            left_out = _export_tensors(source, tree, partial, progress)
        else:
            state = read_tree(source, tree, progress)
            with open(partial, "xb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
    return left_out


def _export_tensors(source: Source, tree: Saved, target: str, progress: Progress) -> list[str]:
    """One tensor at a time is in memory. Tied ones are written under each of their keys."""
    names, writes, left_out = Names(), [], []
    for path, leaf in _every_leaf(source, tree):
        if isinstance(leaf, SavedTensor):
            stored = leaf.stored
            tensor = functools.partial(read_tree, source, SavedTensor(stored), progress)
            name = names.new(path or (stored.name,))
            writes.append(
                safetensors.PendingWrite(name, stored.dtype, Box.whole(stored.shape), tensor)
            )
        elif isinstance(leaf, SavedValue):
            left_out.append(dotted(path))
    safetensors.write(target, writes, {})
    return left_out


def _every_leaf(source: Source, tree: Saved) -> Iterator[tuple[Path, Saved]]:
    for path, leaf in leaves(tree):
        if isinstance(leaf, SavedPerRank):
            for position in range(source.callers):
                if (own := source.per_rank(leaf.name, position)) is not None:
                    yield from leaves(own, (*path, position))
        else:
            yield path, leaf
