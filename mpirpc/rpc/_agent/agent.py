"""The agent: all that one `init_rpc` makes on this rank, and the way to find the current one.

It builds the parts of RPC and connects them. It then does two jobs. `_receive` passes each message
that the channel has received to the *receive callback* for its kind. `keep_house` acts on
deadlines, lost workers and dropped RRefs.

A receive callback runs under the scheduler's poll lock, on whichever thread is polling, which may
be a user's thread that holds locks of its own. So it must not wait, unpickle, or run users' code.
It only updates counts, queues work, wakes threads and sends.

The agent has no lock of its own. Losses are reported from any thread, through a deque.
"""

from __future__ import annotations

import marshal
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import ClassVar

from mpirpc import _accelerate
from mpirpc._mpi.transfer.large_message import LargeMessage
from mpirpc._protocol import wire
from mpirpc._protocol.wire import Message
from mpirpc.errors import WorkerLostError
from mpirpc.rpc._agent.shutdown import Shutdown
from mpirpc.rpc._agent.status import Status
from mpirpc.rpc._calls.callee import Callee
from mpirpc.rpc._calls.caller import Caller
from mpirpc.rpc._calls.endpoint import Endpoint, Topology
from mpirpc.rpc._calls.follow_ups import FollowUps
from mpirpc.rpc._calls.group_caller import GroupCaller
from mpirpc.rpc._calls.pending import Pending
from mpirpc.rpc._handles import rref
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._options import Options
from mpirpc.rpc._shared import SharedValues
from mpirpc.rpc._slots import Slots
from mpirpc.rpc._threads.lifetime import Lifetime, not_running
from mpirpc.rpc._threads.scheduler import Scheduler

_COLLECTION_SECONDS = 0.005  # dropped RRefs are gathered for this long, and released in a batch


class Agent:
    last: ClassVar[Agent | None] = None  # of the latest `init_rpc`, even if that has ended

    def __init__(self, topology: Topology, options: Options) -> None:
        self.workers = workers = topology.workers
        self.lifetime = Lifetime()
        self.scheduler = Scheduler(
            self.lifetime,
            topology.bells,
            slots=options.num_worker_threads,
            max_waiting=options.max_waiting_handlers,
            label=workers.label(workers.me.id),
        )
        self.endpoint = endpoint = Endpoint(topology, options, self.lifetime, self.scheduler)
        self.pending = Pending(endpoint, on_timeout=lambda call: self.status.timed_out(call))
        self.caller = Caller(endpoint, self.pending, options)
        self.callee = Callee(endpoint, options.max_nesting_depth)
        self.shared = self.caller.shared = SharedValues(endpoint, self.caller, options)
        self._follow_ups = FollowUps(endpoint, self.callee)
        self.group_caller = GroupCaller(endpoint, self.caller, self.pending.lost)
        self.status: Status = Status(endpoint, self.pending, self.callee)
        slots = Slots(endpoint, self.callee, self.status.running)
        # Messages from each rank, for shutdown.
        self._received: defaultdict[int, int] = defaultdict(int)
        # Each lost rank and the reason, until handled.
        self._losses: deque[tuple[int, str]] = deque()
        self._collect_at = 0.0
        self.shutdown = Shutdown(
            endpoint,
            self.pending,
            self.caller,
            self.status,
            received=self._received,
            on_lost=self._losses.append,
        )
        self.receive_callbacks: dict[int, Callable[[Message], object]] = {
            **dict.fromkeys(wire.REQUESTS, self.callee.on_request),
            **dict.fromkeys(wire.ANSWERS, self.pending.on_answer),
            wire.CREDIT: self.caller.on_credit,
            wire.CANCEL: self._follow_ups.on_cancel,
            wire.HOLD: self._follow_ups.on_hold,
            wire.RESUME: self._follow_ups.on_resume,
            wire.OVERDUE: self._follow_ups.on_overdue,
            wire.TAKEN: self._follow_ups.on_taken,
            wire.TELL_TASK: slots.on_tell,
            wire.STOP_TASK: slots.on_stop,
            wire.CLOSE_SLOT: slots.on_close,
            wire.JOINED: self.callee.nccl.on_joined,
            wire.STATE: self.pending.on_state,
            wire.ITEM: self.pending.on_item,
            wire.VOTE: self.group_caller.on_vote,
            wire.VERDICT: self.callee.groups.on_verdict,
            wire.ASK_VERDICTS: self.callee.groups.on_ask_verdicts,
            wire.OLD_VERDICTS: self.callee.groups.on_old_verdicts,
            wire.ABANDON: self.shutdown.on_abandon,
            wire.RELEASE: self._on_release,
            wire.CONTEXT_END: endpoint.on_context_end,
            wire.DELIVERY: endpoint.on_delivery,
            wire.WAVE: self.shutdown.on_wave,
            wire.LEAVE: self._on_leave,
        }
        endpoint.channel.deliver = self._receive
        # Bound once, since these are used for every message or poll.
        self._collectives = self.callee.nccl.holds
        self.poll: Callable[[int], bool] = endpoint.channel.poll
        self.handle: Callable[..., None] = self.callee.handle
        self.complete: Callable[..., None] = self.pending.complete
        self.wants_polling: Callable[[float], bool] = endpoint.channel.wants_polling

    @staticmethod
    def current() -> Agent:
        """Return the agent that is running, or raise an error that says why there is none."""
        last = Agent.last
        if last is None or last.lifetime.is_over:
            raise not_running(last.lifetime if last else None)
        return last

    def make_current(self) -> None:
        Agent.last, rref.last_host = self, self.caller

    def start(self) -> None:
        team, order = self.endpoint.team, self.endpoint.order
        team.reporter = self.status.records
        self.scheduler.start(self)
        team.on_lost(lambda rank, why: self._losses.append((order.index(rank), why)))

    def _receive(self, source: int, data: bytes | bytearray, large: LargeMessage | None) -> None:
        message = Message(source, data)
        if large is not None:
            if (body := large.take_body()) is not None:
                message.body = body
            message.buffers, message.is_intact = large.storages, large.flow.is_intact
            if large.is_missing:
                message.is_intact = False
                message.missing_bytes, message.shortage = large.size, large.shortage
        if carried := message.envelope.rrefs:
            message.rrefs = handles = []
            for rref_id, owner in carried:
                owned = self.endpoint.rrefs.receive(rref_id, owner, source)
                handles.append(rref.make_handle(self.caller, rref_id, owner, owned))
        self.receive_callbacks[kind := message.kind](message)
        if kind not in wire.UNCOUNTED:
            # Count the message only after its work is queued. Otherwise shutdown could see balanced
            # counts and an idle rank, with that work still to come.
            self._received[source] += 1

    def _on_release(self, message: Message) -> None:
        self.endpoint.rrefs.released(marshal.loads(message.body))
        # Do not wait for housekeeping if many releases have piled up. But that is worth waking a
        # thread for only on a rank that owns values, and so has memory to free.
        if self.endpoint.rrefs.has_much_garbage and self.endpoint.rrefs.counts.owned:
            self.scheduler.urgent.append((self._release_rrefs, None))

    def _on_leave(self, message: Message) -> None:
        self._losses.append((message.source, marshal.loads(message.body)))

    def quiet_until(self) -> float:
        if self.endpoint.channel.is_busy:
            return 0.0
        deadline = self.pending.next_deadline
        return min(deadline, self._collect_at) if self.endpoint.rrefs.has_garbage else deadline

    def needs_housekeeping(self, now: float) -> bool:
        rrefs = self.endpoint.rrefs
        if rrefs.has_garbage and (now > self._collect_at or rrefs.has_much_garbage):
            self._collect_at = now + _COLLECTION_SECONDS
            return True
        if self._collectives and self.callee.nccl.is_pruning_due(now):
            return True
        return bool(self._losses) or self.pending.next_deadline <= now

    def keep_house(self, _: None) -> None:
        if self._losses or self.pending.next_deadline <= time.monotonic():
            self.scheduler.drain()  # an answer that has arrived already must not count as late
        while self._losses:
            self._lose(*self._losses.popleft())
        self.pending.expire()
        if self._collectives:
            self.callee.nccl.prune()
        self._release_rrefs(None)

    def _release_rrefs(self, _: None) -> None:
        # A RELEASE would change the counts, and so spoil the wave that is about to end the job.
        if not self.shutdown.is_confirming:
            self.endpoint.release_rrefs()

    def _lose(self, rank: int, reason: str) -> None:
        """Fail everything that depends on a worker that has died or left."""
        if rank in self.pending.lost:
            return
        self.endpoint.channel.lose(rank)
        self.pending.lost[rank] = reason
        self._follow_ups.lose(rank)
        self.group_caller.lose(rank)
        never_made = f"{self.workers.label(rank)} {reason}, so the value of its RRef is never made"
        self.endpoint.rrefs.lose(rank, Failure.own(WorkerLostError, never_made))
        for work in self.endpoint.background_work.copy():
            work.lose(rank)
        for call in self.pending.calls.copy().values():
            if call.to == rank:
                self.pending.abandon(call)
        for context_id in self.endpoint.contexts.begun_by(rank):
            self.endpoint.end_context(context_id)
        self.caller.stop_calling([rank])
        self.shutdown.lose(rank)

    def on_failure(self) -> None:
        self.shutdown.close(is_quiet=False)


def is_running() -> bool:
    return Agent.last is not None and not Agent.last.lifetime.is_over


def _close_in_child() -> None:
    """In a forked child, mark RPC as ended without touching MPI, which belongs to the parent."""
    if (last := Agent.last) is not None:
        last.lifetime.is_over = last.shutdown.is_closed = True


os.register_at_fork(after_in_child=_close_in_child)


_accelerate.is_rpc_running = is_running
