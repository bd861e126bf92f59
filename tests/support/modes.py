"""torch's settings that belong to a thread, and what they do to a computation."""

import torch

MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.float16),
    "device": lambda: torch.device("meta"),
}

_weight = torch.ones(2, 2, requires_grad=True)


def probe():
    y = _weight @ _weight
    return y.dtype, y.requires_grad, y.is_inference(), torch.empty(0).device.type
