"""Finds the buffers that `Module.to_empty` has left without values, and that no load can fill.

A non-persistent buffer, such as a rotary embedding's `inv_freq`, is in no state dict. After
`to_empty` it holds whatever its memory held, a load still reports success, and the model gives
wrong results. Nothing about the tensor shows this afterwards.

So this file wraps `to_empty`, as soon as both mpirpc and torch are imported. The wrapper notes such
buffers on their module, and writes a marker into the first element of each, which is harmless in
memory that has no values yet. A buffer that still has the marker has not been initialized.
Parameters get the marker too, for a load that leaves some out. Autograd's count of writes would not
do: `.data` bypasses it, and `.to(dtype)` starts it again.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from mpirpc._memory import _torch_private  # which may itself be importing torch just now

_NOTE = "_mpirpc_emptied"  # an attribute of a module: the names of its buffers that got a marker
_FLOAT_MARKER = -57344.0  # exact in every floating dtype of 16 bits or more
_BYTE_MARKER = 0x5B  # in a bool's byte, it is neither True nor False


def non_persistent_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return _torch_private.non_persistent_buffers(module)


def mark(buffer: torch.Tensor) -> None:
    if (found := _first_element(buffer)) is not None:
        with torch.inference_mode(buffer.is_inference()):
            found[0].fill_(found[1])


def is_marked(buffer: torch.Tensor) -> bool:
    found = _first_element(buffer)
    return found is not None and bool(found[0] == found[1])


def _first_element(buffer: torch.Tensor) -> tuple[torch.Tensor, float] | None:
    """Return a view of the element that takes the marker, and the marker. None if there is none."""
    is_plain = type(buffer) is torch.Tensor and buffer.layout is torch.strided
    if not is_plain or buffer.is_meta or buffer.is_quantized or not buffer.numel():
        return None
    first = buffer.detach()[(0,) * buffer.dim()].unsqueeze(0)
    if buffer.itemsize > 1 and (buffer.is_floating_point() or buffer.is_complex()):
        return first, _FLOAT_MARKER
    if buffer.itemsize == 1:
        return first.view(torch.uint8), _BYTE_MARKER
    return first.view(torch.int16)[-1:], _BYTE_MARKER << 8


def has_no_values(tensor: object) -> bool:
    """Whether nothing has written this rank's part of a tensor since `to_empty` made it."""
    return isinstance(tensor, torch.Tensor) and is_marked(_local_part(tensor))


def _local_part(tensor: torch.Tensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor):
        return tensor
    with torch.no_grad():
        return getattr(tensor, "to_local", tensor.detach)().detach()


def was_emptied(module: torch.nn.Module) -> bool:
    return _NOTE in vars(module)


def buffers_of(module: torch.nn.Module) -> list[str]:
    """Return the names of a module's own non-persistent buffers that have no values."""
    emptied = vars(module).get(_NOTE, ())
    return [
        name
        for name, buffer in non_persistent_buffers(module)
        if buffer.is_meta or (name in emptied and is_marked(buffer))
    ]


def _wrap_to_empty() -> None:
    original = torch.nn.Module.to_empty

    @functools.wraps(original)
    def to_empty(self: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.nn.Module:
        result = original(self, *args, **kwargs)
        for module in self.modules() if kwargs.get("recurse", True) else [self]:
            for parameter in module.parameters(recurse=False):
                if not hasattr(type(parameter), "__remote_parameter__"):
                    mark(_local_part(parameter))
            if buffers := dict(non_persistent_buffers(module)):
                vars(module)[_NOTE] = tuple(buffers)
                for buffer in buffers.values():
                    mark(buffer)
        return result

    torch.nn.Module.to_empty = to_empty  # type: ignore[method-assign, assignment]


_wrap_to_empty()
