"""Keeps local backward passes out of `.grad` while an optimizer has a context's gradients there.

A torch optimizer reads `.grad`, so a `DistributedOptimizer` puts a context's gradients there for
its step, and holds `grad_lock` meanwhile. An ordinary `loss.backward()` on another thread must not
add to `.grad` during that time.

The obvious way is to take the lock in a hook before the leaf's node, and release it in a hook
after. But an exception between the two would leave it locked for ever. So the first hook takes the
lock only to record its thread, and the second removes the record. The optimizer's step waits for
such records to go, but not for long, since one may have been left by an exception.
"""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from mpirpc._memory.gpu import streams
from mpirpc.rpc.internal import edge_to_node, running

grad_lock = threading.RLock()  # held whenever a `.grad` holds a gradient of a context

_PATIENCE_SECONDS = 1.0  # how long an optimizer's step waits for a local pass

_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


def is_guarded(leaf: torch.Tensor) -> bool:
    """Whether a DistributedOptimizer has this tensor."""
    with grad_lock:
        return any(id(leaf) in guard.ids for guard in _guards)


class Guard:
    """Watches these parameters for local backward passes, for as long as this object lives."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.ids = set(map(id, parameters))
        with grad_lock:
            _guards.add(self)
        self._passes = passes = LocalPasses()
        # A tensor holds its node only weakly, and the hooks would go with the node.
        self._nodes = []
        for parameter in (each for each in parameters if each.requires_grad):
            if parameter.device.type != streams.KIND:
                self._nodes += [edge_to_node(parameter), passes.watch(parameter)]
                continue
            # On a GPU, a node remembers the stream on which it was made. Keeping one would tie
            # every later pass to the stream that is current now. So hook each new node as a pass
            # gets to it.
            hook = functools.partial(passes.watch_in_time, parameter)
            passes.hooks[hook] = [parameter.register_hook(unserializable_hook(hook))]

    def __del__(self) -> None:
        if hasattr(self, "_passes"):
            self._passes.close()

    def await_local_passes(self) -> None:
        """Wait until no local pass is writing a `.grad`.

        The caller must hold `grad_lock`, which keeps further passes out.
        """
        threads, deadline = self._passes.threads, time.monotonic() + _PATIENCE_SECONDS
        while threads and time.monotonic() < deadline:
            time.sleep(0.0001)
        threads.clear()


class LocalPasses:
    """The threads whose local pass is inside a watched leaf's node.

    `enter` is the hook before the node. The object itself is the hook after it, so that
    `_leaves.py` can tell that hook from a user's by its type.
    """

    def __init__(self) -> None:
        self.threads: set[int] = set()
        self.hooks: dict[object, list[RemovableHandle]] = {}

    def watch(self, parameter: torch.Tensor) -> Any:
        """Put the two hooks on a parameter's current node, and return that node."""
        with torch.inference_mode(False):
            node = torch.autograd.graph.get_gradient_edge(parameter).node
        for hook in self.hooks.pop(id(parameter), ()):
            hook.remove()
        self.hooks[id(parameter)] = [node.register_prehook(self.enter), node.register_hook(self)]
        return node

    def watch_in_time(self, parameter: torch.Tensor, _: object) -> None:
        """A hook on the tensor itself, which runs early enough to put hooks on its node.

        It holds the parameter strongly until `close`, because `torch.utils.swap_tensors` refuses a
        tensor that has a weak reference.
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
