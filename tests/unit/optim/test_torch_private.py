"""The private parts of torch's GradScaler that mpirpc.optim relies on."""

import sys

import pytest
import torch

from mpirpc.optim import _torch_private


@pytest.mark.parametrize(("overflows", "scale"), [(True, 4), (False, 16)])
def test_the_scaler_updates_from_the_record_that_we_write(overflows, scale):
    scaler, factors = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=1), []
    scaler.scale(torch.ones(()))

    def unscale(factor):
        factors.append(factor)
        return overflows

    _torch_private.unscale_once(scaler, factors, unscale)
    assert _torch_private.has_overflowed(scaler, factors, unscale) == overflows
    _torch_private.note_step(scaler, factors)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(factors)
    scaler.update()
    assert (factors, scaler.get_scale()) == ([1 / 8], scale)


def test_a_step_leaves_out_torchs_wrapper_only_while_that_has_nothing_to_do(monkeypatch):
    module, seen = sys.modules["torch.optim.optimizer"], []
    hooks = module._global_optimizer_pre_hooks
    for key in [*hooks]:
        monkeypatch.delitem(hooks, key)
    weight = torch.zeros((), requires_grad=True)
    weight.grad = torch.ones(())

    class Own(torch.optim.Optimizer):  # a class whose step no other test has wrapped
        def step(self):
            weight.detach().sub_(weight.grad)

    def idle(*_):
        seen.append("idle")

    def step():
        seen.clear()
        _torch_private.step(optimizer, idle)
        return seen

    optimizer = Own([weight], {})
    with module.register_optimizer_step_pre_hook(idle):
        assert step() == []
        for register in (
            module.register_optimizer_step_pre_hook,
            module.register_optimizer_step_post_hook,
            optimizer.register_step_pre_hook,
            optimizer.register_step_post_hook,
        ):
            with register(lambda *_: seen.append("hook")):
                assert step() == ["idle", "hook"]
        with torch.profiler.profile() as profile:
            step()
        assert "Optimizer.step#Own.step" in [event.name for event in profile.events()]
    assert weight == -6
