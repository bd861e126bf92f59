"""The backward pass that the current thread is running."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch


class BackwardPass(Protocol):
    """One rank's part in a backward pass, which mpirpc.autograd provides."""

    context: Any  # its Context, which holds this in turn
    leaves: Any

    def await_gradient(self, send_id: int) -> torch.Tensor | None: ...

    def post_gradient(
        self, rank: int, send_id: int, gradient: torch.Tensor | None, home: str | None
    ) -> None: ...

    def nest(self, roots: Any, inputs: Any) -> Callable[[Any], None] | None: ...

    def abort(self, reason: str) -> None: ...


class _Local(threading.local):
    backward_pass: BackwardPass | None = None
    is_replaying = False  # it runs a call that a backward pass has made again


running = _Local()
