"""The manifest of format version 1, to bytes and back. docs/checkpoint-format.md specifies it."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from mpirpc._memory.views import DTYPES
from mpirpc._state import gc_pause
from mpirpc._state.modules import ModuleNote
from mpirpc._state.plan import Differing, Stored
from mpirpc._state.values import Path, decode, encode, to_json
from mpirpc.checkpoint._format.io import parsing
from mpirpc.checkpoint._format.safetensors import Seal, shape_from, sizes
from mpirpc.errors import CheckpointError, DamagedCheckpointError
from mpirpc.sharding.internal import Box, Layout, Repeat, Shape, Tiling, tile_exactly

NAME = "manifest.json"
FORMAT = "mpirpc-checkpoint"
VERSION = 1
MAX_BYTES = 64 << 20
GENERATION = re.compile(r"generation-[0-9a-f]{16}")

_START = re.compile(rb'\s*\{\s*"format":\s*"%b",\s*"version":\s*([0-9]{1,9})\s*,' % FORMAT.encode())
_END = b',"checksum":"%b"}\n'
_END_BYTES = len(_END % bytes(16))


class Manifest(NamedTuple):
    generation: str
    block_bytes: int
    ranks: tuple[int, ...]  # for each rank that called, the file with its PerRank values
    files: Mapping[int, Seal]
    tensors: Mapping[str, Stored]
    tree: Any  # as in the file
    notes: Mapping[str, Any]  # a manager's step and metric
    optimizers: Mapping[str, str]  # the class of each, by its dotted key
    modules: Mapping[str, ModuleNote]  # likewise
    differing: Mapping[Path, Differing]  # the values of which each holder has recorded its own
    uneven: Sequence[Path]  # the containers of which each holder has recorded its own keys


def file_name(number: int) -> str:
    return f"{number:05d}.safetensors"


@gc_pause.paused()
def to_bytes(manifest: Manifest) -> bytes:
    layouts: dict[Layout, int] = {}
    tensors = {
        name: {"dtype": dtype, "shape": shape, "layout": layouts.setdefault(layout, len(layouts))}
        for name, dtype, shape, layout in manifest.tensors.values()
    }
    document = {
        "format": FORMAT,
        "version": VERSION,
        "generation": manifest.generation,
        "block_bytes": manifest.block_bytes,
        "notes": {key: encode(value, (key,)) for key, value in manifest.notes.items()},
        "optimizers": manifest.optimizers,
        "modules": {key: note._asdict() for key, note in manifest.modules.items()},
        "differing": [[encode(path, ()), *how] for path, how in manifest.differing.items()],
        "uneven": [encode(path, ()) for path in manifest.uneven],
        "ranks": manifest.ranks,
        "files": [[number, *seal] for number, seal in sorted(manifest.files.items())],
        "layouts": [[[*t.box, t.holder, t.repeats] for t in layout] for layout in layouts],
        "tensors": tensors,
        "tree": manifest.tree,
    }
    return sealed(to_json(document).encode()[:-1])


def sealed(body: bytes) -> bytes:
    """Close a JSON object that lacks its last brace, with its checksum as the last member."""
    return body + _END % xxhash.xxh3_64_hexdigest(body).encode()


def version_of(start: bytes) -> int | None:
    """Return the version that a file's first bytes declare, or None if it is not our manifest."""
    found = _START.match(start[:256])
    return int(found[1]) if found else None


def is_newer(data: bytes) -> bool:
    """Whether a later release wrote this, rather than a flipped bit changing the version."""
    if (version_of(data) or 0) <= VERSION:
        return False
    as_ours = _START.sub(
        b'{"format":"%b","version":%d,' % (FORMAT.encode(), VERSION), data, count=1
    )
    return sealed(as_ours[:-_END_BYTES]) != as_ours


@gc_pause.paused()
def document_of(data: bytes, path: str) -> dict[str, Any]:
    """Return the manifest's JSON, after checking its version and its checksum."""
    version = version_of(data)
    claim = f"format version {version}, and this release reads version {VERSION}"
    if is_newer(data):
        raise CheckpointError(f"{path} has {claim}. Upgrade mpirpc.")
    if version is None:
        raise DamagedCheckpointError(f"{path} is damaged, or is not a manifest of mpirpc")
    if version != VERSION:
        raise DamagedCheckpointError(f"{path} has been altered: it claims {claim}")
    if sealed(data[:-_END_BYTES]) != data:
        raise DamagedCheckpointError(
            f"{path} has a wrong checksum: it is truncated or altered. It must be copied byte for "
            "byte, so an editor's or Git's change to its line end counts too."
        )
    with parsing(path):
        document = json.loads(data)
        if not GENERATION.fullmatch(document["generation"]):
            raise ValueError(f"{document['generation']!r} is not the name of a generation")
        document["notes"] = {key: decode(value) for key, value in document["notes"].items()}
        return document


def from_bytes(data: bytes, path: str) -> Manifest:
    document = document_of(data, path)
    with parsing(path):
        (block_bytes,) = sizes([document["block_bytes"]])
        if block_bytes % 16 or not 0 < block_bytes <= 16 << 20:
            raise ValueError(f"blocks cannot have {block_bytes} bytes")
        ranks = tuple(sizes([rank])[0] for rank in document["ranks"])
        if not ranks:
            raise ValueError("no rank saved it")
        files = {}
        for number, size, checksum in document["files"]:
            sizes([number, size])
            files[number] = Seal(size, str(checksum))
        layouts = [tuple(_tiling(t, len(files)) for t in layout) for layout in document["layouts"]]
        tensors, covered = {}, set()
        for name, entry in document["tensors"].items():
            (number,), shape = sizes([entry["layout"]]), shape_from(entry["shape"])
            if (number, shape) not in covered:
                check_cover(name, layouts[number], shape)
                covered.add((number, shape))
            tensors[name] = Stored(name, entry["dtype"], shape, layouts[number])
        if nbytes(tensors.values()) > sum(seal.size for seal in files.values()):
            raise ValueError("its tensors are larger than its files")
        return Manifest(
            generation=document["generation"],
            block_bytes=block_bytes,
            ranks=ranks,
            files=files,
            tensors=tensors,
            tree=document["tree"],
            notes=document["notes"],
            optimizers={key: str(kind) for key, kind in document.get("optimizers", {}).items()},
            modules={
                key: ModuleNote(dict(note["versions"]), list(note["ddp_prefixes"]))
                for key, note in document.get("modules", {}).items()
            },
            differing={
                tuple(decode(place)): Differing(str(name), bool(is_buffer))
                for place, name, is_buffer in document.get("differing", ())
            },
            uneven=[tuple(decode(place)) for place in document.get("uneven", ())],
        )


def nbytes(tensors: Iterable[Stored]) -> int:
    return sum(math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize for tensor in tensors)


def check_cover(name: str, layout: Layout, shape: Shape) -> None:
    extents = [tiling.extent for tiling in layout]
    if not all(extent.fits(shape) for extent in extents) or not tile_exactly(extents, shape):
        raise ValueError(f"the shards of {name!r} do not make up its shape {list(shape)}")


def _tiling(entry: list[Any], files: int) -> Tiling:
    offsets, lengths, file, repeats = entry
    box, copies = Box(sizes(offsets), sizes(lengths)), 1
    if len(box.offsets) != len(box.sizes) or not box.volume:
        raise ValueError(f"{entry} is not a shard")
    for dim, times, step in repeats:
        sizes([dim, times, abs(step)])
        copies *= times
        if dim >= len(box.sizes) or times < 2 or copies > files:  # each copy has its own file
            raise ValueError(f"{entry} is not a shard with its repeats")
    return Tiling(box, sizes([file])[0], tuple(Repeat(*repeat) for repeat in repeats))
