"""What a callee does on hearing that a caller has cancelled a call, has given up, or is lost.

Such a word follows its call on the same ordered channel, so a call that is unknown here is over.
These run as routes do, so they run no user's code.
"""

from __future__ import annotations

from mpirpc._protocol import wire
from mpirpc._protocol.wire import Message
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._calls.request import Request


class Inquiries:
    def __init__(self, endpoint: Endpoint, unanswered: dict[tuple[int, int], Request]) -> None:
        self._post, self._unanswered = endpoint.post, unanswered

    def on_cancel(self, message: Message) -> None:
        request = self._unanswered.get((message.source, message.call_id))
        is_dropped = request is not None and self._cancel(request)
        state = wire.DROPPED if is_dropped else wire.STARTED
        self._post(message.source, wire.STATE, message.call_id, state)

    def _cancel(self, request: Request) -> bool:
        """True if it will never start. It then stays in its queue only to return credit."""
        request.is_cancelled = True
        try:
            request.unread.pop()
        except IndexError:
            if request.follower is not None:
                request.follower.on_cancel()
            return False
        del self._unanswered[request.key]
        request.anchor = None
        return True

    def on_overdue(self, message: Message) -> None:
        request = self._unanswered.get((message.source, message.call_id))
        if request is not None:
            request.is_abandoned = True
        state = wire.WAITING if request is not None and request.unread else wire.STARTED
        self._post(message.source, wire.STATE, message.call_id, state)

    def on_taken(self, message: Message) -> None:
        request = self._unanswered.get((message.source, message.call_id))
        if request is not None and request.follower is not None:
            request.follower.on_taken(int.from_bytes(message.body, "little"))

    def lose(self, rank: int) -> None:
        for request in self._unanswered.copy().values():
            if request.source == rank:
                request.is_abandoned = True
                if request.follower is not None:
                    self._cancel(request)
