"""What `mpirpc ckpt` does to a checkpoint, in one process: listing, verifying and exporting it."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import secrets
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import torch

from mpirpc._memory.views import DTYPES
from mpirpc._state import modules
from mpirpc._state.match import read_tree
from mpirpc._state.plan import Names, Stored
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
from mpirpc.checkpoint._format import commit, dcp, foreign, hugging_face, manifest, safetensors
from mpirpc.checkpoint._format.io import sync_folder
from mpirpc.checkpoint._format.reader import Checkpoint
from mpirpc.checkpoint._format.safetensors import PendingWrite
from mpirpc.checkpoint._run_folder import RunFolder
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import Box, cells_in

Progress = Callable[[int], object]  # told of each further number of bytes


def details(source: Source) -> list[tuple[str, str]]:
    """Return what only our own format records: the ranks, the files, and a manager's notes."""
    if not isinstance(source, Checkpoint):
        return []
    files = f"{len(source.manifest.files)} in {source.manifest.generation}"
    shown = (each for each in source.manifest.notes.items() if each[0] != "ancestors")
    notes = [(key, repr(value)) for key, value in shown if value is not None]
    return [("ranks", str(source.callers)), ("files", files), *notes]


def rows(source: Source) -> Iterator[tuple[str, str]]:
    """Yield each key, and a description of what is saved under it."""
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
            what = "PerRank, from" if leaf.is_marked else "different on the"
            text = f"{what} {source.callers} ranks"
        else:
            try:
                text = f"= {leaf.get() if isinstance(leaf, SavedValue) else leaf!r}"
            except (CheckpointError, ValueError):  # a pickle, or a number too long to print
                text = "a value that cannot be shown"
            text = text if len(text) <= 80 else f"{text[:77]}..."
        yield dotted(path), text


def verify(source: Source, progress: Progress) -> tuple[list[str], list[str]]:
    """Read every byte. Return messages on the damage, and on values that only code could read."""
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
    """Return what is saved under a dotted key, or None. Keys may hold dots themselves."""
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


def with_plain_names(source: Source, tree: Saved, path: Path = ()) -> Saved:
    """Return the tree without the names that DDP and `torch.compile` put into its state dicts."""
    if not isinstance(tree, dict | list | tuple):
        return tree
    below = {key: with_plain_names(source, child, (*path, key)) for key, child in children(tree)}
    if not isinstance(tree, dict):
        return type(tree)(below.values())
    note = source.modules.get(dotted(path))
    if note is None and any(isinstance(child, dict) for child in tree.values()):
        return (
            below  # it is no state dict, though an optimizer's may have parameters' names as keys
        )
    names = modules.plain_names(tree, note.ddp_prefixes if note else modules.leading_ddp(tree))
    return {names[key]: child for key, child in below.items()}


def export(source: Source, tree: Saved, target: str, progress: Progress) -> list[str]:
    """Write a tree as one file, which appears whole or not at all. Return the keys left out."""
    folder, name = os.path.split(target)
    if not os.path.isdir(folder):
        raise CheckpointError(f"cannot write {target}: there is no folder {folder}")
    partial = os.path.join(folder, f".{name[:100]}.{secrets.token_hex(4)}.partial")
    left_out: list[str] = []
    try:
        if target.endswith(".safetensors"):
            writes, left_out = _tensors_in(source, tree, progress)
            safetensors.write(partial, writes, {}, is_ours=False)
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


def exported_files(folder: str) -> list[str]:
    """Return the files that an export here would replace, with those that loaders open first."""
    names = sorted(os.listdir(folder)) if os.path.lexists(folder) else []
    shards = [found for found in map(foreign.SHARD.fullmatch, names) if found]
    return [
        *(name for name in names if name in (foreign.SINGLE, foreign.INDEX)),
        *(found[0] for found in shards if (found[1], found[4]) == ("model", ".safetensors")),
    ]


def check_is_not_ours(folder: str) -> None:
    """Raise for a folder in which mpirpc would go on reading its own files, and not the export."""
    if not os.path.isdir(folder):
        return
    if (is_run := bool(RunFolder(folder).numbers())) or commit.generations(folder):
        what = "the steps of a CheckpointManager" if is_run else "a checkpoint of mpirpc's"
        raise CheckpointError(f"{folder} holds {what}; export to a folder of its own")


def check_suits_loader(folder: str, tree: Saved) -> None:
    """Raise unless the library that loads this folder would get the exported model from it."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    config = foreign.config_in(folder) or {}
    theirs = (hugging_face.ADAPTER_CONFIG, *foreign.ADAPTER, "model_index.json", dcp.METADATA)
    found = [name for name in names if name in theirs or name.startswith("diffusion_pytorch_model")]
    if "_diffusers_version" in config or "transformers_weights" in config:
        found.append(hugging_face.CONFIG)
    if found:
        raise CheckpointError(
            f"{folder} has {min(found)}, so its own library would not read the export. "
            "Load the checkpoint into the model and save that with its library, or export to a "
            "folder of its own."
        )
    if differing := [path for path, leaf in leaves(tree) if _differs_by_rank(leaf)]:
        raise CheckpointError(
            f"{dotted(differing[0])!r} was not the same on all ranks, so the checkpoint holds "
            "more than one model under those keys. To export every rank's copy, write a .pt "
            "file, or a .safetensors file with a name of your own."
        )


def _differs_by_rank(leaf: Saved) -> bool:
    return isinstance(leaf, SavedPerRank) and not leaf.is_marked


def key_of_model(tree: Saved) -> str:
    """Return the dotted key of the tree's largest state dict, or "" if the tree is that itself."""
    sizes: Counter[str] = Counter()
    for path, leaf in leaves(tree):
        # An optimizer's state lies under numbers, or under "state" and a name.
        is_named = all(isinstance(key, str) for key in path) and path[-3:-2] != ("state",)
        if isinstance(leaf, SavedTensor) and path and is_named:
            sizes[dotted(path[:-1])] += math.prod(leaf.shape)
    return max(sizes, key=sizes.__getitem__, default="")


def export_folder(
    source: Source, tree: Saved, folder: str, shard_bytes: int, progress: Progress
) -> list[str]:
    """Write shards and an index. The folder's old weights go only once all the new are written.

    A `config.json` without a `model_type` is not transformers'. Those other libraries, such as
    timm, read one `model.safetensors` and no index, so they get that.
    """
    writes, left_out = _tensors_in(source, tree, progress)
    if not writes:
        raise CheckpointError("there is no tensor to export")
    if "model_type" not in (foreign.config_in(folder) or {"model_type": None}):
        stale = [name for name in exported_files(folder) if name != foreign.SINGLE]
        export(source, tree, os.path.join(folder, foreign.SINGLE), progress)
        for name in stale:
            os.unlink(os.path.join(folder, name))
        return left_out
    sizes = [write.box.volume * DTYPES[write.dtype].itemsize for write in writes]
    shards: list[list[PendingWrite]] = []
    room = -1
    for write, size in zip(writes, sizes, strict=True):
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(write)
        room -= size
    names = [f"model-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))]
    places = {
        write.name: name for name, shard in zip(names, shards, strict=True) for write in shard
    }
    partial = os.path.join(folder, f".export.{secrets.token_hex(4)}.partial")
    os.makedirs(partial)
    try:
        for name, shard in zip(names, shards, strict=True):
            safetensors.write(os.path.join(partial, name), shard, {}, is_ours=False)
        with open(os.path.join(partial, foreign.INDEX), "x", encoding="ascii") as file:
            json.dump(
                {"metadata": {"total_size": sum(sizes)}, "weight_map": places}, file, indent=2
            )
            file.flush()
            os.fsync(file.fileno())
        for name in exported_files(folder):  # all first, so that a kill leaves no mixture
            os.unlink(os.path.join(folder, name))
        for name in (*names, foreign.INDEX):
            os.replace(os.path.join(partial, name), os.path.join(folder, name))
        sync_folder(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return left_out


def _tensors_in(
    source: Source, tree: Saved, progress: Progress
) -> tuple[list[PendingWrite], list[str]]:
    """Return a write for each tensor, and the keys of the other values.

    A tensor is read only as it is written. Tied tensors are written under each of their keys.
    """
    names, writes, left_out = Names(), [], []
    for path, leaf in _every_leaf(source, tree):
        if isinstance(leaf, SavedTensor):
            stored = leaf.stored
            tensor = functools.partial(read_tree, source, SavedTensor(stored), progress)
            name = names.new(path or (stored.name,))
            writes.append(PendingWrite(name, stored.dtype, Box.whole(stored.shape), tensor))
        elif isinstance(leaf, SavedValue):
            left_out.append(dotted(path))
    return writes, left_out


def _every_leaf(source: Source, tree: Saved) -> Iterator[tuple[Path, Saved]]:
    for path, leaf in leaves(tree):
        if isinstance(leaf, SavedPerRank):
            for position in range(source.callers):
                if (own := source.per_rank(leaf.name, position)) is not None:
                    yield from leaves(own, (*path, position))
        else:
            yield path, leaf
