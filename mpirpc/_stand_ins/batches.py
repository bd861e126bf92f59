"""Sends the operations on stand-ins to their owners.

An operation normally runs before it returns. Queueing it would be quicker, but another rank may be
told to look at the weights in a way that we cannot see, such as by an MPI barrier. Only inside
`batched()`, as during an optimizer's step, do operations wait. They then go as one message for each
owner: at the end of the block, when a value is needed, or before any other call of that thread.

A batch belongs to one thread. Its lock is for another thread that needs one of its results.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from mpirpc import RRef
from mpirpc._process.interrupts import uninterruptible
from mpirpc._stand_ins import owner
from mpirpc._stand_ins.owner import Operation, Question
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import before_calls, call_each

_keys = itertools.count()


class Handle:
    """Names a tensor on its owner. `root` is the parameter or buffer whose memory it shares."""

    __slots__ = ("__weakref__", "key", "owner", "queue", "root", "rref")

    def __init__(self, rank: int, rref: RRef[Any] | None, root: RRef[Any] | None = None) -> None:
        self.key, self.owner, self.rref, self.root = next(_keys), rank, rref, root
        self.queue: _Queue | None = None  # until the operation that makes it has been sent

    def made(self) -> RRef[Any]:
        """Return the RRef, once the operation that makes the tensor has run."""
        if (queue := self.queue) is not None:
            queue.scope.send([self.owner])
        if self.rref is None:
            raise MpirpcError("this RemoteTensor has no value: an operation before it has failed")
        return self.rref


class _Queue:
    """The operations that wait for one owner."""

    def __init__(self, scope: _Scope) -> None:
        self.scope = scope
        self.operations: list[Operation] = []
        self.inputs: dict[int, RRef[Any]] = {}
        self.results: list[weakref.ref[Handle]] = []
        self.written: dict[int, RRef[Any]] = {}  # by the RRef's `id`

    def arguments(self, survivors: list[Handle], question: Question | None, has_turn: bool) -> Any:
        """Return the arguments for `owner.run`. A written RRef that is also an input goes once."""
        rrefs = [*self.inputs.values()]
        places, written = dict(zip(map(id, rrefs), itertools.count())), []
        for identity, rref in self.written.items():
            written.append(places.get(identity, len(rrefs)))
            if identity not in places:
                rrefs.append(rref)
        batch = self.operations, [*self.inputs], written, [each.key for each in survivors]
        return owner.packed(batch), rrefs, question, has_turn


class _Scope:
    """One thread's queues. `parameters` has, by owner, those that a step may write."""

    def __init__(self, parameters: Mapping[int, Sequence[RRef[Any]]]) -> None:
        self.lock = threading.RLock()
        self.queues: dict[int, _Queue] = {}
        self.parameters = parameters
        self.turns: dict[int, RRef[Any]] = {}  # by owner
        self.is_ending = False
        self.before_turns: Callable[[], object] = lambda: None

    def send(self, owners: Iterable[int], question: Question | None = None) -> Any:
        """Send these owners' queues, and wait. Return the first one's answer to the question."""
        with self.lock:
            sent: list[tuple[int, _Queue, list[Handle]]] = []  # each with its survivors
            for rank in owners:
                if (queue := self.queues.pop(rank, None)) is not None:
                    alive = filter(None, map(weakref.ref.__call__, queue.results))
                    sent.append((rank, queue, [*alive]))
            if not sent:
                return None
            try:
                if not self.is_ending:
                    self._begin_turns([rank for rank, queue, _ in sent if queue.written])
                calls = [
                    (rank, queue.arguments(survivors, question, rank in self.turns))
                    for rank, queue, survivors in sent
                ]
                replies = own_calls(owner.run, calls)
                for (_, _, survivors), reply in zip(sent, replies, strict=True):
                    for handle, rref in zip(survivors, reply[0] if reply else (), strict=True):
                        handle.rref = rref
            finally:
                for _, _, survivors in sent:
                    for handle in survivors:
                        handle.queue = None
            return replies[0] and replies[0][1]

    def _begin_turns(self, owners: list[int]) -> None:
        """A step that writes before its end keeps forward passes out until then."""
        new = [rank for rank in owners if rank in self.parameters and rank not in self.turns]
        if new:
            _as_own(self.before_turns)
            calls = [(rank, (self.parameters[rank],)) for rank in new]
            self.turns.update(zip(new, own_calls(owner.begin_turn, calls), strict=True))

    @uninterruptible
    def finish(self) -> None:
        """Send all that waits, and let forward passes in again."""
        self.is_ending = True
        try:
            self.send(list(self.queues))
        finally:
            self.is_ending, turns, self.turns = False, self.turns, {}
            if turns:
                own_calls(owner.end_turn, [(rank, (turn,)) for rank, turn in turns.items()])


class _ThreadState(threading.local):
    scope: _Scope | None = None
    is_own_call = False


_thread = _ThreadState()

epoch = 0  # rises whenever something that this package did not see may have changed an owner
# Each is called before any other call leaves this rank, and at the end of a batch.
before_other_calls: list[Callable[[], object]] = []


def _as_own(function: Callable[..., Any], *args: Any) -> Any:
    """Run a function whose calls send no queue first, and leave `epoch` as it is."""
    outer = _thread.is_own_call
    try:
        _thread.is_own_call = True
        with torch.set_grad_enabled(False):
            return function(*args)
    finally:
        _thread.is_own_call = outer


def own_calls(function: Callable[..., Any], calls: Sequence[tuple[int, Any]]) -> list[Any]:
    return _as_own(call_each, function, calls) if calls else []


def _before_call() -> None:
    global epoch
    if not _thread.is_own_call:
        for callback in before_other_calls:
            callback()
        if _thread.scope is not None:
            _thread.scope.finish()
        epoch += 1


def watch_calls() -> None:
    """Call this before a stand-in exists. Until then, calls need not pay for this package."""
    if _before_call not in before_calls:
        before_calls.append(_before_call)


def is_batched() -> bool:
    return _thread.scope is not None


@contextlib.contextmanager
def batched(parameters: Mapping[int, Sequence[RRef[Any]]] | None = None) -> Iterator[_Scope]:
    """Queue the block's operations. They run even if it raises, as they would have in one process.

    No forward pass sees only some of its writes to `parameters`, which are given by owner.
    """
    if _thread.scope is not None:
        yield _thread.scope
        return
    _thread.scope = scope = _Scope(parameters or {})
    try:
        yield scope
    finally:
        _end(scope)


@uninterruptible
def _end(scope: _Scope) -> None:
    try:
        for callback in before_other_calls:
            callback()
    finally:
        _thread.scope = None
        scope.finish()


def send_waiting(rank: int) -> None:
    if _thread.scope is not None:
        _thread.scope.send([rank])


def submit(
    operation: Operation,
    used: Sequence[Handle],
    written: Sequence[Handle] = (),
    made: Sequence[Handle] = (),
    question: Question | None = None,
) -> Any:
    """Run an operation on the owner of the tensors that it uses, or queue it. Return any answer."""
    scope, rank = _thread.scope or _Scope({}), used[0].owner
    for handle in used:
        if handle.rref is None and (handle.queue is None or handle.queue.scope is not scope):
            handle.made()
    with scope.lock:
        queue = scope.queues.get(rank) or scope.queues.setdefault(rank, _Queue(scope))
        for handle in used:
            if handle.rref is not None:
                queue.inputs[handle.key] = handle.rref
        for handle in written:
            if handle.root is not None:
                queue.written[id(handle.root)] = handle.root
        for handle in made:
            handle.queue = queue
            queue.results.append(weakref.ref(handle))
        queue.operations.append(operation)
        if question is not None or scope is not _thread.scope:
            return scope.send([rank], question)
    return None
