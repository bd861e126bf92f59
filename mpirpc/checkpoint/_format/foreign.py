"""Opens what other programs wrote: a file of weights, or a folder such as Hugging Face's.

In a folder it picks the files that the folder's own library would read. It tells a file's format
from its first bytes, so that the error for a file that cannot be loaded can say what the file is.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NoReturn

from mpirpc._state.plan import Names, Stored
from mpirpc._state.source import File, Saved, SavedTensor, SavedValue, Source, Translation
from mpirpc._state.stateful import ModuleState
from mpirpc.checkpoint._format import dcp, hugging_face, manifest, torch_save
from mpirpc.checkpoint._format.io import InputFile, parsing
from mpirpc.checkpoint._format.safetensors import BLOCK_BYTES, SHARDING, DataFile, dtype_and_shape
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import Box, layout_of

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.safetensors|\.bin)")

ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")  # PEFT's, in its order of preference

_VARIANT = re.compile(r"(.*_)?model\.[^.]+\.safetensors")  # such as model.fp16.safetensors
_DIFFUSERS_ENDS = ("safetensors.index.json", "safetensors", "bin")
_OTHER_WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".npz")
# The names that transformers, PEFT and diffusers look for.
_WELL_KNOWN = re.compile(
    r"((adapter_|diffusion_pytorch_|pytorch_)?model)[-.].*(safetensors|bin|json)"
)


def well_known_weights(folder: str) -> list[str]:
    """Return the files in a folder that another program would read as its weights."""
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    return [
        name
        for name in names
        if name == dcp.METADATA
        or (_WELL_KNOWN.fullmatch(name) and (".index." in name or not name.endswith(".json")))
    ]


def may_hold_weights(path: str) -> bool:
    """Whether a file, or any file below a folder, is named like part of some checkpoint."""
    below = (name for _, _, names in os.walk(path) for name in names)
    suffixes = (".safetensors", ".distcp", *_OTHER_WEIGHTS)
    return any(name.endswith(suffixes) for name in ([path] if os.path.isfile(path) else below))


def config_in(folder: str) -> dict[str, Any] | None:
    """Return a folder's `config.json`, or None if it has none. An unreadable one has no entries."""
    try:
        with open(os.path.join(folder, hugging_face.CONFIG), "rb") as file:
            return dict(json.load(file))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, TypeError, ValueError):
        return {}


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
    if not (chosen := _chosen(path, names)):
        raise CheckpointError(f"no checkpoint at {path}: {_why_none(names)}")
    _check_all_shards(path, chosen)
    return _open(path, chosen)


def _chosen(folder: str, names: Sequence[str]) -> list[str]:
    """Return the files that hold a folder's weights, in `from_pretrained`'s order of preference."""
    names = [name for name in names if not name.startswith(".")]
    config = config_in(folder)
    tensors = [name for name in names if name.endswith(".safetensors")]
    shards = [found for found in map(SHARD.fullmatch, names) if found]

    def named(*wanted: object) -> list[str]:
        return [name for name in wanted if isinstance(name, str) and name in names][:1]

    def shards_of(stem: str) -> list[str]:
        return [found[0] for found in shards if found[1] == stem]

    pickles = named("pytorch_model.bin", "pytorch_model.bin.index.json") or shards_of(
        "pytorch_model"
    )
    model = named(SINGLE, INDEX) if config is not None or INDEX in names else []
    if config is not None:  # so other files are not the model's, whatever their format
        model = named(config.get("transformers_weights")) or model or shards_of("model") or pickles
        model = model or named(*(f"diffusion_pytorch_model.{end}" for end in _DIFFUSERS_ENDS))
    adapter = named(*ADAPTER) if hugging_face.ADAPTER_CONFIG in names else []
    if model and adapter:
        raise CheckpointError(
            f"{folder} holds both a model and an adapter for it. Load each by the name of its "
            f"file: {model[0]} into the base model, and then {adapter[0]} into the PEFT model."
        )
    choices = [
        model,
        adapter,
        [name for name in names if name.endswith(".safetensors.index.json")],
        [name for name in tensors if not _VARIANT.fullmatch(name)],
        pickles,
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
    """Raise if a shard is missing. Without an index, the shards' names say how many there are."""
    numbers = defaultdict(set)
    for found in filter(None, map(SHARD.fullmatch, names)):
        numbers[found[1], found[3], found[4]].add(int(found[2]))
    for (stem, count, suffix), present in numbers.items():
        if len(present) < int(count):
            absent = min(set(range(1, int(count) + 1)) - present)
            name = f"{stem}-{absent:05d}-of-{count}{suffix}"
            raise DamagedCheckpointError(f"{os.path.join(folder, name)} is missing")


def _open(folder: str, names: list[str]) -> Source:
    if _kind_of(folder, names[0]) != "index":
        return WeightFiles(folder, names, {})
    if len(names) > 1:
        raise CheckpointError(f"{folder} has the indexes {', '.join(names)}. Name one of them.")
    with contextlib.closing(InputFile(folder, names[0], True)) as file, parsing(file.path):
        document = json.loads(file.read(0, min(file.size, manifest.MAX_BYTES)))
        if not isinstance(document, dict) or "weight_map" not in document:
            raise CheckpointError(f"{file.path} is JSON, but no index of weights: name its folder")
        places = dict(document["weight_map"])
        if not all(type(name) is str and "\0" not in name for name in places.values()):
            raise TypeError("expected the names of files")
    return WeightFiles(folder, sorted(set(places.values())), places)


class WeightFiles(Source):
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

    def translate(
        self, module: ModuleState, state: Mapping[Hashable, Any], saved: dict[Hashable, Saved]
    ) -> Translation | None:
        config = config_in(self.path)
        is_named = config is not None and config.get("transformers_weights") in self._names
        is_hubs = config is not None and (is_named or bool(_WELL_KNOWN.fullmatch(self._names[0])))
        return hugging_face.translate(self, module, state, saved, is_hubs)

    def _open_file(self, number: int) -> File:
        return self._torch_files.get(number) or self._safetensors(number)

    def _safetensors(self, number: int) -> DataFile:
        return DataFile(InputFile(self.path, self._names[number], True), None, BLOCK_BYTES)

    def _tree_of(self, number: int) -> Saved:
        kind = _kind_of(self.path, self._names[number])
        if kind in ("torch", "old torch"):
            path = os.path.join(self.path, self._names[number])
            opened = torch_save.TorchFile(path, number, self._taken, mmap=kind == "torch")
            self._torch_files[number], self.format = opened, torch_save.FORMAT
            self.has_data_files = False
            self.tensors.update(opened.tensors)
            self.modules = {**self.modules, **opened.modules}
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


Kind = Literal["safetensors", "torch", "old torch", "index"]

_PART = "one file of a checkpoint, so name its folder"
_BY_START: dict[bytes | tuple[bytes, ...], str] = {
    b"version https://git-lfs": "a Git LFS pointer, so fetch its data with `git lfs pull`",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page, as a failed download leaves",
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy file",
    b"\x00\x05\x16\x07": "macOS's AppleDouble notes on another file",
    b"\x1f\x8b\x08": "compressed with gzip, so unpack it",
    b"\xfd7zXZ": "compressed with xz, so unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd, so unpack it",
    b"BZh": "compressed with bzip2, so unpack it",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a Python pickle",
}
_BY_SUFFIX = {".onnx": "an ONNX file", ".msgpack": "a Flax file", ".tflite": "a TFLite file"}
_BY_MEMBER = {
    "constants.pkl": "a TorchScript archive, so save its state_dict()",
    "archive_format": "an archive from torch.export",
    ".npy": "a NumPy archive",
}


def _kind_of(folder: str, name: str) -> Kind:
    with contextlib.closing(InputFile(folder, name, True)) as file:
        start = file.read(0, min(file.size, 512))
    path, suffix = file.path, os.path.splitext(name)[1]
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return "safetensors"
    if suffix == ".distcp" or name == ".metadata" or manifest.version_of(start) is not None:
        raise _refusal(path, _PART)
    if name.endswith(".json"):
        return "index"
    if start.startswith(torch_save.ZIP) or torch_save.LEGACY in start[:32]:
        if suffix == ".safetensors":  # which torch.load would believe
            raise _refusal(path, "from torch.save, and does not start with a safetensors header")
        return _check_zip(path) if start.startswith(torch_save.ZIP) else "old torch"
    for first, what in _BY_START.items():
        if start.startswith(first):
            raise _refusal(path, what)
    if suffix in _BY_SUFFIX or start[257:262] == b"ustar":
        raise _refusal(path, _BY_SUFFIX.get(suffix, "a tar archive, so unpack it"))
    if suffix == ".safetensors":
        return "safetensors"  # whose reader says how it is damaged
    if not start:
        raise DamagedCheckpointError(f"{path} is empty")
    raise _refusal(path, "in a format that mpirpc does not know")


def _check_zip(path: str) -> Kind:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise DamagedCheckpointError(f"{path} is truncated or damaged: {error}") from error
    for ending, what in _BY_MEMBER.items():
        if any(member.endswith(ending) for member in members):
            raise _refusal(path, what)
    if not any(member.endswith("/data.pkl") for member in members):
        raise _refusal(path, "a zip archive, so unpack it")
    return "torch"


def _refusal(path: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"cannot load {path}: it is {what}. mpirpc reads its own checkpoints, safetensors, "
        "torch.save files and torch.distributed.checkpoint folders."
    )
