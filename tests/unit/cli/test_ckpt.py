import io
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from mpirpc.checkpoint import CheckpointManager, PerRank, read
from mpirpc.cli import ckpt, main
from mpirpc.sharding import ChunkShardingSpec
from tests.support.cuts import counting, cpus, cut
from tests.support.ranks import assert_same, data_files, flip, on_ranks, save_together


@pytest.fixture
def saved(path):
    def build(rank):
        weight = cut(counting(4, 3), ChunkShardingSpec(0, cpus([0, 1])))
        model = {"a.weight": weight, "b.weight": weight}
        return {"model": model, "step": 7, "rng": PerRank(counting(1) * rank), "\x1b[2J\n": None}

    save_together(on_ranks(2, build), path)
    return path


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main(["ckpt", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def test_inspect_lists_every_key_as_text(saved, run):
    status, text = run("inspect", saved)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert status == 0 and lines[:3] == [
        "format mpirpc, version 1",
        "holds 1 tensor, 48 bytes",
        "ranks 2",
    ]
    assert lines[-5:] == [
        "model.a.weight float32 [4, 3] in 2 shards",
        "model.b.weight float32 [4, 3] in 2 shards, tied to model.a.weight",
        "step = 7",
        "rng PerRank, from 2 ranks",
        r"\x1b[2J\n = None",
    ]


def test_a_managers_folder_stands_for_its_last_step(path, run):
    manager = CheckpointManager(path, collective=False)
    for step in (1, 2):
        manager.save(step, {}, metric=0.25)
    status, text = run("inspect", path)
    assert status == 0 and "has the steps 1, 2" in text and "metric  0.25" in text


def test_verify_names_all_damage(saved, run):
    assert run("verify", saved) == (0, f"{saved} is good: 1 tensor, 48 bytes\n")
    first, second = data_files(saved)
    flip(first)
    second.unlink()
    status, text = run("verify", saved)
    assert status == 1 and text.splitlines() == [
        f"damaged: {first} has a wrong checksum in block 0 of the tensor 'rng@0'",
        f"damaged: {second} is missing; it holds 'model.a.weight'",
    ]


def test_verify_says_when_a_format_has_no_checksums(tmp_path, run):
    save_file({"a": counting(2)}, tmp_path / "a.safetensors")
    status, text = run("verify", tmp_path / "a.safetensors")
    assert status == 0 and "has no checksums" in text


def test_export_writes_what_the_libraries_read(saved, tmp_path, run):
    assert run("export", saved, tmp_path / "all.pt")[0] == 0
    assert_same(torch.load(tmp_path / "all.pt", weights_only=True), read(saved))
    output, model = tmp_path / "out.safetensors", read(saved)["model"]
    assert "left out, since safetensors holds only tensors: step" in run("export", saved, output)[1]
    expected = {f"model.{key}": tensor for key, tensor in model.items()}
    assert_same(load_file(output), {**expected, "rng.0": counting(1) * 0, "rng.1": counting(1)})
    assert run("export", saved, output, "--key", "model", "--force")[0] == 0
    assert_same(load_file(output), model)
    assert run("export", saved, tmp_path / "a.pt", "--key", "model.a")[0] == 0
    assert_same(torch.load(tmp_path / "a.pt"), {"weight": counting(4, 3)})


def test_a_failed_export_leaves_the_output_as_it_was(saved, tmp_path, run):
    output = tmp_path / "out.safetensors"
    output.write_text("mine")
    flip(data_files(saved)[1])
    for arguments, message in [
        ([saved, output], "pass --force"),
        ([saved, output, "--force", "--key", "optim"], "no key 'optim'"),
        ([saved, output, "--force"], "wrong checksum"),
        ([tmp_path / "nowhere", output, "--force"], "no checkpoint at"),
    ]:
        status, text = run("export", *arguments)
        assert status == 1 and message in text
    assert output.read_text() == "mine" and sorted(tmp_path.iterdir()) == [saved, output]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(saved, monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(ckpt, "_SECONDS_BEFORE_PROGRESS", 0)
    assert main(["ckpt", "verify", str(saved)]) == 0
    assert ("%" in stream.getvalue()) == terminal


def test_an_export_that_from_pretrained_would_not_match_suggests_the_key(saved, tmp_path, run):
    status, text = run("export", saved, tmp_path / "out")
    assert status == 0 and "weights random" in text and "pass --key model --force" in text
    status, text = run("export", saved, tmp_path / "out", "--key", "model", "--force")
    assert status == 0 and "warning" not in text
    save_file({"module.weight": counting(2)}, tmp_path / "ddp.safetensors")
    assert "warning" not in run("export", tmp_path / "ddp.safetensors", tmp_path / "ddp")[1]
    assert list(read(tmp_path / "ddp")) == ["weight"]
    (tmp_path / "out/config.json").write_text('{"model_type": "llama"}')
    status, text = run("export", saved, tmp_path / "out", "--force")
    assert status == 1 and "pass --key model" in text
    assert list(read(tmp_path / "out")) == ["a.weight", "b.weight"]


@pytest.mark.parametrize("output", ["", "model.safetensors"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("adapter_config.json", "{}"),
        ("diffusion_pytorch_model.bin", ""),
        ("config.json", '{"_diffusers_version": "0.30"}'),
        ("config.json", '{"model_type": "llama", "transformers_weights": "other.safetensors"}'),
        (".metadata", ""),
    ],
)
def test_an_export_that_the_folders_library_would_not_read_is_refused(
    saved, tmp_path, run, name, text, output
):
    (folder := tmp_path / "out").mkdir()
    (folder / name).write_text(text)
    status, said = run("export", saved, folder / output, "--key=model", "--force")
    assert status == 1 and f"has {name}" in said and list(folder.iterdir()) == [folder / name]


def test_a_folder_that_is_not_transformers_gets_one_file(saved, tmp_path, run):
    (folder := tmp_path / "out").mkdir()
    (folder / "config.json").write_text('{"architecture": "resnet18"}')
    assert run("export", saved, folder, "--key=model")[0] == 0
    assert_same(load_file(folder / "model.safetensors"), read(saved)["model"])


def test_an_export_to_the_wrong_place_is_refused(saved, tmp_path, run):
    CheckpointManager(tmp_path / "run", collective=False).save(1, {})
    before = sorted(tmp_path.rglob("*"))
    for output, message in [
        (tmp_path / "no/x.pt", f"there is no folder {tmp_path / 'no'}"),
        (tmp_path / "run", "holds the steps of a CheckpointManager"),
        (saved, "holds a checkpoint of mpirpc's"),
    ]:
        status, text = run("export", saved, output, "--force")
        assert status == 1 and message in text
    assert sorted(tmp_path.rglob("*")) == before
