"""Holds the calls of actor groups on a member's worker, until the members agree on their order.

`_protocol/group_order.py` has the rules, and `group_caller.py` is the driver's side.

A driver can be lost after it has told only some members the verdict on a call, and those may have
run the call already. So a worker that still lacks a verdict from a lost driver asks all workers for
the verdicts that they have had from it. A worker that is asked accepts no more from that driver, so
all who ask get the same answers. A call on which nobody has had a verdict runs on no member.

`_lock` guards everything here. Apart from `lose`, the methods are receive callbacks.
"""

from __future__ import annotations

import functools
import marshal
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import NoReturn

from mpirpc._protocol import group_order, wire
from mpirpc._protocol.group_order import Held, MemberOrder, Refusal, Ticket, Verdict
from mpirpc._protocol.wire import Message
from mpirpc.errors import LimitError, WorkerLostError
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._calls.request import Mailbox, Request

# How many of a driver's latest verdicts are remembered. Another member can lack only those on calls
# that it has yet to start, and `max_calls_in_flight` allows half as many of those by default.
_REMEMBERED = 8192


class GroupCallee:
    def __init__(self, endpoint: Endpoint, queue: Callable[[Request], None]) -> None:
        self._endpoint, self._queue = endpoint, queue
        self._lock = threading.RLock()
        self.holding: set[Mailbox] = set()  # the actors for which some call is held
        # The calls that wait for a verdict, by their driver and the number of their ticket.
        self._undecided: defaultdict[int, dict[int, list[Held[Request]]]] = defaultdict(dict)
        self._verdicts: defaultdict[int, OrderedDict[int, Verdict]] = defaultdict(OrderedDict)
        self._lost: set[int] = set()
        self._asked: dict[int, set[int]] = {}  # by lost driver, the workers that have yet to answer

    def on_request(self, request: Request, message: Message) -> None:
        """Take a group's call, or any call to an actor that is `holding`."""
        mailbox, driver = request.mailbox, request.source
        assert mailbox is not None
        held = Held(request, driver, is_for_group=bool(request.flags & wire.IN_GROUP))
        if isinstance(ticket := message.envelope.label, tuple):
            held.ticket = Ticket(*ticket)
        if message.missing_bytes and held.ticket is not None:
            held.refusal = (group_order.NO_MEMORY, self._endpoint.rank)
        with self._lock:
            if mailbox.order is None:
                mailbox.order = MemberOrder(self._endpoint.rank, self._lost)
            mailbox.order.add(held)
            if held.ticket is not None and driver in self._lost:
                mailbox.order.decide(held, (0, (group_order.DRIVER_LOST, driver)))
            elif held.ticket is not None:
                self._undecided[driver].setdefault(held.ticket.number, []).append(held)
            self._advance(mailbox)

    def _advance(self, mailbox: Mailbox) -> None:
        """Queue the calls whose place is certain, and send the votes that are due."""
        assert mailbox.order is not None
        for held in mailbox.order.release():
            if held.refusal is not None and not held.call.flags & wire.CLOSES:
                held.call.function = "a group's method"
                held.call.resume = functools.partial(self._refuse, held.refusal)
            self._queue(held.call)
        for held in mailbox.order.vote():
            assert held.ticket is not None
            vote = marshal.dumps((held.time, held.refusal))
            self._endpoint.post(held.driver, wire.VOTE, held.ticket.number, vote)
        # Only now, or a call that arrives on another thread could pass those just released.
        if mailbox.order.held:
            self.holding.add(mailbox)
        else:
            self.holding.discard(mailbox)

    def _refuse(self, refusal: Refusal) -> NoReturn:
        reason, worker = refusal[0], self._endpoint.workers.label(refusal[1])
        refused = "no member of the group has run this call, since"
        if reason == group_order.NO_MEMORY:
            raise LimitError(f"{refused} {worker} has no memory for its arguments")
        if reason == group_order.DRIVER_LOST:
            raise WorkerLostError(f"{refused} {worker} was lost while it was sending it")
        raise WorkerLostError(
            f"{refused} the member on {worker} lacks an earlier call, whose sender was lost. The "
            "members may be out of step for good, so make a new group."
        )

    def on_verdict(self, message: Message) -> None:
        driver, verdict = message.source, marshal.loads(message.body)
        with self._lock:
            if driver in self._lost:
                return
            remembered = self._verdicts[driver]
            remembered[message.call_id] = verdict
            if len(remembered) > _REMEMBERED:
                remembered.popitem(last=False)
            self._decide(driver, message.call_id, verdict)

    def _decide(self, driver: int, number: int, verdict: Verdict) -> None:
        for held in self._undecided[driver].pop(number, ()):
            mailbox = held.call.mailbox
            assert mailbox is not None and mailbox.order is not None
            mailbox.order.decide(held, verdict)
            self._advance(mailbox)

    def lose(self, rank: int) -> None:
        """Accept no more verdicts from a worker, and ask the others for those that are missing."""
        with self._lock:
            if rank in self._lost:
                return
            self._lost.add(rank)
            if self._undecided[rank]:
                others = {worker.id for worker in self._endpoint.workers.all} - self._lost
                self._asked[rank] = others
                for worker in others:
                    self._endpoint.post(worker, wire.ASK_VERDICTS, rank)
            for driver in [*self._asked]:
                self._cross_off(driver, rank)
            for mailbox in [*self.holding]:
                self._advance(mailbox)

    def on_ask_verdicts(self, message: Message) -> None:
        with self._lock:
            self.lose(driver := message.call_id)
            verdicts = marshal.dumps(dict(self._verdicts[driver]))
            self._endpoint.send(message.source, wire.OLD_VERDICTS, driver, verdicts, None)

    def on_old_verdicts(self, message: Message) -> None:
        driver = message.call_id
        with self._lock:
            for number, verdict in marshal.loads(message.body).items():
                self._decide(driver, number, verdict)
            self._cross_off(driver, message.source)

    def _cross_off(self, driver: int, worker: int) -> None:
        """Wait no longer for a worker's answer. After the last, refuse what is still undecided."""
        if (workers := self._asked.get(driver)) is None:
            return
        workers.discard(worker)
        if not workers:
            del self._asked[driver]
            for number in [*self._undecided[driver]]:
                self._decide(driver, number, (0, (group_order.DRIVER_LOST, driver)))
