"""The private parts of torch's GradScaler that mpirpc.optim relies on."""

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
