"""Reads what `torch.save` wrote, through `weights_only` and `mmap`."""

from __future__ import annotations

import io
import pickle
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

import torch

from mpirpc._memory.views import DTYPES, dtype_name
from mpirpc._state import sparse, tensors
from mpirpc._state.plan import Names, Stored
from mpirpc._state.source import Saved, SavedSparse, SavedTensor, SavedValue
from mpirpc._state.stateful import is_plain
from mpirpc._state.values import Path, check_depth
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import Box, layout_of

FORMAT = "torch.save"
ZIP = b"PK\x03\x04"
LEGACY = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # pickled first before torch 1.6


def load(file: str | io.BytesIO, what: str, mmap: bool = False) -> object:
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except MemoryError:
        raise
    except Exception as error:
        if not _is_healthy(file, error):
            raise DamagedCheckpointError(
                f"{what} is truncated or damaged: {error!s:.150}"
            ) from error
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise CheckpointError(
            f"{what} is from torch.save, and only running its pickle could load "
            f"{found[1] if found else 'it'}. If you trust it, allow its classes with "
            "torch.serialization.safe_globals, or load it with torch and save its state dict."
        ) from error


def _is_healthy(file: str | io.BytesIO, error: Exception) -> bool:
    """Whether torch refused a pickle that is as it was written."""
    if not zipfile.is_zipfile(file):
        return isinstance(error, pickle.UnpicklingError) and "Unsupported" in str(error)
    try:
        with zipfile.ZipFile(file) as archive:
            archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    except (zipfile.BadZipFile, zlib.error, StopIteration, NotImplementedError, ValueError):
        return False
    return isinstance(error, pickle.UnpicklingError)


class TorchFile:
    """One file, whose tensors are read from the disk only when they are copied."""

    def __init__(self, path: str, number: int, names: Names, mmap: bool) -> None:
        self.path = path
        self.tensors: dict[str, Stored] = {}
        self._number, self._names = number, names
        self._data: dict[str, torch.Tensor] = {}
        self._ties: dict[Hashable, Stored] = {}
        self.tree = self._tree(load(path, path, mmap), ())

    def _tree(self, value: object, path: Path) -> Saved:
        check_depth(path)
        if isinstance(value, Mapping) and type(value) is not Counter:
            return {key: self._tree(child, (*path, key)) for key, child in value.items()}
        if isinstance(value, list | tuple) and not is_plain(value, path):
            items = [self._tree(child, (*path, at)) for at, child in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach(), path)
        return SavedValue(lambda: value)

    def _tensor(self, tensor: torch.Tensor, path: Path) -> Saved:
        if sparse.is_sparse(tensor):
            return SavedSparse(
                tensor.clone, tuple(tensor.shape), lambda r: sparse.rows_of(tensor, r)
            )
        is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        if (
            not is_dense
            or tensor.is_meta
            or tensor.is_nested
            or dtype_name(tensor.dtype) not in DTYPES
        ):
            return SavedValue(tensor.clone)
        identity = tensors.identity(tensors.local_view(tensor, path))
        if identity not in self._ties:
            name, whole = self._names.new(path), Box.whole(tensor.shape)
            layout = layout_of([(whole, self._number)], 1)
            self._data[name] = tensor
            stored = Stored(name, dtype_name(tensor.dtype), whole.sizes, layout)
            self.tensors[name] = self._ties[identity] = stored
        return SavedTensor(self._ties[identity])

    def close(self) -> None:
        pass

    def check(self, name: str, dtype: str, cell: Box) -> None:
        pass

    def read(self, name: str, dtype: str, cell: Box, region: Box, into: torch.Tensor) -> bool:
        return tensors.convert(into, region.view(self._data[name], cell))

    def scan(self, name: str) -> Iterator[int]:
        yield self._data[name].clone().nbytes
