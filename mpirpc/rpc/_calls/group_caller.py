"""Sends one call to several actors, so that it reaches all of them or none, in one order.

The members of a group may meet in a collective inside the call. If only some of them got the call,
or if they got two threads' calls in different orders, they would hang or mix up their data. So
every copy is pickled, and has credit, before the first is sent. `_lock` is then held while all are
sent.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from mpirpc._process.interrupts import atomic_or_fatal
from mpirpc._protocol import wire
from mpirpc._text import name_of
from mpirpc.errors import DeadlineError
from mpirpc.rpc._calls.caller import Caller, SharedEncodings
from mpirpc.rpc._handles.future import Args, Call, Kwargs
from mpirpc.rpc._handles.rref import Address
from mpirpc.rpc._serialization.codec import Encoded


class GroupCaller:
    def __init__(self, caller: Caller) -> None:
        self._caller, self.on_broken = caller, caller.on_broken
        self._lock = threading.RLock()

    def call(
        self,
        addresses: Sequence[Address],
        function: object,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        *,
        copy: bool = True,
        creates: bool = False,
        shared: SharedEncodings | None = None,
    ) -> list[Any]:
        """Call each actor. Return a future for each, or with `creates` an RRef for each."""
        shared = {} if shared is None else shared
        calls = [self._caller.new_call(it._owner, function, timeout, it) for it in addresses]
        encodings = [self._caller.encode(call, args, kwargs, copy, shared) for call in calls]
        if creates and len(calls) > 1:
            for call in calls:
                call.flags |= wire.IN_GROUP
        made = self._send(calls, encodings, creates)
        if isinstance(made, Call):
            raise DeadlineError(
                f"RPC ran for more than its timeout of {made.timeout:g} s: {name_of(function)} was "
                f"sent to no member of the group, since {self._caller.workers.label(made.to)} has "
                "too many calls that have yet to start (max_calls_in_flight in Options)"
            )
        return made

    @atomic_or_fatal
    def _send(self, calls: list[Call], encodings: list[Encoded], creates: bool) -> list[Any] | Call:
        """Send every call, and return their futures or RRefs.

        If one times out waiting for credit, send none and return that call. An exception cannot say
        so, since any that leaves this critical section ends RPC.
        """
        window = self._caller.window
        for call in calls:
            if not (call.depth or window.await_credit(call)):
                return call
        launch: Any = self._caller.create if creates else self._caller.launch
        with self._lock:
            return [
                launch(call, encoded, may_wait=False)
                for call, encoded in zip(calls, encodings, strict=True)
            ]
