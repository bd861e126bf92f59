"""The autograd contexts that have reached this rank, and the tensors sent in them.

A context exists on a rank from the first request that names it. When it ends there, the rank tells
those that it called in it. Messages between two ranks keep their order, so that word comes after
the calls. A late call from a third rank revives the context, and that rank's word ends it again.

Each step here is one operation on a dict or a set, so there is no lock.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable

import torch

from mpirpc._protocol.wire import Message
from mpirpc.errors import MpirpcError
from mpirpc.rpc._grad.constants import Unlinked
from mpirpc.rpc._grad.nodes import BackwardPass, Upstream, origins_behind, sent
from mpirpc.rpc._threads.events import Latch

_RANK_SHIFT = 48


class Delivery(Latch):
    """A value that goes from the poller straight to the thread that waits for it."""

    message: Message | None = None


class Context:
    def __init__(self, context_id: int, table: Contexts) -> None:
        self.id = context_id
        self.ended = False
        self.opened_on: int | None = None  # the thread whose `with` block this is
        self.called: set[int] = set()
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}
        self.passes: dict[Hashable, BackwardPass] = {}
        self.stopped: dict[Hashable, str] = {}  # the passes that have failed elsewhere, and why
        self.deliveries: dict[Hashable, Delivery] = {}
        self.send_ids: list[int] = []
        self._table = table
        self._has_large_graphs = False

    def delivery(self, label: Hashable) -> Delivery:
        """The sender's message and the waiting thread meet in this, whichever comes first."""
        return self.deliveries.get(label) or self.deliveries.setdefault(label, Delivery())

    def record_send(self, tensor: torch.Tensor) -> tuple[int, int, Upstream | None]:
        """Remember where this tensor's gradient goes. Returns how the receiver names the place,
        and what lies behind it."""
        table = self._table
        send_id = next(table.send_ids)
        self.send_ids.append(send_id)
        end = table.sends[send_id] = sent(tensor, send_id)
        if self.ended:
            table.sends.pop(send_id, None)
        # Only the rank that calls `backward` has a use for it, and that is nearly always the one
        # that opened the context.
        if self.opened_on is not None or self._has_large_graphs:
            return table.rank, send_id, None
        origins = origins_behind(end)
        self._has_large_graphs = origins is None
        return table.rank, send_id, None if origins is None else (self.id, origins)


Linking = Context | Unlinked | None  # what a message does with tensors that require grad


class _RecordingState(threading.local):
    context: Context | None = None


recording = _RecordingState()  # the context of the calls that this thread makes


def refuse_context(what: str) -> None:
    """Raise if this thread is in an autograd context, since no gradient can flow through `what`."""
    if recording.context is not None and not recording.context.ended:
        raise MpirpcError(f"an autograd context cannot follow {what}: start it outside the context")


class Contexts:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.live: dict[int, Context] = {}
        self.sends: dict[int, torch.Tensor] = {}
        self.send_ids = itertools.count()
        self._ids = itertools.count(rank << _RANK_SHIFT)

    def new_id(self) -> int:
        return next(self._ids)

    def join(self, context_id: int) -> Context:
        context = self.live.get(context_id)
        return context or self.live.setdefault(context_id, Context(context_id, self))

    def find(self, context_id: int) -> Context:
        context = self.live.get(context_id)
        if context is None:
            raise MpirpcError(
                f"rank {self.rank}: Could not find autograd context with id: {context_id}. Use an "
                "id inside its own `with autograd.context()` block, on a rank that it reached."
            )
        return context

    def end(self, context_id: int) -> Context | None:
        """Take a context out of use. The caller then passes it to `clear`."""
        context = self.live.pop(context_id, None)
        if context is not None:
            context.ended = True
        return context

    def clear(self, context: Context) -> None:
        """Free an ended context's graphs, which can run users' finalizers."""
        for send_id in context.send_ids:
            self.sends.pop(send_id, None)
        for backward_pass in list(context.passes.values()):
            backward_pass.abort("its autograd context has ended")
        context.gradients = {}
        context.deliveries.clear()

    def begun_by(self, rank: int) -> list[int]:
        return [context_id for context_id in list(self.live) if context_id >> _RANK_SHIFT == rank]
