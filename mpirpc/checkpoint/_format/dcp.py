"""Reads a folder from torch.distributed.checkpoint, without running its pickles."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mpirpc._memory.views import DTYPES, dtype_name
from mpirpc._state.plan import Stored
from mpirpc._state.source import File, Saved, SavedTensor, SavedValue, Source
from mpirpc._state.tensors import convert
from mpirpc._state.values import MAX_DEPTH
from mpirpc.checkpoint._format import manifest, torch_save
from mpirpc.checkpoint._format.io import InputFile, parsing
from mpirpc.checkpoint._format.safetensors import BLOCK_BYTES, DataFile, shape_from, sizes
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import Box, Tiling

METADATA = ".metadata"
_MAX_BYTES = 1 << 30  # of the metadata, which lists every shard
_MOST_HOLES = 10_000  # positions that one list may leave out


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
        raise CheckpointError(f"it asks for {module}.{name}, which loading will not run")


class _DcpChunk:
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
            with contextlib.closing(InputFile(self._folder, self._name, True)) as file:
                file.read(self._offset + self._length, 0)
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(f"{error}; it holds {name!r}") from error

    def load(self, name: str) -> object:
        with contextlib.closing(InputFile(self._folder, self._name, True)) as file:
            data = io.BytesIO(file.read(self._offset, self._length))
        what = f"{name!r} in {self._path}"
        return torch_save.checked(torch_save.load(data, what), what)

    def read(self, name: str, dtype: str, cell: Box, region: Box, into: torch.Tensor) -> bool:
        tensor = self.load(name)
        if not isinstance(tensor, torch.Tensor) or tuple(tensor.shape) != cell.sizes:
            raise DamagedCheckpointError(f"{self._path} does not hold {cell} of {name!r}")
        return convert(into, region.view(tensor, cell))

    def scan(self, name: str) -> Iterator[int]:
        yield getattr(self.load(name), "nbytes", 0)


class Dcp(Source):
    """A folder from torch.distributed.checkpoint. Each chunk counts as a file."""

    format = "torch.distributed.checkpoint"

    def __init__(self, path: str) -> None:
        super().__init__(path)
        with contextlib.closing(InputFile(path, METADATA, True)) as file:
            if file.size > _MAX_BYTES:
                raise CheckpointError(f"{file.path} is over the limit of {_MAX_BYTES:,} bytes")
            data = file.read(0, file.size)
        try:
            metadata = _MetadataUnpickler(io.BytesIO(data)).load()
        except Exception as error:
            kind = CheckpointError if type(error) is CheckpointError else DamagedCheckpointError
            raise kind(f"cannot read {file.path} of {self.format}: {error}") from error
        self._files: list[Callable[[], File]] = []
        self._safetensors: dict[tuple[str, int], int] = {}  # their numbers, by where they start
        self.tensors: dict[str, Stored] = {}
        with parsing(file.path):
            self.tree = self._tree(metadata.state)

    def _open_file(self, number: int) -> File:
        return self._files[number]()

    def _number_of(self, place: dict[str, Any], nbytes: int) -> int:
        """Return the number of the file that holds a chunk.

        In DCP's safetensors form, a `.distcp` file has the values that are not tensors, followed by
        one whole safetensors file. That inner file gets one number for all its chunks.
        """
        chunk = _DcpChunk(self.path, place)
        if place["length"] != nbytes:  # a `torch.save` is longer than its data
            self._files.append(lambda: chunk)
            return len(self._files) - 1
        name, start = key = str(place["relative_path"]), place["offset"]
        if key not in self._safetensors:
            self._safetensors[key] = len(self._files)
            self._files.append(
                lambda: DataFile(InputFile(self.path, name, True), None, BLOCK_BYTES, start)
            )
        return self._safetensors[key]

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
                    functools.partial(_DcpChunk(self.path, places[name, None]).load, name)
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
        dtype = dtype_name(DTYPES[dtype_name(entry["properties"].state[0])])
        for chunk in entry["chunks"]:
            box = Box(sizes(chunk.state["offsets"]), sizes(chunk.state["sizes"]))
            if box.volume:
                nbytes = box.volume * DTYPES[dtype].itemsize
                tilings.append(Tiling(box, self._number_of(places[name, box.offsets], nbytes)))
        manifest.check_cover(name, tuple(tilings), shape)
        if len({tiling.holder for tiling in tilings}) < len(tilings):
            raise DamagedCheckpointError(f"in {self.path}, one shard of {name!r} replaced another")
        self.tensors[name] = Stored(name, dtype, shape, tuple(tilings))
        return SavedTensor(self.tensors[name])


def _with_lists(node: Saved) -> Saved:
    """Turn each dict whose keys are numbers back into a list. A real dict's keys are strings."""
    if not isinstance(node, dict):
        return node
    if node and all(type(key) is int and 0 <= key < len(node) + _MOST_HOLES for key in node):
        last = max(key for key in node if isinstance(key, int))
        return [_with_lists(node.get(at, {})) for at in range(last + 1)]  # it omits empty dicts
    return {str(key): _with_lists(child) for key, child in node.items()}
