"""The private torch names that the GPU code uses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


def test_of_start(module: object) -> Callable[[], bool]:
    """The `is_initialized` of a module such as `torch.cuda`, at the cost of no Python call."""
    return functools.partial(getattr, module, "_initialized", False)


def starts_on_demand(module: object) -> bool:
    return hasattr(module, "_initialized")


def has_context(kind: str, index: int) -> bool:
    """True if that kind of device has no contexts, or does not tell."""
    ask = getattr(torch._C, f"_{kind}_hasPrimaryContext", None)
    return ask is None or ask(index)


def current_streams(devices: int) -> list[torch.Stream]:
    """In a fraction of the time of `current_stream`, since this follows every handler."""
    return [*map(torch._C._accelerator_getStream, range(devices))]


def go_back_to_device(index: int) -> None:
    """Unlike `set_device_index`, this opens no context."""
    torch._C._accelerator_maybeExchangeDevice(index)


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """A storage on memory that torch does not own."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, size)
    return storage
