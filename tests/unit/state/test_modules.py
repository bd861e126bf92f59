"""A load that succeeds has put the weights to work, however the module was built or wrapped."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mpirpc.checkpoint import CheckpointError, StateMismatchError, read
from mpirpc.cli import main
from tests.support.ranks import assert_same, load, save

INPUT = torch.arange(4.0)


def stack(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def blocks_in(wrap):
    return lambda model: nn.Sequential(*map(wrap, model))


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": torch.compile,
    "compiled blocks": blocks_in(torch.compile),
    "parallel": nn.DataParallel,  # which names its keys as DDP does, and needs no process group
    "parallel blocks": blocks_in(nn.DataParallel),
    "both": lambda model: torch.compile(nn.DataParallel(blocks_in(checkpoint_wrapper)(model))),
}


@pytest.mark.parametrize("then", WRAPPERS.values(), ids=WRAPPERS)
def test_any_wrapping_loads_into_any_other_and_exports_plain(path, tmp_path, then):
    save({"model": then(stack(0))}, path)
    torch.save({"model": then(stack(0)).state_dict()}, tmp_path / "model.pt")
    for now in WRAPPERS.values():
        for source in (path, tmp_path / "model.pt"):
            load({"model": now(model := stack(1))}, source)
            assert_same(model.state_dict(), stack(0).state_dict())
    assert main(["ckpt", "export", str(path), str(tmp_path / "out.pt"), "--key", "model"]) == 0
    assert_same(torch.load(tmp_path / "out.pt"), stack(0).state_dict())


class Residual(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.module, self.weight = stack(seed)[0], stack(seed)[1].weight


def test_a_layer_that_is_really_named_module_keeps_its_name_and_its_weights(path, tmp_path):
    save(nn.DataParallel(Residual(0)), path)
    load(model := Residual(1), path)
    assert_same(model.state_dict(), Residual(0).state_dict())
    save(only := nn.ModuleDict({"module": stack(0)}), path)
    assert main(["ckpt", "export", str(path), str(tmp_path / "out.pt")]) == 0
    assert_same(torch.load(tmp_path / "out.pt"), only.state_dict())


def test_a_load_inside_autocast_replaces_the_cached_casts(path):
    save(stack(0), path)
    model = stack(1)
    with torch.autocast("cpu"):
        expected = stack(0)(INPUT)
        model(INPUT)
        load(model, path)
        assert_same(model(INPUT), expected)


class Rotary(nn.Linear):
    def __init__(self, dtype=torch.float32):
        super().__init__(4, 4)
        self.register_buffer("table", torch.arange(4).to(dtype), persistent=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.int64, torch.bool])
def test_buffers_that_no_checkpoint_fills_are_named_until_they_have_values(path, dtype):
    save(saved := nn.Sequential(Rotary(dtype)), path)
    with torch.device("meta"):
        model = nn.Sequential(Rotary(dtype))
    with pytest.raises(CheckpointError, match="meta device.* to_empty.* buffers '0.table'"):
        load(model, path)
    model.to_empty(device="cpu")
    for same in (model, copy.deepcopy(model), copy.deepcopy(model).bfloat16()):
        with pytest.raises(CheckpointError, match="buffers '0.table' have no values"):
            load(same, path)
    model[0].table.data.copy_(saved[0].table)
    load(model, path)
    assert_same(model.state_dict(), saved.state_dict())


class Temperature(nn.Module):
    """Version 1 kept the value itself, and version 2 keeps its logarithm."""

    def __init__(self, version, value=1.0):
        super().__init__()
        self._version, self.log = version, nn.Parameter(torch.tensor(value))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < self._version:
            state[f"{prefix}log"] = state[f"{prefix}log"].log()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("version", [1, 2])
def test_a_layer_learns_the_version_that_it_was_saved_under(path, tmp_path, version):
    saved, expected = nn.Sequential(Temperature(version, 5.0)), nn.Sequential(Temperature(2))
    expected.load_state_dict(saved.state_dict())
    save(saved, path)
    save(saved.state_dict(), tmp_path / "dict")
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    for source in (path, tmp_path / "dict", tmp_path / "model.pt"):
        load(model := nn.Sequential(Temperature(2)), source)
        assert_same(model.state_dict(), expected.state_dict())


def test_strict_false_must_load_some_weights_and_the_error_says_where_they_are(tmp_path):
    file = tmp_path / "last.ckpt"
    torch.save({"epoch": 3, "state_dict": {"net.0.weight": torch.ones(4, 4)}}, file)
    for strict in (True, False):
        with pytest.raises(StateMismatchError, match="No weight .* matches") as caught:
            load(stack(0), file, strict=strict)
        assert "{'state_dict': {'net': state}}" in str(caught.value)
        assert "strict=False" not in str(caught.value)
    state = {"epoch": 0, "model": stack(0)}
    with pytest.raises(StateMismatchError, match="No weight"):
        load(state, file, strict=False)
    assert state["epoch"] == 0
    load({"state_dict": {"net": (model := stack(0))}}, file, strict=False)
    assert model[0].weight.eq(1).all()
    load(state := {"epoch": 0}, file, strict=False)
    assert state == {"epoch": 3}


def test_quantized_weights_do_not_load_without_their_scales(path):
    weight = torch.ones(4, 4).to(torch.float8_e4m3fn)
    save({"weight": weight, "weight_scale_inv": torch.ones(1), "bias": torch.ones(4)}, path)
    for strict in (True, False):
        with pytest.raises(StateMismatchError, match="'weight_scale_inv' are quantized") as caught:
            load(nn.Linear(4, 4), path, strict=strict)
        assert "strict=False" not in str(caught.value)
    load(state := {"weight": torch.zeros_like(weight)}, path, strict=False)
    assert_same(state["weight"], read(path)["weight"])
