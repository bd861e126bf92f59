"""The agent owns all of a rank's RPC state. This part routes what arrives, and does the chores.

`poll` runs under the scheduler's poll lock. It only queues: no user's code runs in it.
"""

from __future__ import annotations

import marshal
import time
from collections import Counter, deque

from mpirpc._protocol import wire
from mpirpc._protocol.wire import Message
from mpirpc.rpc._agent.shutdown import Shutdown
from mpirpc.rpc._agent.status import Reports
from mpirpc.rpc._calls.callee import Request, Server
from mpirpc.rpc._calls.caller import Caller
from mpirpc.rpc._calls.endpoint import Place
from mpirpc.rpc._options import Options
from mpirpc.rpc._threads.scheduler import Scheduler

_COLLECTION_SECONDS = 0.005  # releases go in batches

_now = time.monotonic


class Agent(Caller):
    def __init__(self, place: Place, options: Options) -> None:
        super().__init__(place, options)
        self.scheduler = Scheduler(self, options.num_worker_threads)
        self.server = Server(self, options.max_nesting_depth)
        self.shutdown = Shutdown(self)
        self.reports = Reports(self)
        self.handle = self.server.handle
        self.hurried = self.transport.hurried
        self.received: Counter[int] = Counter()
        self._losses: deque[tuple[int, str]] = deque()
        self._collect_at = 0.0

    def start(self) -> None:
        self.team.reporter = self.reports.lines
        self.team.on_lost(lambda rank, why: self._losses.append((self.order.index(rank), why)))
        self.scheduler.start()

    def poll(self) -> bool:
        arrival = self.transport.poll()
        if arrival is None:
            return False
        message = Message(*arrival)
        kind = message.kind
        if kind <= wire.FETCH or kind == wire.NOTICE:
            self._requested(message)
        elif kind <= wire.FAILURE:
            self._answered(message)
        elif kind >= wire.WAVE:
            self._noticed(message)
            return True
        else:
            self._noticed(message)
        self.received[message.source] += 1  # only now, so that shutdown sees the work it brought
        return True

    def _answered(self, message: Message) -> None:
        call = self.pending.pop(message.call_id, None)
        if self.creating and self.creating.pop(message.call_id, None) is not None:
            if call is not None:
                self._settle(call, None)
        elif call is not None:
            self._settle(call, message)
        elif message.envelope.rrefs:  # too late; the handles die at once, which releases them
            self.handles(message)

    def _requested(self, message: Message) -> None:
        request, envelope = Request(message), message.envelope
        if envelope.context is not None:
            request.context = self.contexts.join(envelope.context)
        if envelope.creates is not None:
            request.cell = self.references.promise(envelope.creates, message.source)
        if message.kind != wire.CALL:
            self.scheduler.urgent.append((self.handle, request))
        elif message.depth:
            self.scheduler.nested.append(request)
        else:
            self.scheduler.fresh.append(request)

    def _noticed(self, message: Message) -> None:
        kind = message.kind
        if kind == wire.CREDIT:
            with self._lock:
                self._credit[message.source].started(message.call_id)
            self.wake_senders()
        elif kind == wire.PARCEL:
            if (parcel := self.parcels.pop(message.envelope.label, None)) is not None:
                parcel.message = message
                parcel.set()
        elif kind == wire.RELEASE:
            self.references.released(marshal.loads(message.body))
        elif kind == wire.CONTEXT_END:
            if context := self.contexts.end(message.call_id):
                self.scheduler.urgent.append((self.finish_context, context))
        elif kind == wire.WAVE:
            self.shutdown.hear(marshal.loads(message.body))
        elif kind == wire.LEAVE:
            self._losses.append((message.source, marshal.loads(message.body)))

    def has_chores(self, now: float) -> bool:
        if now > self._collect_at and self.references.has_garbage:
            self._collect_at = now + _COLLECTION_SECONDS
            return True
        return bool(self._losses) or self.deadlines.next() <= now

    def do_chores(self, _: None) -> None:
        if self._losses or self.deadlines.next() <= _now():
            self.scheduler.drain()  # an answer that is already here is not late
        while self._losses:
            self._lose(*self._losses.popleft())
        with self._lock:
            expired = self.deadlines.expire(_now())
        for call_id in expired:
            self._time_out(call_id)
        if not self.shutdown.is_confirming:
            releases, _freed = self.references.collect()
            for rank, rref_ids in releases.items():
                self.post(rank, wire.RELEASE, 0, marshal.dumps(rref_ids))

    def _lose(self, rank: int, reason: str) -> None:
        if rank in self.lost:
            return
        self.lost[rank] = reason
        self.transport.lose(rank)
        creations = [rref._creation for rref in list(self.creating.values())]
        for call in [*self.pending.copy().values(), *creations]:
            if call.to == rank:
                self.abandon(call.id)
        for context_id in self.contexts.begun_by(rank):
            self.end_context(context_id)
        self.wake_senders()
        self.shutdown.lose(rank)
