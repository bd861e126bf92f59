"""What training code does to a model beside its loop gives one process's result, or raises."""

import copy
import gc
import io
import random
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint as recompute

import mpirpc
from mpirpc import checkpoint
from mpirpc.nn import RemoteModule
from mpirpc.optim import DistributedOptimizer
from tests.support.models import INPUT, assert_same_state, driver, linear, loss_of, normed, step

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]


def sent(*layers):
    """Return a local model, and the same with every other layer on rank 1."""
    copies = [
        copy.deepcopy(it) if at % 2 else RemoteModule.from_module("rank:1", it)
        for at, it in enumerate(layers)
    ]
    return nn.Sequential(*layers), nn.Sequential(*copies)


def scale_and_add(average, new):
    average *= 2
    average += new


@pytest.mark.parametrize(
    "write",
    [
        lambda average, new: average.copy_(average + new),
        lambda average, new: average.data.add_(new),
        lambda average, new: average.view(-1).__setitem__(0, 3),
        lambda average, new: torch.add(average, new, out=average),
        lambda average, new: torch._foreach_add_([average], [new]),
        scale_and_add,
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@driver
def test_a_moving_average_through_the_state_dict(write, mode):
    averages = []
    for model in sent(normed(0), linear(1)):
        averages.append(average := copy.deepcopy(model))
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            step(model, optimizer)
            with mode():
                for key, value in average.state_dict().items():
                    write(value, model.state_dict()[key])
    assert_same_state(averages[1], averages[0])


@driver
def test_an_entry_is_a_snapshot_after_a_step_and_is_stored_as_a_plain_tensor(path):
    local, spread = sent(linear(0))
    state, expected = spread.state_dict(), copy.deepcopy(local.state_dict())
    torch.save(state, file := io.BytesIO())
    checkpoint.save({"model": state}, path, collective=False)
    copies = [
        torch.load(io.BytesIO(file.getvalue())),
        safetensors.torch.load(safetensors.torch.save(state)),
        checkpoint.read(path)["model"],
        copy.deepcopy(state),
        mpirpc.rpc_sync(1, dict, (state,)),
        {key: value.clone() for key, value in state.items()},
    ]
    for each in copies:
        assert {type(value) for value in each.values()} == {torch.Tensor}
        torch.testing.assert_close(dict(each), dict(expected))
    for model in (local, spread):
        step(model, optim.SGD(model.parameters(), lr=0.1))
    state["0.weight"].zero_()
    assert_same_state(spread, local)


@driver
def test_torchs_averaged_model_and_a_remote_layer_picked_by_its_class():
    averages = []
    for model in sent(nn.BatchNorm1d(4).double(), linear(0), normed(1)):
        averages.append(average := swa_utils.AveragedModel(model))
        [norm] = [layer for layer in model.children() if isinstance(layer, nn.BatchNorm1d)]
        norm.eval()
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            step(model, optimizer)
            average.update_parameters(model)
        swa_utils.update_bn([INPUT, INPUT * 2], average)
    assert_same_state(averages[1], averages[0])
    assert isinstance(norm, RemoteModule) and repr(norm).startswith("RemoteModule(")


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.calls, self.seen = None, 0, []

    def forward(self, x):
        self.total = x if self.total is None else self.total + x
        self.calls += 1
        self.seen.append(x)
        return self.total.item(), self.calls, len(self.seen)


@pytest.mark.parametrize("make", [Cell, lambda: nn.Sequential(Cell())])
@driver
def test_attributes_that_a_forward_sets_can_be_read_and_reset(make):
    model = RemoteModule("rank:1", make)
    [cell] = [layer for layer in model.modules() if isinstance(layer, Cell)]
    for _ in range(3):
        assert [model(torch.ones(1)) for _ in range(2)] == [(1, 1, 1), (2, 2, 2)]
        assert cell.calls == 2
        with pytest.raises(mpirpc.MpirpcError, match="neither a parameter, a buffer nor a simple"):
            torch.ones(1) + cell.total
        cell.total, cell.calls, cell.seen = None, 0, []


def with_new_head():
    local, spread = sent(nn.Sequential(nn.Sequential(linear(0), nn.Linear(4, 9))))
    for model in (local, spread):
        model.get_submodule("0.0")[1] = linear(1)
    return local, spread


@driver
def test_a_new_layer_is_there_before_any_forward(path):
    assert_same_state(*with_new_head())
    assert_same_state(*(model.float() for model in with_new_head()))
    local, spread = with_new_head()
    checkpoint.save(spread, path, collective=False)
    torch.testing.assert_close(dict(checkpoint.read(path)), dict(local.state_dict()))
    spread = with_new_head()[1]
    spread.load_state_dict({key: value * 0 for key, value in local.state_dict().items()})
    assert not spread(INPUT).any()
    spread = with_new_head()[1]
    optimizer = DistributedOptimizer(optim.SGD, spread[0].remote_parameters(), lr=0.1)
    step(spread, optimizer), step(local, optim.SGD(local.parameters(), lr=0.1))
    assert_same_state(spread, local)


def dropping():
    return nn.Sequential(nn.Dropout(0.5))


def around_another():
    return nn.Sequential(RemoteModule("rank:0", dropping))


@driver
def test_a_change_reaches_a_nested_remote_module_or_raises():
    model = RemoteModule("rank:1", around_another)
    [dropout] = [layer for layer in model.modules() if isinstance(layer, nn.Dropout)]
    dropout.p = 0.0
    assert model(torch.ones(64)).all()
    with dropout.register_forward_hook(print), pytest.raises(mpirpc.MpirpcError, match="hooks"):
        model(INPUT)
    assert model(torch.ones(64)).all()
    orphans = nn.Sequential(*RemoteModule("rank:1", dropping).children()).eval()
    gc.collect()
    with pytest.raises(mpirpc.MpirpcError, match="RemoteModule that no longer exists"):
        orphans(INPUT)


def freeze_later(rref):
    time.sleep(0.05)
    rref.local_value().requires_grad_(False)


@driver
def test_a_change_by_a_call_that_was_running_is_seen():
    model = RemoteModule("rank:1", linear, (0,))
    future = mpirpc.rpc_async(1, freeze_later, (model.get_module_rref(),))
    list(model.parameters())
    future.wait()
    time.sleep(0.002)
    assert not any(each.requires_grad for each in model.parameters())


@driver
def test_an_optimizer_that_was_made_too_early_raises():
    model = nn.Sequential(linear(0), linear(1))
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    model[1] = RemoteModule.from_module("rank:1", model[1])
    with pytest.raises(mpirpc.MpirpcError, match="Make the optimizer after from_module"):
        step(model, optimizer)


@pytest.mark.parametrize("places", [(1, 1), (0, 1), (None, 1)])
@pytest.mark.parametrize(
    "optimize",
    [
        lambda model: optim.SGD(model.parameters()),
        lambda model: mpirpc.optim.DistributedOptimizer(optim.SGD, model.parameters()),
    ],
    ids=["torch", "distributed"],
)
@driver
def test_training_a_tie_that_was_split_raises_even_once_the_original_is_freed(places, optimize):
    model = nn.Sequential(linear(0), linear(1))
    model[1].weight = model[0].weight
    original = weakref.ref(model[0].weight)
    for at, place in enumerate(places):
        if place is not None:
            model[at] = RemoteModule.from_module(f"rank:{place}", model[at])
    gc.collect()
    assert (original() is None) == (None not in places)
    with pytest.raises(ValueError, match="was tied to one that RemoteModule.from_module has sent"):
        optimize(model)
    assert len(optimize(model[1]).param_groups[0]["params"]) == 2


@driver
def test_two_copies_of_one_module_are_no_tie():
    layer = linear(0)
    twins = nn.ModuleList(RemoteModule.from_module("rank:1", layer) for _ in range(2))
    del layer
    assert len(optim.SGD(twins.parameters()).param_groups[0]["params"]) == 4


@driver
def test_a_copy_that_was_dropped_is_no_tie():
    head = linear(0)
    for _ in range(5):
        RemoteModule.from_module("rank:1", head)
        time.sleep(0.03)  # so that the owner frees it, and may use its address again
        body = RemoteModule("rank:1", linear, (1,))
        assert len(optim.SGD([*body.parameters(), *head.parameters()]).param_groups) == 1


class Applying(nn.Module):
    def forward(self, x, layer):
        x.data.mul_(2)
        return layer(x)


@driver
def test_writes_to_arguments_that_torch_does_not_count():
    outcomes = []
    for module in (Applying(), RemoteModule("rank:1", Applying)):
        module(x := INPUT.clone(), norm := normed(0))
        outcomes.append((x, norm.state_dict()))
    torch.testing.assert_close(*outcomes)


class Recomputing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = linear(0), linear(1)

    def forward(self, x):
        return recompute(self.second, self.first(x), use_reentrant=True)


@driver
def test_a_gradient_hook_inside_a_reentrant_checkpoint_is_never_skipped():
    model = RemoteModule("rank:1", Recomputing)
    hook = model.second.weight.register_hook(torch.zeros_like)
    with hook, pytest.raises(mpirpc.MpirpcError, match="use_reentrant=False"):
        loss_of(model).backward()


@driver
def test_gradients_that_were_first_read_in_inference_mode_can_be_clipped():
    norms = []
    for model in sent(linear(0)):
        loss_of(model).backward()
        with torch.inference_mode():
            [each.grad.norm() for each in model.parameters()]
        norms.append([nn.utils.clip_grad_norm_(model.parameters(), 0.01) for _ in range(2)])
    torch.testing.assert_close(*norms)


@driver
def test_threads_share_a_module_that_has_a_hook():
    model, outputs = sent(nn.Sequential(nn.Linear(256, 256)))[1], []
    model.get_submodule("0.0").register_forward_hook(lambda *call: outputs.append(call[2].shape))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(model, [torch.ones(512, 256)] * 90))
    assert outputs == [(512, 256)] * 90


@pytest.mark.slow
@driver
def test_a_compiled_parent_trains_its_remote_layers():
    models = sent(linear(0), linear(1))
    for model in models:
        step(torch.compile(model, backend="aot_eager"), optim.SGD(model.parameters(), lr=0.1))
    assert_same_state(*models)


class SignalError(Exception):
    pass


def interrupt(*_):
    raise SignalError


@pytest.mark.parametrize("layers", [1, 2])
@driver
def test_a_signal_in_a_step_leaves_a_whole_step(layers):
    model, delays = sent(*map(linear, range(layers)))[1], random.Random(0)
    optimizer = optim.Adam(model.parameters())
    step(model, optimizer)
    began = time.perf_counter()
    optimizer.step()
    seconds, old = time.perf_counter() - began, signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(30):
            before = copy.deepcopy(model.state_dict())
            with pytest.raises(SignalError):
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, seconds))
                optimizer.step()
                time.sleep(10)
            after = model.state_dict()
            assert len({torch.equal(after[key], before[key]) for key in before}) == 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, old)
