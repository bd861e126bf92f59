"""Tells a file's format from its first bytes, and names those that cannot be loaded."""

from __future__ import annotations

import contextlib
import os
import zipfile
from typing import Literal

from mpirpc.checkpoint._format import manifest, torch_save
from mpirpc.checkpoint._format.io import InputFile
from mpirpc.errors import CheckpointError, DamagedCheckpointError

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


def kind_of(folder: str, name: str) -> Kind:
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
