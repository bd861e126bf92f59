"""Reads what `torch.save` wrote, through `mmap`, and without running any code from the file."""

from __future__ import annotations

import io
import pickle
import pickletools
import zipfile
import zlib
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping

import torch

from mpirpc._memory.views import DTYPES, dtype_name
from mpirpc._state import modules, tensors, tree
from mpirpc._state.plan import Names, Stored
from mpirpc._state.source import Saved, SavedSparse, SavedTensor, SavedValue
from mpirpc._state.stateful import is_plain
from mpirpc._state.values import Path, check_depth, dotted, quoted
from mpirpc.checkpoint._format import inert_pickle
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import Box, layout_of

FORMAT = "torch.save"
ZIP = b"PK\x03\x04"
LEGACY = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # pickled first before torch 1.6


def load(file: str | io.BytesIO, what: str, mmap: bool = False) -> object:
    """Return the file's value. Objects that only their own code could rebuild are `Unread`."""
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except MemoryError:
        raise
    except Exception as error:
        if not _is_healthy(file, error):
            raise DamagedCheckpointError(
                f"{what} is truncated or damaged: {error!s:.150}"
            ) from error
    if isinstance(file, io.BytesIO):
        file.seek(0)
    try:
        return torch.load(file, "cpu", inert_pickle, weights_only=False, mmap=mmap)
    except MemoryError:
        raise
    except Exception as error:
        raise _needs_code(what, "it") from error


def checked(value: object, what: str) -> object:
    """Return a value from `load`, or raise if part of it is unread."""
    if (name := inert_pickle.unread_in(value)) is not None:
        raise _needs_code(what, name)
    return value


def _needs_code(what: str, name: str) -> CheckpointError:
    return CheckpointError(
        f"{what} is from torch.save, and only running its pickle could load {name}. Ask only for "
        "the other keys. Or, if you trust the file, allow all its classes with "
        "torch.serialization.safe_globals."
    )


def _is_healthy(file: str | io.BytesIO, error: Exception) -> bool:
    """Whether torch refused a pickle that is as it was written."""
    if not zipfile.is_zipfile(file):
        return isinstance(error, pickle.UnpicklingError) and _has_whole_pickles(file)
    try:
        with zipfile.ZipFile(file) as archive:
            archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    except (zipfile.BadZipFile, zlib.error, StopIteration, NotImplementedError, ValueError):
        return False
    return isinstance(error, pickle.UnpicklingError)


def _has_whole_pickles(file: str | io.BytesIO) -> bool:
    """Whether the five pickles that start a file from before torch 1.6 can be parsed."""
    with open(file, "rb") if isinstance(file, str) else io.BytesIO(file.getvalue()) as stream:
        try:
            for _ in range(5):
                deque(pickletools.genops(stream), maxlen=0)
        except ValueError:
            return False
    return True


class TorchFile:
    """One file, whose tensors are read from the disk only when they are copied."""

    def __init__(self, path: str, number: int, names: Names, mmap: bool) -> None:
        self.path = path
        self.tensors: dict[str, Stored] = {}
        self._number, self._names = number, names
        self._data: dict[str, torch.Tensor] = {}
        self._ties: dict[Hashable, Stored] = {}
        self.modules: dict[str, modules.ModuleNote] = {}
        value = load(path, path, mmap)
        self.tree = self._tree(
            value if isinstance(value, Mapping | list | tuple) else checked(value, path), ()
        )

    def _tree(self, value: object, path: Path) -> Saved:
        check_depth(path)
        if isinstance(value, Mapping) and type(value) is not Counter:
            if (note := modules.note_of(value)) is not None:
                self.modules[dotted(path)] = note
            return {key: self._tree(child, (*path, key)) for key, child in value.items()}
        if isinstance(value, list | tuple) and not is_plain(value, path):
            items = [self._tree(child, (*path, at)) for at, child in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach(), path)
        return SavedValue(lambda: checked(value, f"{quoted(path)} in {self.path}"))

    def _tensor(self, tensor: torch.Tensor, path: Path) -> Saved:
        if tree.is_sparse(tensor):
            return SavedSparse(tensor.clone, tuple(tensor.shape), lambda r: tree.rows_of(tensor, r))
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
