"""Keeps local backward passes out of `.grad` while an optimizer's step has lent it to a context.

A local pass holds no lock from one hook to the other, since an exception between them would leave
it locked. It only leaves a mark, for which a step waits a while.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from mpirpc._memory.gpu import streams
from mpirpc.rpc.internal import edge_to_node, running

grad_lock = threading.RLock()  # held whenever a `.grad` holds something of a context's

_PATIENCE_SECONDS = 1.0


class Guard:
    """Lasts while this object does."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self._passes = passes = LocalPasses()
        self._nodes = []  # a tensor refers to its node only weakly
        for parameter in (each for each in parameters if each.requires_grad):
            if parameter.device.type != streams.KIND:
                self._nodes += [edge_to_node(parameter), passes.watch(parameter)]
                continue
            # A node that we kept would tie every pass to the stream that is current now.
            hook = functools.partial(passes.watch_in_time, parameter)
            passes.hooks[hook] = [parameter.register_hook(unserializable_hook(hook))]

    def __del__(self) -> None:
        if hasattr(self, "_passes"):
            self._passes.close()

    def await_local_passes(self) -> None:
        """The caller holds `grad_lock`, so no further one reaches `.grad`."""
        threads, deadline = self._passes.threads, time.monotonic() + _PATIENCE_SECONDS
        while threads and time.monotonic() < deadline:
            time.sleep(0.0001)
        threads.clear()


class LocalPasses:
    """The threads that are at a leaf's node. It is called after that node."""

    def __init__(self) -> None:
        self.threads: set[int] = set()
        self.hooks: dict[object, list[RemovableHandle]] = {}

    def watch(self, parameter: torch.Tensor) -> Any:
        """Returns the node that it watches."""
        with torch.inference_mode(False):
            node = torch.autograd.graph.get_gradient_edge(parameter).node
        for hook in self.hooks.pop(id(parameter), ()):
            hook.remove()
        self.hooks[id(parameter)] = [node.register_prehook(self.enter), node.register_hook(self)]
        return node

    def watch_in_time(self, parameter: torch.Tensor, _: object) -> None:
        """A tensor's hook, which runs before those of its node.

        It holds the parameter until `close`: `swap_tensors` refuses one with a weak reference.
        """
        if running.backward_pass is None:
            with grad_lock:
                self.watch(parameter)

    def close(self) -> None:
        while self.hooks:
            for hook in self.hooks.popitem()[1]:
                hook.remove()

    def enter(self, _: Any) -> None:
        if running.backward_pass is None:
            with grad_lock:
                self.threads.add(threading.get_ident())

    def __call__(self, *_: Any) -> None:
        if self.threads:
            self.threads.discard(threading.get_ident())
