"""Opens what other programs wrote: a file of weights, or a folder such as Hugging Face's."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NoReturn

from mpirpc._state.plan import Names, Stored
from mpirpc._state.source import File, Saved, SavedTensor, SavedValue, Source
from mpirpc.checkpoint._format import dcp, manifest, recognize, torch_save
from mpirpc.checkpoint._format.io import InputFile, parsing
from mpirpc.checkpoint._format.safetensors import BLOCK_BYTES, SHARDING, DataFile, dtype_and_shape
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import Box, layout_of

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.safetensors|\.bin)")

_VARIANT = re.compile(r"(.*_)?model\.[^.]+\.safetensors")  # such as model.fp16.safetensors
_OTHER_WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".npz")


def has_weights(folder: str) -> bool:
    """Whether a folder looks like another program's checkpoint."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return dcp.METADATA in names or bool(_chosen(names))


def open_foreign(path: str) -> Source:
    if os.path.isfile(path):
        folder, name = os.path.split(path)
        return _open(folder, [name])
    try:
        names = sorted(os.listdir(path))
    except OSError as error:
        raise CheckpointError(f"no checkpoint at {path}: {error.strerror}") from error
    if dcp.METADATA in names:
        return dcp.Dcp(path)
    if not (chosen := _chosen(names)):
        raise CheckpointError(f"no checkpoint at {path}: {_why_none(names)}")
    _check_all_shards(path, chosen)
    return _open(path, chosen)


def _chosen(names: Sequence[str]) -> list[str]:
    """The files that hold a folder's weights, in `from_pretrained`'s order of preference."""
    names = [name for name in names if not name.startswith(".")]
    tensors = [name for name in names if name.endswith(".safetensors")]
    is_models = "config.json" in names or INDEX in names
    choices = [
        [name for name in names if name == SINGLE and is_models],
        [name for name in names if name == INDEX],
        [name for name in names if name.endswith(".safetensors.index.json")],
        [name for name in tensors if not _VARIANT.fullmatch(name)],
        [name for name in names if name == "pytorch_model.bin"],
        [name for name in names if name == "pytorch_model.bin.index.json"],
        [name for name in names if SHARD.fullmatch(name) and name.startswith("pytorch_model-")],
        tensors,
    ]
    return next(filter(None, choices), [])


def _why_none(names: Sequence[str]) -> str:
    if any(name.endswith(".distcp") for name in names):
        if any(name.endswith(dcp.METADATA) for name in names):
            return "torch.distributed.checkpoint wrote it with use_collectives=False"
        return f"it is from torch.distributed.checkpoint, but {dcp.METADATA} is missing"
    hint = ""
    if any(name.startswith("generation-") for name in names):
        hint = "; a first save never finished, or the manifest was deleted"
    elif steps := [name for name in names if re.fullmatch(r"step-[0-9]+", name)]:
        hint = f"; it belongs to a CheckpointManager, so name a step, such as {steps[-1]}"
    elif "snapshots" in names:
        hint = "; it is in Hugging Face's cache, so name one of the folders in snapshots"
    elif files := [n for n in names if n.endswith(_OTHER_WEIGHTS) and not n.startswith(".")]:
        hint = f"; name a file in it, such as {files[0]}"
    return f"{manifest.NAME} is missing{hint}"


def _check_all_shards(folder: str, names: Sequence[str]) -> None:
    """Without an index, the shards' own names say how many there are."""
    numbers = defaultdict(set)
    for found in filter(None, map(SHARD.fullmatch, names)):
        numbers[found[1], found[3], found[4]].add(int(found[2]))
    for (stem, count, suffix), present in numbers.items():
        if len(present) < int(count):
            absent = min(set(range(1, int(count) + 1)) - present)
            name = f"{stem}-{absent:05d}-of-{count}{suffix}"
            raise DamagedCheckpointError(f"{os.path.join(folder, name)} is missing")


def _open(folder: str, names: list[str]) -> Source:
    if recognize.kind_of(folder, names[0]) != "index":
        return Weights(folder, names, {})
    if len(names) > 1:
        raise CheckpointError(f"{folder} has the indexes {', '.join(names)}. Name one of them.")
    with contextlib.closing(InputFile(folder, names[0], True)) as file, parsing(file.path):
        document = json.loads(file.read(0, min(file.size, manifest.MAX_BYTES)))
        if not isinstance(document, dict) or "weight_map" not in document:
            raise CheckpointError(f"{file.path} is JSON, but no index of weights: name its folder")
        places = dict(document["weight_map"])
        if not all(type(name) is str and "\0" not in name for name in places.values()):
            raise TypeError("expected the names of files")
    return Weights(folder, sorted(set(places.values())), places)


class Weights(Source):
    """Files that hold whole tensors. `places` gives the file of each key that an index lists."""

    format = "safetensors"
    has_data_files = True

    def __init__(self, folder: str, names: list[str], places: Mapping[str, str]) -> None:
        super().__init__(folder)
        self._names = names
        self._torch_files: dict[int, torch_save.TorchFile] = {}
        self._taken = Names()
        self.tensors: dict[str, Stored] = {}
        merged: dict[Hashable, Saved] = {}
        self.tree = merged
        for number, name in enumerate(names):
            tree = self._tree_of(number)
            if len(names) == 1 and not places:
                self.tree = tree
                return
            if not isinstance(tree, dict):
                raise CheckpointError(f"{os.path.join(folder, name)} holds no dict of weights")
            for key, node in tree.items():
                if places.get(str(key), name) == name:
                    if merged.setdefault(key, node) is not node:
                        raise _not_whole(os.path.join(folder, name), key)
                    if isinstance(node, SavedTensor):
                        self.tensors[node.stored.name] = node.stored
        for key in places.keys() - merged.keys():
            file = os.path.join(folder, places[key])
            raise DamagedCheckpointError(f"{file} does not hold {key!r}, as the index says")

    def _open_file(self, number: int) -> File:
        return self._torch_files.get(number) or self._safetensors(number)

    def _safetensors(self, number: int) -> DataFile:
        return DataFile(InputFile(self.path, self._names[number], True), None, BLOCK_BYTES)

    def _tree_of(self, number: int) -> Saved:
        kind = recognize.kind_of(self.path, self._names[number])
        if kind in ("torch", "old torch"):
            path = os.path.join(self.path, self._names[number])
            opened = torch_save.TorchFile(path, number, self._taken, mmap=kind == "torch")
            self._torch_files[number], self.format = opened, torch_save.FORMAT
            self.has_data_files = False
            self.tensors.update(opened.tensors)
            return opened.tree
        with contextlib.closing(self._safetensors(number)) as file, parsing(file.path):
            shards = json.loads(file.metadata.get(SHARDING, "{}"))
            for name in file.entries:
                if any(shards.get(name, {}).get("saved_offsets", ())):
                    raise _not_whole(file.path, name)
            return {name: self._leaf(file, name, number) for name in file.entries}

    def _leaf(self, file: DataFile, name: str, number: int) -> Saved:
        def refuse() -> NoReturn:
            code = file.entries[name].code
            raise CheckpointError(f"{name!r} in {file.path} is of {code}, which torch cannot hold")

        if (found := dtype_and_shape(file.entries[name])) is None:
            return SavedValue(refuse)
        dtype, whole = found[0], Box.whole(found[1])
        file.check(name, dtype, whole)
        self.tensors[name] = Stored(name, dtype, whole.sizes, layout_of([(whole, number)], 1))
        return SavedTensor(self.tensors[name])


def _not_whole(path: str, key: Hashable) -> CheckpointError:
    return CheckpointError(
        f"{path} holds only a shard or a second copy of {key!r}. Name one file of whole tensors, "
        "or an index, or the folder that has the manifest."
    )
