"""Sends one call to several mailboxes, so that all of them see such calls in one order.

The call is pickled, and there is credit for it everywhere, before any is sent: it reaches all or
none. `_lock` is held while they are sent.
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
from mpirpc.rpc._handles.rref import RRef
from mpirpc.rpc._serialization.codec import Encoded


class GroupCaller:
    def __init__(self, caller: Caller) -> None:
        self._caller, self.on_broken = caller, caller.on_broken
        self._lock = threading.RLock()

    def call(
        self,
        addresses: Sequence[RRef[Any]],
        function: object,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        *,
        copy: bool = True,
        creates: bool = False,
        shared: SharedEncodings | None = None,
    ) -> list[Any]:
        """Returns futures, or RRefs if it `creates`."""
        shared = {} if shared is None else shared
        calls = [self._caller.new_call(it._owner, function, timeout, it) for it in addresses]
        encodings = [self._caller.encode(call, args, kwargs, copy, shared) for call in calls]
        for call in calls if creates and len(calls) > 1 else ():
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
        """Or else returns the call whose time ran out."""
        window = self._caller.window
        for call in calls:
            if not (call.depth or window.await_credit(call)):
                return call
        launch: Any = self._caller.create if creates else self._caller.launch
        with self._lock:
            return [launch(*each, False) for each in zip(calls, encodings, strict=True)]
