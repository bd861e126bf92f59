"""Format version 1 must open in every later release. Never write tests/data/checkpoint-v1 again.

It was saved on four ranks, with blocks of 64 bytes, and uses every part of the format.
"""

import collections
import json
import math
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors import safe_open

from mpirpc.checkpoint import PerRank, read
from mpirpc.sharding import ChunkShardingSpec
from tests.support.cuts import assert_holds, counting, cpus, cut
from tests.support.ranks import assert_same, load_together, on_ranks, save_together

VERSION_1 = Path(__file__).parents[3] / "data" / "checkpoint-v1"


def expected():
    return {
        "model": {
            "rows": counting(10, 6),
            "grid": counting(4, 4, dtype=torch.int64),
            "scattered": counting(3, 5, dtype=torch.bfloat16),
            "replicated": counting(7, dtype=torch.float64),
            "tied": counting(7, dtype=torch.float64),
        },
        "model.rows": counting(2, dtype=torch.complex128),
        "tensors": [torch.tensor(True), (counting(0, 3), np.arange(3, dtype=np.uint16)), "text"],
        "values": {
            7: [None, True, -3, 2**80, 0.1, 1.0, math.inf, -math.inf, math.nan, 1 - 2j],
            (1, "a"): ("é\n", "\udc80", b"\x00\xff", bytearray(b"a"), {1}, frozenset([2]), [{}]),
            "counter": collections.Counter({30: 2}),
            "torch": [torch.Size([2, 3]), torch.float16, torch.device("cuda:1")],
            "numpy": [np.float32(0.5), np.array(["a", "bc"])],
            "empty": {},
        },
        "own": [{"seed": rank, "noise": counting(2) * rank} for rank in range(4)],
    }


def test_version_1_reads():
    assert_same(read(VERSION_1), expected())


def test_version_1_loads_on_three_ranks():
    def build(rank):
        model = dict.fromkeys(expected()["model"])
        model["rows"] = cut(torch.zeros(10, 6), ChunkShardingSpec(1, cpus(range(3))))
        return {**dict.fromkeys(expected()), "model": model, "own": PerRank(None, "wrap")}

    states = on_ranks(3, build)
    load_together(states, VERSION_1)
    for rank, state in enumerate(states):
        assert_holds(state["model"]["rows"], counting(10, 6))
        assert_same(state["own"].value, expected()["own"][rank])


def by_the_specification(folder, name):
    """A reader that follows docs/checkpoint-format.md, and shares no code with ours."""
    data = (folder / "manifest.json").read_bytes()
    manifest = json.loads(data)
    assert xxhash.xxh3_64_hexdigest(data[:-32]) == manifest["checksum"]
    for number, size, checksum in manifest["files"]:
        data = (folder / manifest["generation"] / f"{number:05d}.safetensors").read_bytes()
        assert len(data) == size
        assert xxhash.xxh3_64_hexdigest(data[: 8 + int.from_bytes(data[:8], "little")]) == checksum
    entry, step = manifest["tensors"][name], manifest["block_bytes"]
    whole = torch.zeros(entry["shape"], dtype=getattr(torch, entry["dtype"]))
    for offsets, sizes, first_file, repeats in manifest["layouts"][entry["layout"]]:
        shards, extent = [(np.array(offsets), first_file)], list(sizes)
        for dim, times, file_step in repeats:
            shift = np.eye(len(sizes), dtype=int)[dim] * extent[dim]
            shards = [(o + n * shift, f + n * file_step) for n in range(times) for o, f in shards]
            extent[dim] *= times
        for corner, number in shards:
            path = folder / manifest["generation"] / f"{number:05d}.safetensors"
            with safe_open(path, "pt") as file:
                shard, sums = file.get_tensor(name), json.loads(file.metadata()["mpirpc.checksums"])
            raw = shard.view(torch.uint8).numpy().tobytes()
            blocks = [raw[at : at + step] for at in range(0, len(raw), step)]
            assert "".join(map(xxhash.xxh3_64_hexdigest, blocks)) == sums[name]
            whole[tuple(slice(at, at + n) for at, n in zip(corner, sizes, strict=True))] = shard
    return whole


def test_the_specification_describes_the_old_files_and_new_ones(path):
    for name in ("rows", "grid", "scattered", "replicated"):
        assert_same(by_the_specification(VERSION_1, f"model.{name}"), expected()["model"][name])
    spec = ChunkShardingSpec(1, cpus([2, 1, 0, 0]))
    save_together(on_ranks(3, lambda _: {"w": cut(counting(1000, 1101), spec)}), path)
    assert_same(by_the_specification(path, "w"), counting(1000, 1101))
