"""Reads what other programs wrote: safetensors files and torch.distributed.checkpoint folders."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from mpirpc._memory.dtypes import DTYPES, dtype_name
from mpirpc._state.plan import Stored
from mpirpc._state.source import Saved, SavedTensor, SavedValue, Source
from mpirpc._state.values import MAX_DEPTH
from mpirpc.checkpoint._format import manifest
from mpirpc.checkpoint._format.io import InputFile, parsing
from mpirpc.checkpoint._format.safetensors import (
    BLOCK_BYTES,
    CODES,
    SHARDING,
    DataFile,
    shape_from,
    sizes,
)
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import Box, Tiling, layout_of

_DCP_METADATA = ".metadata"
_DCP_MAX_BYTES = 1 << 30  # it lists every shard
_DTYPE_OF_CODE = {code: dtype for dtype, code in CODES.items()}


def has_weights(folder: str) -> bool:
    """Whether a folder looks like another program's checkpoint."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return any(name == _DCP_METADATA or name.endswith(".safetensors") for name in names)


def open_foreign(path: str) -> Source:
    if os.path.isfile(path):
        folder, name = os.path.split(os.path.realpath(path))
        return Safetensors(folder, [name])
    try:
        names = sorted(os.listdir(path))
    except OSError as error:
        raise CheckpointError(f"no checkpoint at {path}: {error.strerror}") from error
    if _DCP_METADATA in names:
        return Dcp(path)
    if files := [name for name in names if name.endswith(".safetensors")]:
        return Safetensors(path, files)
    hint = ""
    if any(name.startswith("generation-") for name in names):
        hint = "; a first save never finished, or the manifest was deleted"
    elif steps := [name for name in names if name.startswith("step-")]:
        hint = f"; it belongs to a CheckpointManager, so name a step, such as {steps[-1]}"
    raise CheckpointError(f"no checkpoint at {path}: {manifest.NAME} is missing{hint}")


class Safetensors(Source):
    """Files that hold whole tensors, each under its own name."""

    format = "safetensors"

    def __init__(self, folder: str, names: list[str]) -> None:
        super().__init__(folder)
        self._names = names
        self.tensors: dict[str, Stored] = {}
        for number in range(len(names)):
            with contextlib.closing(self._open_file(number)) as file, parsing(file.path):
                self._add(file, number)
        self.tree = {name: SavedTensor(stored) for name, stored in self.tensors.items()}

    def _open_file(self, number: int) -> DataFile:
        return DataFile(InputFile(self.path, self._names[number]), None, BLOCK_BYTES)

    def _add(self, file: DataFile, number: int) -> None:
        shards = json.loads(file.metadata.get(SHARDING, "{}"))
        for name, entry in file.entries.items():
            if name in self.tensors or any(shards.get(name, {}).get("saved_offsets", ())):
                raise CheckpointError(
                    f"{file.path} holds only a shard or a second copy of {name!r}. Name one file "
                    "of whole tensors, or the folder that has the manifest."
                )
            if entry.code not in _DTYPE_OF_CODE:
                raise CheckpointError(
                    f"{name!r} in {file.path} has the unknown dtype {entry.code!r}"
                )
            dtype, whole = _DTYPE_OF_CODE[entry.code], Box.whole(shape_from(entry.shape))
            file.check(name, dtype, whole)
            self.tensors[name] = Stored(name, dtype, whole.sizes, layout_of([(whole, number)], 1))


class _Placeholder:
    """Stands for every class in torch's metadata. It only keeps what the pickle gives it."""

    state: Any = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name == "Size":
            return tuple
        if module == "torch" and name in DTYPES:
            return DTYPES[name]
        # Nothing is imported, so a pickle can reach only `_Placeholder`.
        if module.startswith(("torch.distributed.", "pathlib")) or name == "_get_layout":
            return type("Placeholder", (_Placeholder,), {})
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which loading will not run")


class _Chunk:
    """One `torch.save` within a file."""

    def __init__(self, folder: str, place: dict[str, Any]) -> None:
        if place.get("transform_descriptors"):
            raise CheckpointError(f"{folder} is compressed, or uses another extension of torch's")
        self._offset, self._length = sizes([place["offset"], place["length"]])
        self._folder, self._name = folder, str(place["relative_path"])
        self._path = os.path.join(folder, self._name)

    def close(self) -> None:
        pass

    def check(self, name: str, dtype: str, cell: Box) -> None:
        try:
            with contextlib.closing(InputFile(self._folder, self._name)) as file:
                file.read(self._offset + self._length, 0)
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(f"{error}; it holds {name!r}") from error

    def load(self, name: str) -> object:
        with contextlib.closing(InputFile(self._folder, self._name)) as file:
            data = io.BytesIO(file.read(self._offset, self._length))
        try:
            return torch.load(data, map_location="cpu", weights_only=True)
        except Exception as error:
            raise DamagedCheckpointError(
                f"{name!r} in {self._path} is damaged, or is an object that only running its "
                "pickle could load"
            ) from error

    def read(self, name: str, dtype: str, cell: Box, region: Box, into: torch.Tensor) -> None:
        tensor = self.load(name)
        if not isinstance(tensor, torch.Tensor) or tuple(tensor.shape) != cell.sizes:
            raise DamagedCheckpointError(f"{self._path} does not hold {cell} of {name!r}")
        into.copy_(region.view(tensor, cell))

    def scan(self, name: str) -> Iterator[int]:
        yield getattr(self.load(name), "nbytes", 0)


class Dcp(Source):
    """A folder from torch.distributed.checkpoint. Each chunk counts as a file."""

    format = "torch.distributed.checkpoint"

    def __init__(self, path: str) -> None:
        super().__init__(path)
        with contextlib.closing(InputFile(path, _DCP_METADATA)) as file:
            if file.size > _DCP_MAX_BYTES:
                raise CheckpointError(f"{file.path} is over the limit of {_DCP_MAX_BYTES:,} bytes")
            data = file.read(0, file.size)
        try:
            metadata = _MetadataUnpickler(io.BytesIO(data)).load()
        except Exception as error:
            raise DamagedCheckpointError(f"cannot read {file.path}: {error}") from error
        self._chunks: list[_Chunk] = []
        self.tensors: dict[str, Stored] = {}
        with parsing(file.path):
            self.tree = self._tree(metadata.state)

    def _open_file(self, number: int) -> _Chunk:
        return self._chunks[number]

    def _tree(self, metadata: dict[str, Any]) -> Saved:
        places = {
            (index.state["fqn"], index.state.get("offset")): place.state
            for index, place in metadata["storage_data"].items()
        }
        paths = metadata.get("planner_data") or {}
        root: dict[Any, Any] = {}
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.state:
                leaf: Saved = self._tensor(name, entry.state, places)
            else:
                leaf = SavedValue(
                    functools.partial(_Chunk(self.path, places[name, None]).load, name)
                )
            *parents, last = paths.get(name, [name])
            if len(parents) >= MAX_DEPTH:
                raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
            node = root
            for key in parents:
                node = node.setdefault(key, {})
            node[last] = leaf
        return _with_lists(root)

    def _tensor(self, name: str, entry: dict[str, Any], places: dict[Any, Any]) -> SavedTensor:
        shape, tilings = shape_from(entry["size"]), []
        for chunk in entry["chunks"]:
            box = Box(sizes(chunk.state["offsets"]), sizes(chunk.state["sizes"]))
            if box.volume:
                tilings.append(Tiling(box, len(self._chunks)))
                self._chunks.append(_Chunk(self.path, places[name, box.offsets]))
        manifest.check_cover(name, tuple(tilings), shape)
        dtype = dtype_name(DTYPES[dtype_name(entry["properties"].state[0])])
        self.tensors[name] = Stored(name, dtype, shape, tuple(tilings))
        return SavedTensor(self.tensors[name])


def _with_lists(node: Saved) -> Saved:
    """torch records a list's positions as numbers, and a dict's keys as strings."""
    if not isinstance(node, dict):
        return node
    if node and set(node) == set(range(len(node))):
        return [_with_lists(node[position]) for position in range(len(node))]
    return {str(key): _with_lists(child) for key, child in node.items()}
