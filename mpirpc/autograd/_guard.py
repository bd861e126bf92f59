"""Keeps local backward passes out of `.grad` while an optimizer's step has lent it to a context.

A local pass holds no lock from one hook to the other, since an exception between them would leave
it locked. It only leaves a mark, for which a step waits a while.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from typing import Any

import torch

from mpirpc.rpc.internal import running

grad_lock = threading.RLock()  # held whenever a `.grad` holds something of a context's

_PATIENCE_SECONDS = 1.0


class Guard:
    """Lasts while this object does."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self._marks = Marks()
        with torch.inference_mode(False):
            edges = [
                torch.autograd.graph.get_gradient_edge(p) for p in parameters if p.requires_grad
            ]
        self._nodes = [edge.node for edge in edges]  # a tensor refers to its node only weakly
        self._hooks = [node.register_prehook(self._marks.enter) for node in self._nodes]
        self._hooks += [node.register_hook(self._marks) for node in self._nodes]

    def __del__(self) -> None:
        for hook in getattr(self, "_hooks", ()):
            hook.remove()

    def await_local_passes(self) -> None:
        """The caller holds `grad_lock`, so no further one reaches `.grad`."""
        threads, deadline = self._marks.threads, time.monotonic() + _PATIENCE_SECONDS
        while threads and time.monotonic() < deadline:
            time.sleep(0.0001)
        threads.clear()


class Marks:
    """Called after a leaf's node."""

    def __init__(self) -> None:
        self.threads: set[int] = set()

    def enter(self, _: Any) -> None:
        if running.backward_pass is None:
            with grad_lock:
                self.threads.add(threading.get_ident())

    def __call__(self, *_: Any) -> None:
        if self.threads:
            self.threads.discard(threading.get_ident())
