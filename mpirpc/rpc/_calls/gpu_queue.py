"""Holds each message whose tensors a GPU has yet to finish, and lets unrelated messages pass it.

The obvious way is to keep all messages to a worker in order. But a stream may wait for an NCCL
collective, which waits for that very worker, which first needs an answer that is stuck behind the
message. So a message waits only for the earlier ones with which it shares a *subject*:

- The messages of one call stay in order: a request and its follow-ups, or items and an answer.
- Requests that name the same RRef or actor, or belong to the same autograd context, stay in order.
- All calls to a worker that has one thread for handlers stay in order.
- The messages of groups, of executors' slots, and notices stay in order among themselves.

A few rare messages say that nothing earlier is still to come. These wait for every earlier message.

`_lock` guards the queues. It is reentrant, since a finalizer may send in the middle of a send.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from mpirpc._protocol import wire
from mpirpc._protocol.status import HeldForGpu
from mpirpc._protocol.wire import Message
from mpirpc.rpc._serialization.gpu_payload import GpuPayload
from mpirpc.rpc._threads.lifetime import BackgroundWork
from mpirpc.rpc._workers import Directory

_FOLLOW_UPS = frozenset((wire.CANCEL, wire.HOLD, wire.RESUME, wire.OVERDUE, wire.TAKEN))
_REPLIES = wire.ANSWERS | {wire.ITEM, wire.STATE}
_OF_CONTEXT = frozenset((wire.DELIVERY, wire.CONTEXT_END))
_UNORDERED = frozenset((wire.CREDIT, wire.JOINED))
_AFTER_ALL = frozenset((wire.RELEASE, wire.ASK_CREDIT))


class Outgoing(NamedTuple):
    """A message that has not been given to the channel."""

    head: bytes
    has_body: bool  # false for a bare reply of a slot
    payload: GpuPayload | None
    rrefs: list[int] | None  # the ids of the RRefs that it carries
    send: Callable[[], object]


class _Entry(NamedTuple):
    message: Outgoing
    subjects: frozenset[Hashable]
    is_after_all: bool
    since: float


class GpuQueue(BackgroundWork):
    """`serial` has the workers with one thread, and `on_unsent` gets a dropped message's RRefs."""

    def __init__(
        self, workers: Directory, serial: frozenset[int], on_unsent: Callable[[list[int]], object]
    ) -> None:
        self.held: dict[int, list[_Entry]] = {}  # by receiver; no list is empty
        self._workers, self._serial, self._on_unsent = workers, serial, on_unsent
        self._lock = threading.RLock()
        self._is_advancing = False
        self._lost: set[int] = set()

    def add(self, to: int, message: Outgoing) -> None:
        """Send a message now, or hold it until `advance` finds that its turn has come."""
        parsed = Message(to, message.head)
        subjects = frozenset(_subjects(parsed, to in self._serial))
        is_after_all = parsed.kind in _AFTER_ALL or _is_about_slot(parsed, message.has_body)
        with self._lock:
            if to in self._lost:
                self._drop(message)
                return
            entry = _Entry(message, subjects, is_after_all, time.monotonic())
            self.held.setdefault(to, []).append(entry)
            self.advance()

    def advance(self) -> None:
        """Send each message that is ready, and that waits for no earlier one."""
        with self._lock:
            if self._is_advancing:
                return
            self._is_advancing = True
            try:
                for to, entries in list(self.held.items()):
                    self._advance(entries)
                    if not entries:
                        del self.held[to]
            finally:
                self._is_advancing = False

    def _advance(self, entries: list[_Entry]) -> None:
        at, blocked = 0, set[Hashable]()
        while at < len(entries):
            message, subjects, is_after_all, _ = entries[at]
            is_turn = not (is_after_all and at) and blocked.isdisjoint(subjects)
            if is_turn and (message.payload is None or message.payload.is_ready()):
                message.send()
                del entries[at]  # only now, or another thread's message could pass this one
            else:
                blocked |= subjects
                at += 1

    def _drop(self, message: Outgoing) -> None:
        if message.rrefs:
            self._on_unsent(message.rrefs)

    @property
    def is_idle(self) -> bool:
        return not self.held

    def records(self) -> Iterator[HeldForGpu]:
        for to, entries in self.held.copy().items():
            for first in entries[:1]:
                seconds = time.monotonic() - first.since
                yield HeldForGpu(self._workers.label(to), len(entries), seconds)

    def lose(self, rank: int) -> None:
        with self._lock:
            self._lost.add(rank)
            for entry in self.held.pop(rank, ()):
                self._drop(entry.message)

    def stop(self) -> None:
        for rank in self.held.copy():
            self.lose(rank)


def _subjects(message: Message, is_for_one_thread: bool) -> Iterator[Hashable]:
    kind, envelope = message.kind, message.envelope
    if kind in _REPLIES:
        yield "their call", message.call_id
    elif kind in _OF_CONTEXT:
        yield "context", message.call_id
    elif kind in wire.REQUESTS:
        yield "our call", message.call_id
        yield from (("rref", rref_id) for rref_id, _ in envelope.rrefs)
        if envelope.creates is not None:
            yield "rref", envelope.creates
        if envelope.context is not None:
            yield "context", envelope.context
        if kind == wire.CALL and is_for_one_thread:
            yield "the one thread"
        if kind == wire.NOTICE or envelope.label is not None:
            yield "control"
    elif kind in _FOLLOW_UPS:
        yield "our call", message.call_id
    elif kind not in _UNORDERED and kind not in _AFTER_ALL:
        yield "control"


def _is_about_slot(message: Message, has_body: bool) -> bool:
    """Whether this tells an executor of its slot's end, which must follow that slot's results."""
    is_flagged = bool(message.flags & (wire.SLOT_GONE | wire.NEVER_RAN))
    return message.kind in wire.ANSWERS and (is_flagged or not has_body)
