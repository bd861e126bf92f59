"""Keeps a call from waiting for an NCCL collective that waits for the call's own caller.

A collective is a kernel that holds the default stream until every member has joined it. Handlers
share that stream with the program. So a member that first needs a GPU value from this rank would
wait for ever.

The obvious cure is to give all handlers other streams. But handlers rely on the default stream for
their order: with the program's last step, and with each other when they share a lock. So a handler
leaves that stream only where it would deadlock there. A caller sends JOINED, with its counts of
collectives, ahead of a request. If it has not joined a collective, then its call comes *before*
that collective, in one of two ways:

    the call begins first        The collective is not queued until the handler has ended, and its
                                 autograd graph is gone, or until the caller has joined. A backward
                                 pass cannot go round, since it uses its forward pass's stream.
    the collective is queued     The handler takes a `Detour`: a stream that follows the default
                                 one only up to the collective. The default one then waits for it.

A detour ends if the handler reads an RRef's value that was made or written behind the collective,
or sends a tensor that the collective writes. `nccl_globals.py` does the same for globals. An actor
takes none once it has run a call behind the collective. Such calls really do depend on it.

None of this runs on a rank with no NCCL group. `_lock` guards `holds` and the visits.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Collection, Container, Sequence

import torch

from mpirpc._memory.gpu import collectives, streams
from mpirpc._memory.gpu.collectives import GroupKey, Queued, memory_of
from mpirpc._process.interrupts import atomic_or_fatal
from mpirpc._protocol import wire
from mpirpc._protocol.wire import Message
from mpirpc._text import log
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._calls.nccl_globals import GlobalTensors, LateTensors
from mpirpc.rpc._calls.request import Request
from mpirpc.rpc._grad.contexts import Context
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.lifetime import BackgroundWork

# A handler may itself wait for something that the program does only after the collective.
_LONGEST_DELAY = 5.0
_SECONDS_BETWEEN_LOOKS = 0.002  # whether a graph has been freed, which nothing announces
_SECONDS_BETWEEN_PRUNINGS = 0.1
_DETOUR_STREAMS = 8  # on each device; torch's pool has 32, and then gives out the same ones again


class _Hold:
    """A collective that is not known to have ended, and the calls that it has affected."""

    def __init__(self, queued: Queued, running: list[Request]) -> None:
        self.queued = queued
        self.overlapped = [request.key for request in running]  # they may have work behind it
        self.actors = weakref.WeakSet(it.mailbox for it in running if it.mailbox)  # so may these
        self.streams: list[torch.Stream] = []  # of its detours
        # The one for further detours. Once a handler has left it halfway, the default stream may
        # yet read memory that it has freed, so the next detour takes another.
        self.stream: torch.Stream | None = None


class _Visit:
    """A request while a thread runs it."""

    def __init__(self, request: Request) -> None:
        self.request, self.thread = request, threading.get_ident()
        self.hold: _Hold | None = None  # the collective that it goes round, if any
        self.detour: streams.Detour | None = None
        self.read: list[object] = []  # the values that it has read on its detour
        self.late = LateTensors(())  # in force during the visit, if there are any
        self.is_excused = False  # a collective has waited for it in vain, and no other will


class NcclOrder(BackgroundWork):
    def __init__(self, endpoint: Endpoint, unanswered: Container[tuple[int, int]]) -> None:
        self.holds: list[_Hold] = []  # oldest first
        self.on_broken = endpoint.on_broken
        self._endpoint, self._unanswered = endpoint, unanswered
        self._lock = threading.RLock()
        self._visits: set[_Visit] = set()
        # The graphs and contexts that handlers have built on the default stream, and for whom.
        self._graphs: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()
        self._joined: defaultdict[int, dict[GroupKey, int]] = defaultdict(dict)  # by worker
        self._told: dict[int, int] = {}  # by worker, `collectives.changes` at our last JOINED
        self._asked: list[tuple[int, GroupKey, int]] = []  # who waits for us to join what
        self._used_streams: set[torch.Stream] = set()
        self._news = Latch()  # set when a JOINED arrives or a visit ends
        self._prune_at = 0.0
        self._lost: set[int] = set()
        self._globals = GlobalTensors()
        endpoint.before_send = self._before_send
        endpoint.background_work.add(self)
        collectives.before_launch = self._before_launch

    def _job_rank(self, worker: int) -> int:
        return self._endpoint.team.job_ranks[self._endpoint.order[worker]]

    def _has_yet_to_join(self, worker: int, queued: Queued) -> bool:
        return (
            worker != self._endpoint.rank
            and self._job_rank(worker) in queued.group[1]
            and self._joined[worker].get(queued.group, 0) < queued.number
        )

    def _before_send(self, to: int, kind: int) -> None:
        if (detour := streams.this_thread.detour) is not None:
            detour.lead_default()  # since whatever the message causes must see that work
        if kind in wire.REQUESTS and self._told.get(to, 0) != collectives.changes:
            self._tell(to)

    @atomic_or_fatal
    def _tell(self, to: int, wanted: tuple[GroupKey, int] | None = None) -> None:
        """Send a worker our counts. With `wanted`, ask it to answer once it has joined that."""
        changes, rank = collectives.changes, self._job_rank(to)
        shared = {key: count for key, count in collectives.counts.copy().items() if rank in key[1]}
        if shared and to != self._endpoint.rank and not self._endpoint.lifetime.is_over:
            self._endpoint.post(to, wire.JOINED, 0, marshal.dumps((shared, wanted)))
        self._told[to] = changes

    def on_joined(self, message: Message) -> None:
        counts, wanted = marshal.loads(message.body)
        known = self._joined[message.source]
        for group, count in counts.items():
            known[group] = max(count, known.get(group, 0))
        self._news.set()
        if wanted is not None:
            self._asked.append((message.source, wanted[0], wanted[1]))
            self._answer_askers()

    def _answer_askers(self) -> None:
        """This takes no lock, since a receive callback calls it. A second answer does no harm."""
        for asked in self._asked.copy():
            worker, group, number = asked
            if collectives.counts.get(group, 0) >= number:
                self._tell(worker)
                with contextlib.suppress(ValueError):
                    self._asked.remove(asked)

    def _before_launch(self, queued: Queued) -> None:
        """Wait for the calls that come before a collective, and then record it."""
        streams.end_detour()
        self._answer_askers()
        asked: set[int] = set()
        deadline = time.monotonic() + _LONGEST_DELAY
        while not self._endpoint.lifetime.is_over:
            news = self._news = Latch()
            with self._lock:
                callers = self._callers_before(queued)
                if not callers or time.monotonic() > deadline:
                    self._excuse(callers)
                    self.prune()
                    queued.note_state(self._endpoint.rrefs.gpu_tensors() + self._globals.lately())
                    running = [it.request for it in self._visits if not self._is_on_detour(it)]
                    self.holds.append(_Hold(queued, running))
                    return
            for caller in callers - asked:
                self._tell(caller, (queued.group, queued.number))
            asked |= callers
            self._endpoint.scheduler.wait(news, time.monotonic() + _SECONDS_BETWEEN_LOOKS)

    @staticmethod
    def _is_on_detour(visit: _Visit) -> bool:
        return visit.detour is not None and not visit.detour.has_ended

    def _callers_before(self, queued: Queued) -> set[int]:
        """Return the members that have yet to join, and may need this rank's default stream."""
        me = threading.get_ident()
        callers = {
            visit.request.source
            for visit in self._visits
            if not (visit.is_excused or visit.thread == me or self._is_on_detour(visit))
        }
        for graph, sources in list(self._graphs.items()):
            if not (isinstance(graph, Context) and graph.ended):
                callers |= sources
        return {each for each in callers - self._lost if self._has_yet_to_join(each, queued)}

    def _excuse(self, callers: set[int]) -> None:
        """Have no later collective wait for what these workers have here now."""
        if not callers:
            return
        for visit in self._visits:
            visit.is_excused |= visit.request.source in callers
        for sources in list(self._graphs.values()):
            sources -= callers
        log.warning(
            "%s has held an NCCL collective back for %g s, since %s has not joined it and still "
            "has a call or an autograd graph here. Their GPU work now waits for the collective.",
            self._endpoint.label,
            _LONGEST_DELAY,
            self._endpoint.workers.label(min(callers)),
        )

    def note_graph(self, graph: object, request: Request) -> None:
        """Note a graph or a context in which this request's caller may yet run a backward pass."""
        if streams.this_thread.detour is None:
            with self._lock:
                self._graphs.setdefault(graph, set()).add(request.source)

    def begin(self, request: Request) -> _Visit:
        """Call this on the thread that is about to run a request. It may put that on a detour."""
        visit = _Visit(request)
        with self._lock:
            self.prune()
            late = (it for it in self.holds if self._has_yet_to_join(request.source, it.queued))
            if (hold := next(late, None)) is not None and self._may_go_round(hold, request):
                self._start_detour(visit, hold)
            self._note_actor(visit)
            self._visits.add(visit)
        if request.context is not None:
            self.note_graph(request.context, request)
        return visit

    def _may_go_round(self, hold: _Hold, request: Request) -> bool:
        mailbox, device = request.mailbox, hold.queued.device
        # A generator or a coroutine has earlier turns, which may be behind the collective.
        if request.resume is not None or (mailbox and (mailbox.has_loop or mailbox in hold.actors)):
            return False
        # So may an earlier call of the same caller that ran while the collective was being queued.
        if any(key[0] == request.source and key not in self._unanswered for key in hold.overlapped):
            return False
        return torch.accelerator.current_stream(device) == streams.default_streams()[device.index]

    def _start_detour(self, visit: _Visit, hold: _Hold) -> None:
        device = hold.queued.device
        if hold.stream is None:
            taken = {stream for each in self.holds for stream in each.streams}
            pool = (streams.own_stream(device, f"detour {n}") for n in range(_DETOUR_STREAMS))
            if (stream := next((each for each in pool if each not in taken), None)) is None:
                return
            hold.streams.append(stream)
            hold.stream = stream
            self._used_streams.add(stream)
        hold.queued.before.hold_stream(hold.stream)
        # Earlier detours may have written since that mark. Later ones wait for this collective.
        later = {each for it in self.holds[self.holds.index(hold) + 1 :] for each in it.streams}
        for earlier in self._used_streams - later - {hold.stream}:
            if earlier.device == device:
                streams.Mark(earlier).hold_stream(hold.stream)
        visit.hold, visit.late = hold, LateTensors(self._late_globals(hold))
        visit.detour = streams.Detour(
            hold.stream,
            may_read=functools.partial(self._may_read, visit),
            may_send=lambda it: self._may_send(hold, it) and not visit.late.are_among(it),
            on_cut_short=functools.partial(self._on_cut_short, visit),
        )
        if visit.late.addresses:
            visit.late.__enter__()

    def _late_globals(self, hold: _Hold) -> Collection[int]:
        for other in self._visits:  # its own writes are in order, and must not count as late
            if other.hold is hold and self._is_on_detour(other):
                return other.late.addresses
        tensors = (it for it in self._globals.now() if it.device == hold.queued.device)
        return {
            memory_of(each)
            for each in tensors
            if not (hold.queued.is_complete(each) and self._may_send(hold, [each]))
        }

    def _on_cut_short(self, visit: _Visit) -> None:
        with self._lock:
            self._note_actor(visit)
            if visit.hold is not None and visit.request.began:  # a fetch has allocated nothing
                visit.hold.stream = None

    def _from(self, hold: _Hold | None) -> list[_Hold]:
        """Return this collective and the later ones, or all if it has ended or is None."""
        return self.holds[self.holds.index(hold) :] if hold in self.holds else self.holds

    def _may_read(self, visit: _Visit, value: object) -> bool:
        """Return whether a value is complete on a visit's detour."""
        hold = visit.hold
        assert hold is not None
        tensors = [it for it in streams.gpu_tensors(value) if it.device == hold.queued.device]
        with self._lock:
            # A handler on the same detour may be writing it just now, which makes it no less so.
            is_shared = any(
                each is value
                for other in self._visits
                if other.hold is hold and other.detour and self._is_on_detour(other)
                for each in (*other.read, *other.detour.made)
            )
            is_complete = is_shared or all(map(hold.queued.is_complete, tensors))
            if is_complete and self._may_send(hold, tensors):
                visit.read.append(value)
                return True
        return False

    def _may_send(self, hold: _Hold, tensors: Sequence[torch.Tensor]) -> bool:
        """Return whether no collective that a detour goes round writes any of these tensors."""
        with self._lock:
            return not any(it.queued.writes(each) for it in self._from(hold) for each in tensors)

    def _note_actor(self, visit: _Visit) -> None:
        """An actor's later calls may not go round a collective that this one has come after."""
        if (mailbox := visit.request.mailbox) is not None:
            passed = self._from(visit.hold) if self._is_on_detour(visit) else []
            for hold in self.holds:
                if hold not in passed:
                    hold.actors.add(mailbox)

    def end(self, visit: _Visit) -> None:
        if visit.late.addresses:
            visit.late.__exit__()
        with self._lock:
            if (detour := visit.detour) is not None and not detour.has_ended:
                detour.end()
                values = (*visit.read, *detour.made)
                tensors = [each for value in values for each in streams.gpu_tensors(value)]
                tensors += [it for it in self._globals.now() if not visit.late.are_among(it)]
                for hold in self._from(visit.hold):
                    hold.queued.note_complete(tensors)
            visit.detour = None  # it refers back to the visit
            self._visits.discard(visit)
        self._news.set()

    def is_pruning_due(self, now: float) -> bool:
        """The last collective needs pruning too, since its `Work` keeps its tensors alive."""
        if now < self._prune_at:
            return False
        self._prune_at = now + _SECONDS_BETWEEN_PRUNINGS
        return True

    def prune(self) -> None:
        with self._lock:
            self.holds[:] = [hold for hold in self.holds if not hold.queued.has_ended()]

    def lose(self, rank: int) -> None:
        self._lost.add(rank)

    def stop(self) -> None:
        if collectives.before_launch == self._before_launch:
            collectives.before_launch = None
        self.holds.clear()
