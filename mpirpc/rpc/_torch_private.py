"""The private torch names that RPC uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# `then` and `collect_all` return this, the base of `torch.futures.Future`.
AnyFuture = torch._C.Future


def fail_with(future: Any, raise_error: Callable[[Any], Any], error: object) -> None:
    """Complete a future so that each `wait` calls `raise_error(error)`.

    `set_exception` would raise one object every time, whose traceback then keeps the waiting
    frame alive from inside C++, where the garbage collector cannot see it.
    """
    future._set_unwrap_func(raise_error)
    future.set_result(error)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def is_symbolic_zero(tensor: torch.Tensor) -> bool:
    """Whether this is all zeros and has no memory, as the gradient of `sgn` is."""
    return tensor._is_zerotensor()


def shared_name(storage: torch.UntypedStorage) -> Any:
    """What another process of this host passes to `open_shared` to map the same memory."""
    return storage._share_filename_cpu_()


def open_shared(name: Any) -> torch.UntypedStorage:
    return torch.UntypedStorage._new_shared_filename_cpu(*name)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled
