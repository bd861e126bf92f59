import collections
import pickle
import threading
import warnings

import pytest
import torch
from torch import nn

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc.nn import RemoteModule
from tests.support.models import INPUT, assert_same_state, driver, linear, loss_of, normed, pair

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

Point = collections.namedtuple("Point", "x y")


def ask(module, question):
    """What `question(module)` gives on the module's owner."""
    rref = module.get_module_rref()
    return mpirpc.rpc_sync(rref.owner(), lambda: question(rref.local_value()))


class Echo(nn.Module):
    def forward(self, *args, **kwargs):
        return args, kwargs


class Meeting(nn.Module):
    def __init__(self, callers):
        super().__init__()
        self.barrier = threading.Barrier(callers)

    def forward(self):
        return self.barrier.wait(30)


class Versioned(nn.Module):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata.get("version")


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model.scale = nn.Parameter(torch.ones(1))
    return model


@driver
def test_forward_gives_what_a_local_module_gives():
    expected = linear(3, bias=False)(INPUT)
    for place, owner in [("worker1/cpu", 1), ("rank:1/cpu", 1), ("worker1", 1), ("rank:0", 0)]:
        module = RemoteModule(place, linear, args=(3,), kwargs={"bias": False})
        assert module.get_module_rref().owner().id == owner
        assert repr(module) == f"RemoteModule(worker{owner}/cpu)"
        for actual in (module(INPUT), module.forward(INPUT), module.forward_async(INPUT).wait()):
            torch.testing.assert_close(actual, expected)


@driver
def test_forward_async_calls_run_together():
    module = RemoteModule("worker1/cpu", Meeting, (3,))
    assert sorted(torch.futures.wait_all([module.forward_async() for _ in range(3)])) == [0, 1, 2]


@driver
def test_inputs_move_to_the_modules_device_wherever_they_are_nested():
    module = RemoteModule("worker1/meta", Echo)
    (plain, nested, text), named = module(INPUT, [{"a": (INPUT,)}], "text", at=Point(INPUT, 2))
    assert plain.is_meta and nested[0]["a"][0].is_meta and named["at"].x.is_meta
    assert (text, named["at"].y, type(named["at"])) == ("text", 2, Point)
    assert ask(RemoteModule("worker1/meta", linear, (0,)), lambda m: m.weight.is_meta)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@driver
def test_a_module_on_a_gpu_takes_and_gives_host_tensors():
    module = RemoteModule("worker1/cuda:0", linear, (0,))
    assert ask(module, lambda m: m.weight.is_cuda)
    torch.testing.assert_close(module(INPUT), linear(0)(INPUT))


@driver
def test_bad_arguments_name_the_cause():
    for place in ("", "/cpu", "worker1/cpu/0", "rank:x/cpu", "rank:-1/cpu"):
        with pytest.raises(ValueError, match="Could not parse remote_device"):
            RemoteModule(place, Echo)
    for place in ("nobody/cpu", "rank:99/cpu"):
        with pytest.raises(RuntimeError, match="workers are worker0, worker1"):
            RemoteModule(place, Echo)
    with pytest.raises(RuntimeError, match="abacus"):
        RemoteModule("worker1/abacus", Echo)
    with pytest.raises(ValueError, match="returns an instance of <class nn.Module>"):
        RemoteModule("worker1/cpu", dict)
    with pytest.raises(TypeError, match="give it Linear and the arguments, not an instance"):
        RemoteModule("worker1/cpu", linear(0))
    with pytest.raises(TypeError, match="in_features"):
        RemoteModule("worker1/cpu", nn.Linear)


@driver
def test_an_error_in_forward_reaches_the_caller_and_the_module_lives_on():
    module = RemoteModule("worker1/cpu", linear, (0,))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        module(INPUT.T)
    assert "worker1" in str(caught.value.__cause__)
    del caught
    torch.testing.assert_close(module(INPUT), linear(0)(INPUT))


@driver
def test_remote_parameters_lists_a_shared_one_once():
    module = RemoteModule("worker1/cpu", tied)
    shapes = [rref.to_here().shape for rref in module.remote_parameters()]
    assert shapes == [parameter.shape for parameter in tied().parameters()] and len(shapes) == 4
    assert len(module.remote_parameters(recurse=False)) == 1


@driver
def test_dtypes_reach_the_remote_module_and_devices_are_refused():
    module = RemoteModule("worker1/cpu", linear, (0,))
    for name, arguments in [("to", ["cpu"]), ("cuda", [])]:
        with pytest.raises(ValueError, match=f"``{name}`` not supported .* worker1/cpu"):
            getattr(module, name)(*arguments)
    weight = module.weight
    parent = nn.Sequential(module, linear(1)).to("cpu", torch.float32)
    assert [p.dtype for p in parent.parameters()] == [torch.float32] * 4
    assert module.half().state_dict()["weight"].dtype == weight.dtype == torch.float16


@driver
def test_init_from_module_rref_shares_the_module():
    rref = mpirpc.remote("worker1", linear, (0,))
    first, second = (RemoteModule.init_from_module_rref(at, rref) for at in ("worker1", "rank:1"))
    first.load_state_dict(linear(5).state_dict())
    torch.testing.assert_close(second(INPUT), linear(5)(INPUT))
    with pytest.raises(ValueError, match="owner, worker1"):
        RemoteModule.init_from_module_rref("worker0/cpu", rref)


@driver
def test_gradients_equal_those_of_one_process():
    local, spread = pair()
    loss_of(local).backward()
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [loss_of(spread)])
        actual = ask(spread[0], lambda m: dist_autograd.get_gradients(context)[m.weight])
        torch.testing.assert_close(actual, local[0].weight.grad)
    assert ask(spread[0], lambda m: m.weight.grad) is None


@driver
def test_train_and_eval_reach_a_remote_child():
    local, spread = pair(normed)
    for mode in (True, False, True):
        assert spread.train(mode) is spread and spread[0].training is mode
        torch.testing.assert_close(spread(INPUT), local.train(mode)(INPUT))
    assert spread[0].eval() is spread[0]
    assert not ask(spread[0], lambda m: m[1].training)
    assert_same_state(spread, local)


@driver
def test_state_dicts_pass_between_local_and_remote_at_any_depth():
    def nested(model):
        return nn.ModuleDict({"body": model, "body2": nn.ModuleList([model[0]])})

    local, spread = map(nested, pair(normed))
    assert_same_state(spread, local)
    assert_same_state(spread["body"][0], local["body"][0])
    other_local, other_spread = map(nested, pair(normed, seed=9))
    original = {key: value.clone() for key, value in local.state_dict().items()}
    local.load_state_dict(other_spread.state_dict())
    assert_same_state(local, other_local)
    assert not any(other_spread.load_state_dict(original))
    assert_same_state(other_spread, spread)


@driver
def test_a_state_dict_is_a_copy_even_on_the_owner():
    module = RemoteModule("worker0/cpu", nn.Linear, (256, 256))
    module.state_dict()["weight"].zero_()
    assert module.state_dict()["weight"].any()


@driver
def test_wrong_keys_and_shapes_are_reported_as_for_a_local_module():
    local, spread = pair()
    state = {**local.state_dict(), "0.extra": INPUT, "2.deeper.extra": INPUT, "9.weight": INPUT}
    del state["0.bias"]
    actual, expected = (model.load_state_dict(state, strict=False) for model in (spread, local))
    assert actual.missing_keys == expected.missing_keys == ["0.bias"]
    assert sorted(actual.unexpected_keys) == sorted(expected.unexpected_keys)
    with pytest.raises(RuntimeError, match='Missing key.*"0.bias"'):
        spread.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"(?s)in 0 at worker1/cpu.*size mismatch for weight"):
        spread.load_state_dict({**local.state_dict(), "0.weight": INPUT})


@driver
def test_loading_with_assign_takes_the_states_dtype():
    spread = nn.Sequential(RemoteModule("worker1/cpu", normed, (0,)))
    expected = nn.Sequential(normed(1)).float()
    spread.load_state_dict(expected.state_dict(), assign=True)
    assert_same_state(spread, expected)


@driver
def test_the_versions_of_remote_submodules_go_with_their_state():
    def make():
        return nn.Sequential(Versioned())

    module = RemoteModule("worker1/cpu", make)
    parent = nn.Sequential(module)
    for target, source in [(parent, parent), (module, make())]:
        target.load_state_dict(source.state_dict())
        assert ask(module, lambda m: vars(m[0]).pop("loaded_version")) == 7
    local = nn.Sequential(make())
    local.load_state_dict(parent.state_dict())
    assert local[0][0].loaded_version == 7


@driver
def test_a_remote_module_sent_by_rpc_is_the_same_module():
    local, spread = pair()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for worker in mpirpc.workers():
            torch.testing.assert_close(mpirpc.rpc_sync(worker, loss_of, (spread,)), loss_of(local))
    made = mpirpc.rpc_sync("worker1", RemoteModule, ("worker0/cpu", linear, (0,)))
    mpirpc.rpc_sync("worker1", RemoteModule.load_state_dict, (made, linear(5).state_dict()))
    assert_same_state(made.get_module_rref().local_value(), linear(5))


@driver
def test_added_attributes_stay_behind_with_a_warning():
    module = RemoteModule("worker1/cpu", Echo).eval()
    module.note, module.child, module.bias = "mine", Echo(), nn.Parameter(torch.ones(1))
    with pytest.warns(UserWarning, match="added to it: bias, child, note"):
        (back,), _ = module(module)
    assert not any(hasattr(back, name) for name in ("note", "child", "bias"))
    assert back.get_module_rref() == module.get_module_rref() and not back.training


@driver
def test_plain_pickle_refuses_it():
    with pytest.raises(RuntimeError, match="Cannot pickle RemoteModule"):
        pickle.dumps(nn.Sequential(RemoteModule("worker1/cpu", Echo)))
