"""Damaged and malformed checkpoints are errors that say where."""

import contextlib
import copy
import json
import os
from random import Random

import pytest
import torch

from mpirpc.checkpoint import CheckpointError, DamagedCheckpointError, PerRank, read
from mpirpc.checkpoint._format import safetensors
from mpirpc.checkpoint._format.manifest import sealed
from mpirpc.sharding import ChunkShardingSpec
from tests.support.cuts import counting, cpus, cut
from tests.support.ranks import (
    assert_same,
    data_files,
    flip,
    load,
    on_ranks,
    save,
    save_together,
)


@pytest.fixture
def saved(path, small_blocks):
    def build(rank):
        weight = cut(counting(9, 4), ChunkShardingSpec(0, cpus(range(3))))
        return {
            "weight": weight,
            "run": {1: [b"x", 2.5, {3}], "list": [counting(1)]},
            "own": PerRank([counting(2) * rank]),
        }

    save_together(on_ranks(3, build), path)
    return path


def rewrite(path, document):
    """A manifest with a right checksum, whatever it says."""
    document = {key: value for key, value in document.items() if key != "checksum"}
    text = json.dumps(document, separators=(",", ":"))
    (path / "manifest.json").write_bytes(sealed(text.encode()[:-1]))


def test_a_flipped_bit_in_any_byte_is_found_and_the_file_named(saved):
    random = Random(0)
    for file in (saved / "manifest.json", data_files(saved)[1]):
        good = file.read_bytes()
        with file.open("r+b", buffering=0) as stream:
            for position, byte in enumerate(good):
                os.pwrite(stream.fileno(), bytes([byte ^ 1 << random.randrange(8)]), position)
                with pytest.raises(DamagedCheckpointError, match=file.name):
                    read(saved)
                os.pwrite(stream.fileno(), bytes([byte]), position)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip, "wrong checksum in block 0 of the tensor 'weight'"),
        (lambda file: flip(file, 20), "wrong checksum in its header; it holds 'weight'"),
        (lambda file: os.truncate(file, file.stat().st_size - 1), "is truncated.*holds 'weight'"),
        (lambda file: os.truncate(file, 0), "is truncated.*holds 'weight'"),
        (os.unlink, "is missing; it holds 'weight'"),
        (
            lambda file: file.write_bytes(file.with_name("00000.safetensors").read_bytes()),
            "'weight'",
        ),
        (lambda file: [file.unlink(), os.mkfifo(file)], "not a regular file"),
    ],
)
def test_damage_names_the_file_and_the_tensor(path, damage, message):
    spec = ChunkShardingSpec(0, cpus([0, 1]))
    save_together(on_ranks(2, lambda _: {"weight": cut(counting(4), spec), "step": 1}), path)
    damage(data_files(path)[1])
    state = {"weight": torch.zeros(4), "step": 0}
    with pytest.raises(DamagedCheckpointError, match=f"00001.safetensors .*{message}"):
        load(state, path)
    assert state["step"] == 0
    assert damage is flip or not state["weight"].any()


@pytest.mark.parametrize("name", ["manifest.json", "generation-*", "generation-*/00001.*"])
def test_links_do_not_lead_outside_the_folder(saved, tmp_path, name):
    (inside,) = saved.glob(name)
    inside.symlink_to(inside.rename(tmp_path / "outside"))
    with pytest.raises(DamagedCheckpointError, match="leads outside"):
        read(saved)


def test_the_folder_itself_may_be_a_link(saved, tmp_path):
    (tmp_path / "latest").symlink_to(saved)
    assert_same(read(tmp_path / "latest"), read(saved))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(generation="../elsewhere"), "not the name of a generation"),
        (lambda m: m["tensors"]["weight"].update(shape=[10, 4]), "do not make up its shape"),
        (lambda m: m["layouts"][0].append(m["layouts"][0][0]), "do not make up its shape"),
        (lambda m: m["layouts"][0][0][3].append([0, 10**15, 0]), "not a shard with its repeats"),
        (lambda m: m["tensors"]["weight"].update(dtype="float64"), "does not hold .* 'weight'"),
        (lambda m: m.update(tree={"value": {"numpy": ["|O8", [1], "AAAAAAAAAAA="]}}), "dtype"),
        (lambda m: m.update(tree={"value": {"pickle": "gAR9lC4="}}), "malformed"),
        (lambda m: m.update(tree=json.loads('{"list":[' * 66 + "]}" * 66)), "more than 64 levels"),
        (
            lambda m: m.update(
                layouts=[[[[0], [2**50], 0, []]]],
                tensors={"weight": {"dtype": "int8", "shape": [2**50], "layout": 0}},
            ),
            "larger than its files",
        ),
    ],
)
def test_a_manifest_that_makes_no_sense_is_refused(saved, change, message):
    document = json.loads((saved / "manifest.json").read_text())
    change(document)
    rewrite(saved, document)
    with pytest.raises(DamagedCheckpointError, match=message):
        read(saved)


def test_the_reader_survives_any_change_to_the_manifests_structure(saved):
    random, original = Random(0), json.loads((saved / "manifest.json").read_text())
    junk = [
        None,
        True,
        -1,
        0,
        1,
        3,
        2**62,
        2**70,
        0.5,
        "",
        "weight",
        "qint8",
        [],
        [[]],
        [0],
        {},
        {"int": 5},
    ]

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    refused = 0
    for _ in range(1500):
        document = copy.deepcopy(original)
        everywhere = list(places(document))
        node, key = random.choice(everywhere)
        other, other_key = random.choice(everywhere)
        node[key] = copy.deepcopy(random.choice([random.choice(junk), other[other_key]]))
        if random.random() < 0.15:
            del node[key]
        rewrite(saved, document)
        refused += 1
        with contextlib.suppress(CheckpointError):
            read(saved)
            refused -= 1
    assert 1000 < refused < 1500


def test_manifests_past_the_limits_and_newer_versions_are_refused(path):
    save({}, path)
    manifest, start = path / "manifest.json", b'{"format":"mpirpc-checkpoint","version":'
    manifest.write_bytes(sealed(start + b'1,"tree":' + b"[" * 10**6))
    with pytest.raises(CheckpointError, match="nested too deeply"):
        read(path)
    os.truncate(manifest, 2**40)
    with pytest.raises(CheckpointError, match="over the limit of 67,108,864"):
        read(path)
    manifest.write_bytes(start + b"2, anything")
    with pytest.raises(CheckpointError, match="format version 2.*Upgrade") as caught:
        read(path)
    assert not isinstance(caught.value, DamagedCheckpointError)


def test_a_path_without_a_checkpoint_says_why(saved):
    with pytest.raises(CheckpointError, match="no checkpoint at .*nowhere: No such file"):
        read(saved / "nowhere")
    (saved / "manifest.json").unlink()
    with pytest.raises(CheckpointError, match="manifest.json is missing; a first save never"):
        read(saved)
    with pytest.raises(CheckpointError, match="holds only a shard or a second copy of 'weight'"):
        read(data_files(saved)[0].parent)


def test_a_buffer_that_changes_while_it_is_written_does_no_damage(tmp_path, monkeypatch):
    buffer, write_at = torch.zeros(8), safetensors.write_at

    def write_beside_a_forward(*arguments):
        buffer.add_(1)
        write_at(*arguments)

    monkeypatch.setattr(safetensors, "write_at", write_beside_a_forward)
    save({"mean": buffer}, tmp_path / "saved")
    assert read(tmp_path / "saved")["mean"].tolist() == [1] * 8
