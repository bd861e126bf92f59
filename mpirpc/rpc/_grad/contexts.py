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

from mpirpc.errors import MpirpcError
from mpirpc.rpc._grad.constants import Unlinked
from mpirpc.rpc._grad.nodes import Send
from mpirpc.rpc._grad.passes import BackwardPass

_RANK_SHIFT = 48


class Context:
    def __init__(self, context_id: int, table: Contexts) -> None:
        self.id = context_id
        self.ended = False
        self.opened_on: int | None = None  # the thread whose `with` block this is
        self.called: set[int] = set()
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}
        self.passes: dict[Hashable, BackwardPass] = {}
        self.send_ids: list[int] = []
        self._table = table

    def record_send(self, tensor: torch.Tensor) -> tuple[int, int]:
        """Remember where this tensor's gradient goes. Returns how the receiver names the place."""
        table = self._table
        send_id = next(table.send_ids)
        self.send_ids.append(send_id)
        if torch.is_grad_enabled():
            table.sends[send_id] = Send.apply(tensor, send_id)
        else:
            with torch.inference_mode(False), torch.enable_grad():
                table.sends[send_id] = Send.apply(tensor, send_id)
        if self.ended:
            table.sends.pop(send_id, None)
        return table.rank, send_id


Linking = Context | Unlinked | None  # what a message does with tensors that require grad


class _Local(threading.local):
    context: Context | None = None


recording = _Local()  # the context of the calls that this thread makes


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

    def begun_by(self, rank: int) -> list[int]:
        return [context_id for context_id in list(self.live) if context_id >> _RANK_SHIFT == rank]
