"""Sends one call to several actors, so that it reaches all of them or none, in one order.

The members of a group may meet in a collective inside the call. If only some of them got the call,
or if they got two calls in different orders, they would hang or mix up their data. So every copy is
pickled, and has credit, before the first is sent. `_lock` is then held while all are sent, which
orders the calls of this worker's threads.

Once a group has been sent to another worker, the members also vote on each call's place, by the
rules of `_protocol/group_order.py`. They vote on a large call in any case, since one of them may
have no memory for it. `_lock` guards the tally of votes, and each `GroupHistory`.
"""

from __future__ import annotations

import marshal
import threading
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any

from mpirpc._process.interrupts import atomic_or_fatal, uninterruptible
from mpirpc._protocol import wire
from mpirpc._protocol.group_order import Announcement, Tally
from mpirpc._protocol.wire import Message
from mpirpc._text import name_of
from mpirpc.errors import DeadlineError
from mpirpc.rpc._calls.caller import Caller, SharedEncodings
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._grad.call_graphs import as_they_are_now
from mpirpc.rpc._handles.future import Args, Call, Kwargs
from mpirpc.rpc._handles.rref import Address
from mpirpc.rpc._serialization.parts import Encoded

_LARGE_BYTES = 1 << 20  # from this size on, a vote takes little time beside the transfer


class GroupHistory:
    """What a group and its slices must know of their past, so that calls keep one order.

    Pickling it gives the group a second driver, and ends the maker's early calls.
    """

    def __init__(self, maker: int, early_calls: Counter[int], lock: Any = None) -> None:
        self.maker = maker
        self.early_calls = early_calls  # by the id of a member's address
        self.is_shared = lock is None
        self._lock = lock  # that of the maker's `GroupCaller`; None in a copy

    @uninterruptible
    def __reduce__(self) -> Any:
        if not self.is_shared:
            with self._lock:
                self.is_shared = True
        return GroupHistory, (self.maker, self.early_calls)


class GroupCaller:
    def __init__(self, endpoint: Endpoint, caller: Caller, lost: Container[int]) -> None:
        self._endpoint, self._caller, self._lost = endpoint, caller, lost
        self.on_broken = caller.on_broken
        self._lock = threading.RLock()
        self._tally = Tally()

    def new_history(self) -> GroupHistory:
        """Return the history of a group that this worker is making."""
        return GroupHistory(self._caller.rank, Counter(), self._lock)

    def call(
        self,
        history: GroupHistory | None,
        addresses: Sequence[Address],
        function: object,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        *,
        creates: bool = False,
        closes: bool = False,
        borrowed: SharedEncodings | None = None,
    ) -> list[Any]:
        """Call each actor. Return a future for each, or with `creates` an RRef for each.

        The arguments are copied, unless `borrowed` is given. It then gets their encodings, which
        the caller must seal if it is interrupted. A call that `closes` its actors needs no credit.
        """
        copy, shared = borrowed is None, {} if borrowed is None else borrowed
        calls = [self._caller.new_call(it._owner, function, timeout, it) for it in addresses]
        encodings = [self._caller.encode(call, args, kwargs, copy, shared) for call in calls]
        for call in calls:
            if call.inputs:
                call.inputs = () if creates else as_they_are_now(call.inputs)
            if closes:
                call.flags |= wire.CLOSES
        made = self._send(history if len(calls) > 1 else None, calls, encodings, creates)
        if isinstance(made, Call):
            raise DeadlineError(
                f"RPC ran for more than its timeout of {made.timeout:g} s: {name_of(function)} was "
                f"sent to no member of the group, since {self._caller.workers.label(made.to)} has "
                "too many calls that have yet to start (max_calls_in_flight in Options)"
            )
        return made

    @atomic_or_fatal
    def _send(
        self,
        history: GroupHistory | None,
        calls: list[Call],
        encodings: list[Encoded],
        creates: bool,
    ) -> list[Any] | Call:
        """Send every call, and return their futures or RRefs.

        If one times out waiting for credit, send none and return that call. An exception cannot say
        so, since any that leaves this critical section ends RPC.
        """
        window = self._caller.window
        for call in calls:
            if not (call.depth or call.flags & wire.CLOSES or window.await_credit(call)):
                return call
        launch: Any = self._caller.create if creates else self._caller.launch
        with self._lock:
            if history is not None:
                self._join(history, calls)
            return [
                launch(call, encoded, may_wait=False)
                for call, encoded in zip(calls, encodings, strict=True)
            ]

    def _join(self, history: GroupHistory, calls: list[Call]) -> None:
        """Mark these calls as one call of a group, and give each a ticket if there is a vote."""
        number = None
        if history.is_shared or calls[0].size >= _LARGE_BYTES:
            alive = {call.address._id: call.to for call in calls if call.to not in self._lost}
            number = self._tally.open(alive)
        for call in calls:
            call.flags |= wire.IN_GROUP
            if history.is_shared:
                call.label = (number, history.maker, history.early_calls[call.address._id])
            else:
                call.label = None if number is None else (number, history.maker, 0)
                history.early_calls[call.address._id] += 1

    def on_vote(self, message: Message) -> None:
        vote = marshal.loads(message.body)
        with self._lock:
            self._announce(self._tally.count(message.call_id, message.source, vote))

    def lose(self, rank: int) -> None:
        with self._lock:
            self._announce(self._tally.lose(rank))

    def _announce(self, announcements: Iterable[Announcement]) -> None:
        for number, workers, verdict in announcements:
            body = marshal.dumps(verdict)
            for worker in workers:
                self._endpoint.post(worker, wire.VERDICT, number, body)
