"""What would load without a word in torch, and be wrong: optimizers, ties and narrow dtypes."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn, optim

from mpirpc._state import match
from mpirpc.checkpoint import CheckpointError, CheckpointWarning, StateMismatchError, read
from mpirpc.checkpoint._format.reader import Checkpoint
from mpirpc.sharding import ChunkShardingSpec
from tests.support.cuts import assert_holds, counting, cpus, cut
from tests.support.ranks import assert_same, load, load_together, on_ranks, save

pytestmark = pytest.mark.filterwarnings("error::mpirpc.checkpoint.CheckpointWarning")

KINDS = ["SGD", "Adam", "AdamW", "Adamax", "RAdam", "NAdam", "Adagrad", "Adadelta", "RMSprop"]
KINDS += ["Rprop", "ASGD", "Adafactor"]


def stepped(state):
    state["optim"].zero_grad()
    named = sorted(state["model"].named_parameters())
    sum((at + 1) * p.square().sum() for at, (_, p) in enumerate(named)).backward()
    state["optim"].step()
    return state


def values(state):
    return copy.deepcopy({key: each.state_dict() for key, each in state.items()})


@pytest.mark.parametrize("is_recorded", [True, False])
def test_an_optimizer_of_another_class_is_refused_or_warns_and_can_step(
    path, monkeypatch, is_recorded
):
    def build(kind):
        model = nn.Linear(2, 2)
        return {"model": model, "optim": getattr(optim, kind)(model.parameters())}

    if not is_recorded:  # as in files of earlier releases and of other programs
        monkeypatch.setattr(Checkpoint, "optimizers", property(lambda _: {}, lambda *_: None))
    for then in KINDS:
        save(stepped(build(then)), path)
        for now in KINDS:
            state = build(now)
            before = values(state)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    load(state, path)
                except StateMismatchError as error:
                    assert now != then and "'optim' was saved by" in str(error)
                    assert_same(values(state), before)
                    continue
            told = [str(each.message)[:20] for each in caught]
            assert told == ["'optim' was saved by"] * (now != then), (then, now)
            stepped(state)


def named(order, groups=None, prefix=""):
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in order})
    listed = [
        {"params": [(f"{prefix}{n}.weight", model[n].weight) for n in group], "lr": len(group) / 9}
        for group in groups or [order]
    ]
    return {"model": model, "optim": optim.Adam(listed)}


def test_optimizer_state_follows_names(path):
    saved = stepped(named("qkv", ["qk", "v"]))
    save(saved, path)
    expected = values(stepped(saved))["model"]
    for groups, prefix in [(["kq", "v"], ""), (["v", "kq"], "module._orig_mod.")]:
        state = named("vkq", groups, prefix)
        load(state, path)
        assert_same(values(stepped(state))["model"], expected)
        assert state["optim"].param_groups[0]["param_names"][0] == f"{prefix}{groups[0][0]}.weight"
    with pytest.raises(StateMismatchError, match="'optim' has its parameters in other groups"):
        load(named("qkv", ["qv", "k"]), path)
    with pytest.raises(StateMismatchError, match="'k.weight' has moved"):
        load(named("kxv", ["kx", "v"]), path)
    with pytest.warns(CheckpointWarning, match="'x.weight' got the state saved for 'k.weight'"):
        load(named("qxv", ["qx", "v"]), path, strict=False)


def test_sparse_optimizer_state_resumes_exactly(path):
    def build():
        model = nn.Embedding(9, 2, sparse=True)
        return {"model": model, "optim": optim.SGD(model.parameters(), 0.1, momentum=0.9)}

    def step(state, ids):
        state["optim"].zero_grad()
        state["model"](torch.tensor(ids)).square().sum().backward()
        state["optim"].step()
        return state["model"].weight.detach().clone()

    saved = build()
    for ids in ([1, 7, 1], [2, 7]):
        step(saved, ids)
    save(saved, path)
    buffer = saved["optim"].state_dict()["state"][0]["momentum_buffer"]
    torch.testing.assert_close(read(path)["optim"]["state"][0]["momentum_buffer"], buffer)
    expected = step(saved, [0, 1])
    for state in (build(), saved):
        load(state, path)
        assert_same(step(state, [0, 1]), expected)


def test_a_sparse_tensor_loads_in_place_and_only_into_a_sparse_one(path):
    save({"graph": torch.eye(3).to_sparse()}, path)
    graph = torch.zeros(3, 3).to_sparse()
    load({"graph": graph}, path)
    assert graph.indices().tolist() == [[0, 1, 2]] * 2 and graph.values().tolist() == [1] * 3
    with pytest.raises(StateMismatchError, match="is a tensor, but a sparse tensor was saved"):
        load({"graph": torch.zeros(3, 3)}, path)


def test_tied_keys_need_equal_values_or_one_name(path, monkeypatch):
    def tied():
        weight = lambda _: cut(torch.zeros(5, 3), ChunkShardingSpec(1, cpus([0, 1])))  # noqa: E731
        return [{"a": each, "b": each} for each in on_ranks(2, weight)]

    monkeypatch.setattr(match, "_COMPARED_AT_ONCE", 4)
    other = counting(5, 3)
    for saved in ({"a": counting(5, 3), "b": other}, {"b": other}):
        save(saved, path)
        load_together(states := tied(), path)
        assert_holds(states[1]["a"], other)
    other[-1, -1] = 0
    save({"a": counting(5, 3), "b": other}, path)
    with pytest.raises(StateMismatchError, match=r"\[1\]: 'b' is tied to 'a', but other values"):
        load_together(states := tied(), path)
    assert_holds(states[1]["a"], torch.zeros(5, 3))


def test_loading_code_does_not_hide_tied_keys_that_differ(path):
    saved, tied = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tied[0].weight
    tied.register_load_state_dict_pre_hook(lambda *arguments: None)
    save(saved, path)
    with pytest.raises(StateMismatchError, match="'1.weight' is tied to '0.weight'"):
        load(tied, path)


def test_values_that_overflow_raise_and_no_others_do(path):
    names = "uint8 int8 int32 int64 uint32 float8_e5m2 float16 bfloat16 float32 float64 complex64"
    dtypes = [getattr(torch, name) for name in names.split()]

    def limits(dtype):
        info = (torch.finfo if dtype.is_floating_point or dtype.is_complex else torch.iinfo)(dtype)
        return info.min, info.max

    for then in dtypes:
        low, high = limits(then)
        fine = [1, torch.inf, torch.nan] if then.is_floating_point else [0, 1, 100]
        rows = {"low": [0, 0, low], "high": [high, 0, 0], "fine": fine}
        save({key: torch.tensor(row, dtype=then) for key, row in rows.items()}, path)
        for now in filter(lambda now: torch.can_cast(then, now), dtypes):
            for key, is_beyond in zip(
                rows, [low < limits(now)[0], high > limits(now)[1], 0], strict=True
            ):
                error = pytest.raises(CheckpointError, match=f"'{key}' overflow")
                with error if is_beyond else contextlib.nullcontext():
                    load({key: torch.zeros(3, dtype=now)}, path, strict=False)


def test_optimizer_state_that_overflows_raises(path):
    def build(dtype):
        return {"optim": optim.Adam([torch.zeros(1, dtype=dtype, requires_grad=True)])}

    saved = build(torch.float32)
    saved["optim"].param_groups[0]["params"][0].grad = torch.full((1,), 1e5)
    saved["optim"].step()
    save(saved, path)
    with pytest.raises(CheckpointError, match="'optim.state.0.exp_avg_sq' overflow float16"):
        load(build(torch.float16), path)


def test_what_only_rounds_is_no_overflow_but_an_infinity_that_becomes_nan_is(path):
    save({"near": torch.tensor([65510.0]), "infinite": torch.tensor([torch.inf])}, path)
    load(state := {"near": torch.zeros(1).half()}, path, strict=False)
    assert state["near"].item() == 65504
    with pytest.raises(CheckpointError, match="'infinite' overflow float8_e4m3fn"):
        load({"infinite": torch.zeros(1).to(torch.float8_e4m3fn)}, path, strict=False)
    save({"sparse": torch.tensor([0, 1e6]).to_sparse()}, path)
    with pytest.raises(CheckpointError, match="'sparse' overflow float16"):
        load({"sparse": torch.zeros(2).half().to_sparse()}, path)
