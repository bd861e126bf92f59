"""The private torch names that the GPU code uses."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch


def test_of_start(module: object) -> Callable[[], bool]:
    """Return a function that does what the `is_initialized` of a module such as `torch.cuda` does.

    It makes no Python call, so the path of a call on the CPU can afford it.
    """
    return functools.partial(getattr, module, "_initialized", False)


def starts_on_demand(module: object) -> bool:
    """Return whether a device's module starts lazily, as `torch.cuda` does."""
    return hasattr(module, "_initialized")


def on_start(module: Any, function: Callable[[], object]) -> None:
    """Have the thread that starts a device's module call a function, or call it now if one has."""
    module._lazy_call(function)


def has_context(kind: str, index: int) -> bool:
    """Return whether this process has a context on the device, or True if torch cannot tell."""
    ask = getattr(torch._C, f"_{kind}_hasPrimaryContext", None)
    return ask is None or ask(index)


def current_streams(devices: int) -> list[torch.Stream]:
    """Return each device's current stream.

    This runs after every handler, and takes a fraction of the time of `current_stream`.
    """
    return [*map(torch._C._accelerator_getStream, range(devices))]


def go_back_to_device(index: int) -> None:
    """Make a device the thread's current one. Unlike `set_device_index`, this opens no context."""
    torch._C._accelerator_maybeExchangeDevice(index)


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """Return a storage on memory that torch does not own."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, size)
    return storage


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """In this block no mode sees an operator, and a view shares the count of writes of its base.

    Inside a dispatch mode, torch has otherwise turned off the layer that does that sharing.
    """
    c: Any = torch._C
    with (
        c.DisableTorchFunction(),
        c._InferenceMode(False),
        c._DisableTorchDispatch(),
        c._SetExcludeDispatchKeyGuard(c.DispatchKey.ADInplaceOrView, False),
    ):
        yield


@functools.cache
def _nothing_on(device: torch.device) -> torch.Tensor:
    return torch.empty(0, device=device)


def counter_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return an empty tensor whose count of writes is always this one's, or None if there is none.

    It refers neither to the tensor nor to its memory: setting `.data` keeps only the count.
    """
    with _plainly(), contextlib.suppress(RuntimeError):  # as for a nested tensor
        if not tensor.is_inference():
            counter = tensor.detach()
            counter.data = _nothing_on(tensor.device)
            return counter
    return None


def dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the indices and values of a sparse COO tensor, or else the tensor itself."""
    if not tensor.is_sparse:
        return (tensor,)
    with _plainly():
        return tensor._indices(), tensor._values()
