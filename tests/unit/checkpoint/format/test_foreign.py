"""Reading what safetensors and torch.distributed.checkpoint wrote."""

import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

from mpirpc import sharding
from mpirpc.checkpoint import (
    CheckpointError,
    DamagedCheckpointError,
    StateMismatchError,
    read,
)
from tests.support.cuts import assert_holds, counting, cpus
from tests.support.ranks import assert_same, load, load_together, on_ranks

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
