"""Objects with loading code of their own get what was saved, and decide."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

from mpirpc.checkpoint import CheckpointError, PerRank, StateMismatchError
from mpirpc.sharding import ChunkShardingSpec
from tests.support.cuts import assert_holds, counting, cpus, cut
from tests.support.ranks import assert_same, load, load_together, on_ranks, save, save_together

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Trainer:
    def __init__(self, width):
        self.model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, width))

    def state_dict(self):
        return {"model": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])


class Remembers(nn.Linear):
    def __init__(self, seen):
        super().__init__(2, 2)
        self.seen = seen

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, seen):
        self.seen = seen


def observed(width=3):
    observer = quantization.PerChannelMinMaxObserver(ch_axis=1)
    return nn.Sequential(nn.Linear(2, width), observer, nn.BatchNorm1d(width))


def run(model):
    model(torch.randn(4, 2))
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: (run(observed()), observed()),
        lambda: (nn.Sequential(nn.Linear(2, 3)), nn.Sequential(nn.LazyLinear(3))),
        lambda: (Remembers(counting(5)), Remembers(counting(0))),
        lambda: (Remembers({"a": counting(5), "b": 1}), Remembers({"c": counting(1)})),
        lambda: (Holder(x=counting(5, 3), n=5), Holder(x=counting(0, 3), n=0)),
        lambda: (Holder(epoch=2, order=[counting(2)] * 3), Holder(new=True, order=[counting(1)])),
        lambda: (Holder(total=torch.tensor(0.5)), Holder(total=torch.tensor(0))),
    ],
)
@pytest.mark.parametrize("wrap", [lambda value: value, PerRank])
def test_an_object_resumes_as_with_torchs_own_load(path, build, wrap):
    saved, fresh = build()
    save({"it": wrap(saved)}, path)
    load({"it": wrap(fresh)}, path)
    assert_same(fresh.state_dict(), saved.state_dict())


def test_a_load_hook_may_rename_keys(path):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 3)))
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)))
    save(old, path)
    load(new, path)
    torch.testing.assert_close(new(counting(1, 2)), old(counting(1, 2)))


def test_a_lazy_module_resumes_with_its_optimizer(path):
    def build(model):
        return {"optim": torch.optim.Adam(model.parameters()), "model": model}

    def step(state):
        state["optim"].zero_grad()
        state["model"](counting(2)).square().sum().backward()
        state["optim"].step()
        return state["model"].state_dict()

    saved, fresh = build(nn.Linear(2, 3)), build(nn.LazyLinear(3))
    step(saved)
    save(saved, path)
    load(fresh, path)
    assert_same(step(fresh), step(saved))


def test_plain_parameters_are_matched_before_any_object_is_asked(path):
    save({"model": run(observed()), "replay": Holder(x=counting(5))}, path)
    state = {"model": observed(width=4), "replay": Holder(x=counting(0))}
    with pytest.raises(StateMismatchError, match="'model.0.weight' has the shape") as caught:
        load(state, path)
    assert "min_val" not in str(caught.value) and "replay" not in str(caught.value)
    assert state["replay"].state["x"].numel() == state["model"][1].min_val.numel() == 0


def test_a_refusal_is_a_mismatch_and_changes_nothing(path):
    def build(size):
        replay, model = Holder(x=counting(size)), observed()
        return {"replay": replay, "model": model, "trainer": Trainer(size), "plain": Trainer(1)}

    def values(state):
        return copy.deepcopy({key: each.state_dict() for key, each in state.items()})

    saved, fresh = build(5), build(1)
    run(saved["model"])
    save(saved, path)
    before = values(fresh)
    with pytest.raises(StateMismatchError, match="'trainer' refused .* size mismatch") as caught:
        load(fresh, path)
    assert "'trainer.model.1.weight' has the shape [1, 2]" in str(caught.value)
    assert_same(values(fresh), before)

    report, expected = load(fresh, path, strict=False), values(saved)
    assert list(report.mismatched_keys) == ["trainer.model.1.weight", "trainer.model.1.bias"]
    for key in ("1.weight", "1.bias"):
        expected["trainer"]["model"][key] = before["trainer"]["model"][key]
    assert_same(values(fresh), expected)


def test_a_scheduler_of_another_class_must_match(path):
    optimizer, schedulers = torch.optim.SGD([torch.zeros(1)]), torch.optim.lr_scheduler
    save({"lr": schedulers.StepLR(optimizer, 2)}, path)
    with pytest.raises(StateMismatchError, match="'lr.T_max' is missing"):
        load({"lr": schedulers.CosineAnnealingLR(optimizer, 2)}, path)


def test_an_object_gets_its_own_shards_and_none_of_another_ranks_keys(path):
    def build(size):
        def on(rank):
            model = {"w": cut(counting(4) * size, ChunkShardingSpec(0, cpus([0, 1])))}
            return {"app": Holder(model=model, **{f"stage{rank}": counting(size + rank)})}

        return on_ranks(2, on)

    save_together(build(3), path)
    load_together(states := build(0), path)
    for rank, state in enumerate(states):
        assert_holds(state["app"].state.pop("model")["w"], counting(4) * 3)
        assert_same(state["app"].state, {f"stage{rank}": counting(3 + rank)})


def test_an_error_in_loading_code_names_the_key(path):
    save({"it": Holder(x=1)}, path)
    fresh = Holder(x=0)
    fresh.load_state_dict = lambda state: state["y"]
    with pytest.raises(CheckpointError, match="load_state_dict of 'it' failed.* KeyError: 'y'"):
        load({"it": fresh}, path)


class ModuleHolder(Holder, nn.Module):
    def __init__(self, **state):
        nn.Module.__init__(self)
        self.state = state


@pytest.mark.parametrize("kind", [Holder, ModuleHolder, lambda **state: Remembers(state)])
@pytest.mark.parametrize("arange", [torch.arange, np.arange])
@pytest.mark.parametrize("others_differ", [False, True])
def test_an_object_gets_what_was_saved_in_memory_of_its_own(path, kind, arange, others_differ):
    data, big = arange(8.0), torch.tensor([2**24 + 1])
    saved = kind(views=[data[0:2], data[6:8]], twice=(data[:1], data[1:2]), count=big)
    fresh = kind(views=[data[2:4], data[3:5]], twice=(data[4:5],) * 2, count=torch.zeros(1))
    save({"it": saved, "other": Holder(x=counting(1))}, path)
    load({"it": fresh, "other": Holder(x=counting(1 + others_differ))}, path)
    assert data.tolist() == list(range(8))
    assert_same(fresh.state_dict(), saved.state_dict())


def test_an_objects_sparse_tensor_is_not_written_to(path):
    save(Holder(x=counting(3).to_sparse()), path)
    load(fresh := Holder(x=(shared := torch.ones(3).to_sparse())), path)
    assert_same([fresh.state["x"].to_dense(), shared.to_dense()], [counting(3), torch.ones(3)])


@pytest.mark.parametrize("through", ["attribute", "closure"])
def test_a_wrappers_model_and_optimizer_load_without_a_second_copy(path, through):
    def build():
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(4, 2)).square().sum().backward()
        optimizer.step()

        def tensors(model, optimizer):
            return [*model.state_dict().values(), *optimizer.state[model[0].weight].values()]

        class Wrapper(Holder):
            def state_dict(self):
                return tensors(*self.state["parts"])

        class Closure(Holder):
            def state_dict(self):
                return tensors(model, optimizer)

        return Wrapper(parts=(model, optimizer)) if through == "attribute" else Closure()

    saved, fresh = build(), build()
    own = fresh.state_dict()
    save(saved, path)
    load(fresh, path)
    assert [each.data_ptr() for each in fresh.state] == [each.data_ptr() for each in own]
    assert_same(own, saved.state_dict())
