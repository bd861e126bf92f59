"""`mpirpc ckpt export`: a saved tree as a file, or as a folder in Hugging Face's layout."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import math
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator

import torch

from mpirpc._memory.views import DTYPES
from mpirpc._state.match import read_tree
from mpirpc._state.plan import Names
from mpirpc._state.source import Saved, SavedPerRank, SavedTensor, SavedValue, Source, leaves
from mpirpc._state.values import Path, dotted
from mpirpc.checkpoint._format import commit, foreign, safetensors
from mpirpc.checkpoint._format.io import sync_folder
from mpirpc.checkpoint._format.safetensors import PendingWrite
from mpirpc.checkpoint._inspect import Progress
from mpirpc.checkpoint._steps import StepFolder
from mpirpc.errors import CheckpointError
from mpirpc.sharding.internal import Box

_WRAPPERS = ("module", "_orig_mod")  # DDP and torch.compile


def export(source: Source, tree: Saved, target: str, progress: Progress) -> list[str]:
    """Write a tree as one file, which appears whole or not at all. Returns the keys left out."""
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
    """What an export to this folder would replace, with the files that lead to the others first."""
    names = sorted(os.listdir(folder)) if os.path.lexists(folder) else []
    shards = [found for found in map(foreign.SHARD.fullmatch, names) if found]
    return [
        *(name for name in names if name in (foreign.SINGLE, foreign.INDEX)),
        *(found[0] for found in shards if (found[1], found[4]) == ("model", ".safetensors")),
    ]


def check_is_not_ours(folder: str) -> None:
    """mpirpc would go on reading its own files there, and other programs the export."""
    if not os.path.isdir(folder):
        return
    if (is_run := bool(StepFolder(folder).numbers())) or commit.generations(folder):
        what = "the steps of a CheckpointManager" if is_run else "a checkpoint of mpirpc's"
        raise CheckpointError(f"{folder} holds {what}; export to a folder of its own")


def key_of_model(tree: Saved) -> str:
    """What stands before the names in the tree's largest state dict, a wrapper's prefix too."""
    sizes: Counter[str] = Counter()
    for path, leaf in leaves(tree):
        # An optimizer's state lies under numbers, or under "state" and a name.
        is_named = all(isinstance(key, str) for key in path) and path[-3:-2] != ("state",)
        if isinstance(leaf, SavedTensor) and path and is_named:
            wrappers = itertools.takewhile(_WRAPPERS.__contains__, str(path[-1]).split(".")[:-1])
            sizes[dotted((*path[:-1], *wrappers))] += math.prod(leaf.shape)
    return max(sizes, key=sizes.__getitem__, default="")


def export_folder(
    source: Source, tree: Saved, folder: str, shard_bytes: int, progress: Progress
) -> list[str]:
    """Write shards and an index. The folder's old weights go only once all the new are written."""
    writes, left_out = _tensors_in(source, tree, progress)
    if not writes:
        raise CheckpointError("there is no tensor to export")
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
    """Each is read only as it is written. Tied ones are written under each of their keys."""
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
