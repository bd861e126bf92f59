"""Reading what safetensors, torch.save and torch.distributed.checkpoint wrote."""

import argparse
import gzip
import os
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat

from mpirpc import sharding
from mpirpc.checkpoint import (
    CheckpointError,
    DamagedCheckpointError,
    StateMismatchError,
    read,
)
from mpirpc.cli import main
from tests.support.cuts import assert_holds, counting, cpus
from tests.support.ranks import assert_same, load, load_together, on_ranks, save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def test_a_safetensors_file_loads_flat_nested_or_sharded(tmp_path):
    file, model = tmp_path / "model.safetensors", nn.Sequential(nn.Linear(3, 5))
    tensors = {f"net.{key}": value for key, value in model.state_dict().items()}
    tensors |= {"list.0": counting(2, dtype=torch.bfloat16), "empty": counting(0, 2)}
    save_file(tensors, file)
    assert_same(read(file), tensors)

    state = {"net": nn.Sequential(nn.Linear(3, 5)), "list": [torch.zeros(2)]}
    with pytest.raises(StateMismatchError, match="'empty' is unexpected"):
        load(state, file)
    assert load(state, file, strict=False).unexpected_keys == ["empty"]
    assert_same([state["net"].state_dict(), state["list"]], [model.state_dict(), [counting(2)]])

    spec = sharding.ChunkShardingSpec(1, cpus([0, 1]))
    states = on_ranks(2, lambda _: {"net.0.weight": sharding.empty(spec, 5, 3)})
    load_together(states, file, strict=False)
    assert_holds(states[1]["net.0.weight"], model[0].weight)


def test_a_folder_of_safetensors_files_loads_as_one(tmp_path):
    save_file({"a": counting(1)}, tmp_path / "model-1.safetensors")
    save_file({"b": counting(2)}, tmp_path / "model-2.safetensors")
    assert_same(read(tmp_path), {"a": counting(1), "b": counting(2)})


def test_a_bad_safetensors_file_is_named(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"a": counting(4)}, file)
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(DamagedCheckpointError, match="model.safetensors is truncated, within 'a'"):
        read(file)
    torch.save({"a": counting(4)}, file)
    with pytest.raises(CheckpointError, match="does not start with a safetensors header"):
        read(file)


def stepped(steps):
    model = nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.1 + steps)
    for _ in range(steps):
        model(torch.ones(3)).sum().backward()
        optimizer.step()
    return {"model": model, "optim": optimizer}


def test_a_dcp_folder_reads_and_loads_into_a_new_optimizer(path):
    plain = {"step": 3, "list": [counting(2), {"x": (1, "a")}], "pair": (counting(1), 2)}
    saved = stepped(2)
    dcp.save({**saved, **plain, "by_number": {5: counting(1)}}, checkpoint_id=path)
    everything = read(path)
    assert_same({key: everything[key] for key in plain}, plain)

    state = {
        **stepped(0),
        "step": 0,
        "list": None,
        "pair": (torch.zeros(1), 0),
        "by_number": {5: torch.zeros(1)},
    }
    load(state, path)
    for key in saved:
        assert_same(state.pop(key).state_dict(), saved[key].state_dict())
    assert_same(state, {**plain, "by_number": {5: counting(1)}})

    (file,) = path.glob("*.distcp")
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(DamagedCheckpointError, match="distcp is truncated"):
        read(path)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_the_pickles_of_a_dcp_folder_do_not_run(path, tmp_path):
    proof = tmp_path / "ran"
    dcp.save({"w": counting(2), "object": MakesFolder(proof)}, checkpoint_id=path)
    with pytest.raises(CheckpointError, match="'object' in .* only running its pickle"):
        read(path)
    state = {"w": torch.zeros(2)}
    assert load(state, path, strict=False).unexpected_keys == ["object"]
    assert_same(state["w"], counting(2))
    (path / ".metadata").write_bytes(pickle.dumps(MakesFolder(proof)))
    with pytest.raises(CheckpointError, match="mkdir, which loading will not run"):
        read(path)
    assert not proof.exists()


def test_a_dcp_folder_cannot_name_files_outside_it(path, tmp_path):
    dcp.save({"w": counting(2)}, checkpoint_id=path)
    next(path.glob("*.distcp")).rename(tmp_path / "outside")
    metadata = pickle.loads((path / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = "../outside"
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match="leads outside"):
        read(path)


def test_a_dcp_folder_may_be_in_safetensors_form_and_have_empty_dicts(path):
    def state(value):
        return {"w": counting(2, 3) * value, "n": value, "a": [{}], "b": [{}, value, {}], "c": {}}

    for form in SerializationFormat:
        writer = dcp.FileSystemWriter(path / form.name, serialization_format=form)
        dcp.save({**state(2), "other": counting(1)}, storage_writer=writer)
        load(loaded := {**state(0), "other": torch.zeros(1)}, path / form.name)
        assert_same(loaded, {**state(2), "other": counting(1)})


def test_every_dtype_of_safetensors_loads_and_is_exported(tmp_path):
    names = ["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2", "uint16"]
    state = {n: counting(3, 4, dtype=torch.uint8).view(getattr(torch, n)) for n in names}
    save_file(state, tmp_path / "in.safetensors")
    save(read(tmp_path / "in.safetensors"), tmp_path / "ours")
    assert not main(["ckpt", "export", str(tmp_path / "ours"), str(tmp_path / "out.safetensors")])
    for name, tensor in load_file(tmp_path / "out.safetensors").items():
        assert tensor.dtype == state[name].dtype
        assert_same(tensor.view(torch.uint8), counting(3, 4, dtype=torch.uint8))


def test_a_dtype_that_torch_lacks_stops_only_its_own_key(tmp_path):
    file = tmp_path / "a.safetensors"
    save_file({"odd": counting(3, dtype=torch.uint8), "w": counting(2)}, file)
    file.write_bytes(file.read_bytes().replace(b'"U8"', b'"F6"'))
    load(state := {"w": torch.zeros(2)}, file, strict=False)
    assert_same(state["w"], counting(2))
    with pytest.raises(CheckpointError, match="'odd' in .* is of F6"):
        read(file)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_torch_save_file_reads_resumes_and_is_cut_into_shards(tmp_path, is_zip):
    file, saved, weight = tmp_path / "run.ckpt", stepped(2), counting(4, 6).T
    state = {key: each.state_dict() for key, each in saved.items()}
    state |= {"w": weight, "tied": weight, "more": [1, (counting(1), "a"), {}], "n": Counter("a")}
    torch.save(state, file, _use_new_zipfile_serialization=is_zip)
    assert_same(found := read(file), state)
    assert found["w"] is found["tied"]

    spec = sharding.ChunkShardingSpec(0, cpus([0, 1]))
    states = on_ranks(2, lambda _: {**stepped(0), "w": sharding.empty(spec, 6, 4)})
    assert load_together(states, file, strict=False).unexpected_keys == ["tied", "more", "n"]
    assert_holds(states[1]["w"], weight)
    assert_same(states[1]["optim"].state_dict(), state["optim"])

    for size in (file.stat().st_size - 1, 300, 0):
        os.truncate(file, size)
        with pytest.raises(DamagedCheckpointError, match="run.ckpt is (truncated|empty)"):
            read(file)


@pytest.mark.filterwarnings("ignore")
def test_a_healthy_file_that_cannot_be_read_is_named_and_never_called_damaged(tmp_path):
    def raw(data):
        return lambda file: file.write_bytes(data)

    proof = tmp_path / "ran"
    for name, write, message in [
        ("a.pt", lambda file: torch.save(MakesFolder(proof), file), "running its pickle"),
        ("b.pt", lambda file: torch.save(nn.ReLU(), file), "could load torch.nn.*ReLU"),
        ("c.pt", lambda file: torch.save([MakesFolder(proof)], file, pickle_protocol=4), "mkdir"),
        ("d.pt", lambda file: torch.jit.script(nn.ReLU()).save(file), "TorchScript"),
        ("e.npz", lambda file: np.savez(file, a=np.ones(1)), "NumPy archive"),
        ("f.pkl", raw(pickle.dumps(MakesFolder(proof))), "Python pickle"),
        ("g.pt.gz", raw(gzip.compress(b"a")), "gzip"),
        ("h.safetensors", raw(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        ("i.bin", raw(b"GGUF\3\0\0\0"), "GGUF"),
        ("config.json", raw(b"{}"), "no index of weights"),
        ("notes", raw(b"text"), "does not know"),
    ]:
        write(tmp_path / name)
        with pytest.raises(CheckpointError, match=f"{name}.*{message}") as caught:
            read(tmp_path / name)
        assert not isinstance(caught.value, DamagedCheckpointError)
    assert not proof.exists()
    dcp.save({"mean": np.float64(1)}, checkpoint_id=tmp_path / "dcp")
    assert main(["ckpt", "verify", str(tmp_path / "dcp")]) == 0


class Settings(dict):
    pass


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_the_weights_of_a_training_file_load_whatever_lies_beside_them(tmp_path, options):
    file, proof, trained = tmp_path / "last.ckpt", tmp_path / "ran", nn.Linear(3, 3).bfloat16()
    beside = {
        "args": argparse.Namespace(lr=0.1, folder=tmp_path),
        "hyper_parameters": Settings(layers=[nn.ReLU()]),
        "best": [np.float64(0.5)],
        "callbacks": {Settings: 1},
        "run": MakesFolder(proof),
    }
    weights = dict(trained.named_parameters())
    torch.save({"state_dict": weights, "epoch": 3, **beside}, file, **options)
    state = {"state_dict": nn.Linear(3, 3).bfloat16(), "epoch": 0}
    assert load(state, file, strict=False).unexpected_keys == list(beside)
    assert_same(state["state_dict"].state_dict(), trained.state_dict())
    assert state["epoch"] == 3
    with pytest.raises(CheckpointError, match="'args' in .* could load argparse.Namespace"):
        load({**state, "args": None}, file, strict=False)
    assert main(["ckpt", "inspect", str(file)]) == 0
    assert main(["ckpt", "export", str(file), str(tmp_path / "out.pt"), "--key=state_dict"]) == 0
    assert_same(torch.load(tmp_path / "out.pt"), trained.state_dict())
    assert not proof.exists()


def test_a_flattened_dcp_optimizer_loads_by_name_or_the_error_says_how(path):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    def build(lr):
        named = list(model.named_parameters())
        return torch.optim.Adam([{"params": named[:1], "lr": lr}, {"params": named[1:]}])

    model(torch.ones(2)).sum().backward()
    (trained := build(0.5)).step()
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    flat = get_optimizer_state_dict(model, trained, options=options)
    dcp.save({"optim": flat}, checkpoint_id=path, no_dist=True)
    load({"optim": (fresh := build(0.1))}, path)
    assert_same(fresh.state_dict(), trained.state_dict())
    with pytest.raises(StateMismatchError, match="from named_parameters"):
        load({"optim": torch.optim.Adam(model.parameters())}, path)
    with pytest.raises(StateMismatchError, match="in other groups"):
        load({"optim": torch.optim.Adam(model.named_parameters())}, path)
