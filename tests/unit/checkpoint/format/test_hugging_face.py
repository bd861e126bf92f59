"""Folders that transformers writes and reads, as they reach a user's disk."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mpirpc.checkpoint import CheckpointError, DamagedCheckpointError, StateMismatchError, read
from mpirpc.cli import main
from tests.support.ranks import assert_same, load, save

INDEX = "model.safetensors.index.json"


def build():
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


@pytest.fixture
def model(path):
    model = build()
    model.save_pretrained(path, max_shard_size="3KB")
    return model


def assert_loads(path, model):
    load(fresh := build(), path)
    assert_same(fresh.state_dict(), model.state_dict())


def shards(path):
    return sorted(path.glob("model-*.safetensors"))


def test_a_folder_of_links_loads_with_its_tied_weights(model, path, tmp_path):
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for number, file in enumerate(list(path.iterdir())):
        (snapshot / file.name).symlink_to(f"../../{file.rename(tmp_path / str(number)).name}")
    assert "lm_head.weight" not in read(snapshot)
    for name in ("", INDEX):
        assert_loads(snapshot / name, model)
    with pytest.raises(CheckpointError, match="name one of the folders in snapshots"):
        read(tmp_path)


def test_variants_and_strays_are_left_alone(model, path):
    variant = build()
    variant.save_pretrained(path, variant="ema", max_shard_size="3KB")
    build().save_pretrained(path, variant="other")
    (path / f"._{shards(path)[0].name}").write_bytes(b"\0\5\x16\7" + bytes(100))
    torch.save(build().state_dict(), path / "pytorch_model.bin")
    assert_loads(path, model)
    assert_loads(path / "model.safetensors.index.ema.json", variant)
    (path / INDEX).unlink()
    assert_loads(path, model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved_again_loads(model, path, encoding):
    text = (path / INDEX).read_text()
    (path / INDEX).write_text(text, encoding=encoding, newline="\r\n")
    assert_loads(path, model)


def test_a_missing_shard_or_tensor_is_damage(model, path):
    shard = shards(path)[1]
    save_file(dict(list(load_file(shard).items())[1:]), shard)
    with pytest.raises(DamagedCheckpointError, match=f"{shard.name} does not hold .* index says"):
        read(path)
    for lost in (shard, path / INDEX):
        lost.unlink()
        with pytest.raises(DamagedCheckpointError, match=f"{shard.name} is missing"):
            load(model, path, strict=False)


def test_an_index_cannot_name_files_outside_its_folder(path, tmp_path):
    path.mkdir()
    save_file({"w": torch.ones(1)}, tmp_path / "w.safetensors")
    (path / "up").symlink_to("..")
    for name in ("../w.safetensors", "up/w.safetensors", str(tmp_path / "w.safetensors")):
        (path / INDEX).write_text(json.dumps({"weight_map": {"w": name}}))
        with pytest.raises(CheckpointError, match="leads outside"):
            read(path)


def test_sharded_pickles_load_and_only_obsolete_keys_are_passed_over(path):
    path.mkdir()
    model, places = build(), {}
    items = [*model.state_dict().items(), ("transformer.h.0.attn.bias", torch.ones(2))]
    for number in (1, 2):
        name = f"pytorch_model-0000{number}-of-00002.bin"
        torch.save(part := dict(items[number - 1 :: 2]), path / name)
        places |= dict.fromkeys(part, name)
    (path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert_loads(path, model)
    torch.save(dict(items, other=torch.ones(1)), path / "pytorch_model.bin")
    with pytest.raises(StateMismatchError, match="loaded:\n  'other' is unexpected[^\n]*\nPass"):
        load(build(), path)


def test_from_pretrained_loads_an_export(path, tmp_path, capsys):
    model, folder = build(), tmp_path / "out"
    save({"model": model, "step": 1}, path)
    export = ["ckpt", "export", str(path), str(folder), "--key=model", "--max-shard-size=3KB"]
    build().save_pretrained(folder)
    assert main(export) == 1 and "pass --force" in capsys.readouterr().err
    assert main([*export, "--force"]) == 0
    assert len(shards(folder)) > 2
    assert all(sum(t.nbytes for t in load_file(file).values()) <= 3000 for file in shards(folder))
    loaded = transformers.GPT2LMHeadModel.from_pretrained(folder)
    assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight

    before = sorted(folder.iterdir())
    (data,) = path.glob("generation-*/*")
    data.write_bytes(data.read_bytes()[:-4] + b"junk")
    assert main([*export, "--force"]) == 1 and sorted(folder.iterdir()) == before
    assert main(["ckpt", "export", str(folder), str(folder), "--force"]) == 0
    assert len(shards(folder)) == 1
    assert_loads(folder, model)
