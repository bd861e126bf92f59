"""The private torch names that the GPU code uses."""

from __future__ import annotations

import functools
from collections.abc import Callable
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
