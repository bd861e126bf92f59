"""A RemoteModule runs under its caller's grad mode, inference mode and autocast."""

import contextlib

import pytest
import torch
from torch import nn

import mpirpc
import mpirpc.autograd as dist_autograd
from mpirpc.nn import RemoteModule
from tests.support import peers
from tests.support.gradients import remote_gradients
from tests.support.models import INPUT, driver, linear

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

MODES = {
    "plain": list,
    "no_grad": lambda: [torch.no_grad()],
    "inference": lambda: [torch.inference_mode()],
    "grad in inference": lambda: [torch.inference_mode(), torch.enable_grad()],
    "bfloat16": lambda: [torch.autocast("cpu")],
    "float16, no_grad": lambda: [torch.autocast("cpu", torch.float16), torch.no_grad()],
    "cast turned off": lambda: [torch.autocast("cpu"), torch.autocast("cpu", enabled=False)],
}


def modes():
    cast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), cast


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear(0).float()

    def forward(self, x, pause=None):
        self.layer(x)
        if pause is not None:
            peers.signal(f"{pause} reached")
            peers.hold(pause)
        return self.layer(x), modes()


@contextlib.contextmanager
def entered(name):
    with contextlib.ExitStack() as stack:
        for mode in MODES[name]():
            stack.enter_context(mode)
        yield


@driver
def test_a_forward_runs_as_a_local_childs_would_at_any_depth():
    x, module = INPUT.float(), RemoteModule("worker1/cpu", Probe)
    nested = RemoteModule("worker1/cpu", lambda: nn.Sequential(RemoteModule("worker0/cpu", Probe)))
    for name in MODES:
        with entered(name):
            expected, expected_modes = Probe()(x)
            results, future = [module(x), nested(x)], module.forward_async(x)
        for actual, actual_modes in (*results, future.wait()):
            assert actual_modes == expected_modes, name
            assert actual.requires_grad == expected.requires_grad, name
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@driver
def test_a_forward_that_fails_leaves_no_mode_behind():
    module = RemoteModule("worker1/cpu", Probe)
    for name in MODES:
        with entered(name), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            module(INPUT.float().T)
        assert mpirpc.rpc_sync("worker1", modes) == module(INPUT.float())[1] == (True, False, False)


@driver
def test_gradients_under_autocast_with_a_target_under_no_grad():
    def loss_of(model):
        with torch.no_grad():
            target, _ = model(x.flip(0))
        with torch.autocast("cpu"):
            return (model(x)[0] - target).square().mean()

    x, local, module = INPUT.float(), Probe(), RemoteModule("worker1/cpu", Probe)
    loss_of(local).backward()
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [loss_of(module)])
        actual = remote_gradients(context, module.get_module_rref())
    torch.testing.assert_close(actual, {name: p.grad for name, p in local.named_parameters()})


@driver
def test_a_forward_does_not_use_the_casts_of_another():
    def double_the_weight(rref):
        rref.local_value().layer.weight.detach().mul_(2)

    x, local, module = INPUT.float(), Probe(), RemoteModule("worker1/cpu", Probe)
    double_the_weight(mpirpc.RRef(local))
    with torch.autocast("cpu"):
        with peers.held_on(1) as pause:
            other = module.forward_async(x, pause)
            mpirpc.rpc_sync(1, peers.hold, (f"{pause} reached",))
            mpirpc.rpc_sync(1, double_the_weight, (module.get_module_rref(),))
            torch.testing.assert_close(module(x)[0], local(x)[0], rtol=0, atol=0)
        other.wait()


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(INPUT.clone())

    def forward(self):
        return self.table, self.table[1:3]


@driver
def test_a_parameter_that_a_forward_returns_gets_its_gradient():
    local, module = Positions(), RemoteModule("worker1/cpu", Positions)
    sum(part.square().sum() for part in local()).backward()
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [sum(part.square().sum() for part in module())])
        actual = remote_gradients(context, module.get_module_rref())
    torch.testing.assert_close(actual, {"table": local.table.grad})
