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
    the collective is queued     The handler takes a detour: a stream that follows the default one
                                 only up to the collective (`nccl_detour.py`).

Each turn of a generator or a coroutine counts as a call of its own. An actor takes no detour once
it has run a call behind the collective, since its calls must stay in order.

None of this runs on a rank with no NCCL group. `notes.lock` guards `holds` and the visits.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mpirpc._memory.gpu import collectives, notes, streams
from mpirpc._memory.gpu.collectives import GroupKey, Queued
from mpirpc._memory.gpu.notes import Census, Reading
from mpirpc._process.interrupts import atomic_or_fatal
from mpirpc._protocol import wire
from mpirpc._protocol.status import GpuBusy
from mpirpc._protocol.wire import Message
from mpirpc._text import log, name_of
from mpirpc.rpc._calls import nccl_search
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._calls.nccl_detour import MOST_PARKED_BYTES, Detour, Hold
from mpirpc.rpc._calls.request import Request
from mpirpc.rpc._grad.contexts import Context
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.lifetime import BackgroundWork

# A handler may itself wait for something that the program does only after the collective.
_LONGEST_DELAY = 5.0
_SECONDS_BETWEEN_LOOKS = 0.002  # whether a graph has been freed, which nothing announces
_SECONDS_BETWEEN_PRUNINGS = 0.1
# The share of the time that may go into searching the globals, and one value, for tensors.
_GLOBALS_SHARE, _VALUES_SHARE = 0.01, 0.05
_CUTS_REPORTED = 3


class _Hold(Hold):
    """A collective that is not known to have ended, and the calls that it has affected."""

    def __init__(self, queued: Queued, readings: list[Reading], running: list[_Visit]) -> None:
        super().__init__(queued, readings)
        # The calls that were running, and their actors, may have work behind the collective.
        self.overlapped = [each.request.key for each in running if each.is_for_caller]
        self.actors = weakref.WeakSet(it.request.mailbox for it in running if it.request.mailbox)
        self.cuts: list[str] = []  # for a timeout's report
        self.has_ended = False


class _Visit:
    """A request while a thread runs it, or one turn of its generator or coroutine."""

    def __init__(self, request: Request, is_for_caller: bool) -> None:
        self.request, self.thread = request, threading.get_ident()
        self.detour: Detour | None = None
        self.is_for_caller = is_for_caller  # false for a task that has outlived its call
        self.is_excused = not is_for_caller  # no collective waits for it

    @property
    def hold(self) -> Hold | None:
        """The collective that it is going round, if any."""
        return None if self.detour is None else self.detour.hold


class NcclOrder(BackgroundWork):
    current: NcclOrder | None = None  # that of the running `init_rpc`

    def __init__(self, endpoint: Endpoint, unanswered: dict[tuple[int, int], Request]) -> None:
        self.holds: list[_Hold] = notes.pending
        self.on_broken = endpoint.on_broken
        self._endpoint, self._unanswered = endpoint, unanswered
        self._lock = notes.lock
        self._visits: set[_Visit] = set()
        # The graphs and contexts that handlers have built on the default stream, and for whom.
        self._graphs: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()
        # Those that they have built on detours, for whom, and on which device.
        self._detoured = weakref.WeakKeyDictionary[object, tuple[int, torch.device]]()
        self._joined: defaultdict[int, dict[GroupKey, int]] = defaultdict(dict)  # by worker
        self._told: dict[int, int] = {}  # by worker, `collectives.changes` at our last JOINED
        self._asked: list[tuple[int, GroupKey, int]] = []  # who waits for us to join what
        self._news = Latch()  # set when a JOINED arrives or a visit ends
        self._prune_at = 0.0
        self._lost: set[int] = set()
        self._globals, self._paused = Census(_GLOBALS_SHARE), Census(_VALUES_SHARE)
        self._actors = weakref.WeakKeyDictionary[BackgroundWork, Census]()  # by mailbox
        self._coroutines: weakref.WeakSet[Any] = weakref.WeakSet()  # those that have had a turn
        self._has_served = False  # since the last collective
        endpoint.before_send = self._before_send
        endpoint.background_work.add(self)
        collectives.before_launch, NcclOrder.current = self._before_launch, self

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
        streams.end_detour("it queued a collective itself")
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
                    running = [visit for visit in self._visits if visit.hold is None]
                    self.holds.append(_Hold(queued, self._readings(), running))
                    for hold in self.holds:  # torch counts no write of a collective
                        hold.forget({*queued.outputs})
                    return
            for caller in callers - asked:
                self._tell(caller, (queued.group, queued.number))
            asked |= callers
            self._endpoint.scheduler.wait(news, time.monotonic() + _SECONDS_BETWEEN_LOOKS)

    def _readings(self) -> list[Reading]:
        """Read the tensors in globals, RRefs, actors, and paused generators and coroutines."""
        has_served, self._has_served = self._has_served, False
        self._globals.is_stale = True
        self._paused.is_stale |= has_served
        readings = self._globals.read(nccl_search.in_globals)
        readings += self._paused.read(self._search_paused)
        values = []
        for owned in self._endpoint.rrefs.made_values():
            census = owned.census = owned.census or Census(_VALUES_SHARE)
            # A backward pass makes a `.grad` without reading the RRef.
            census.is_stale |= has_served and census.found.has_parameters
            values.append((census, owned.value))
        for work in self._endpoint.background_work.copy():
            if (actor := getattr(work, "instance", None)) is not None:
                census = self._actors.setdefault(work, Census(_VALUES_SHARE))
                census.is_stale |= has_served
                values.append((census, actor))
        for census, value in values:
            if census.is_stale or census.found.tensors:
                readings += census.read(functools.partial(nccl_search.in_values, value))
        return readings

    def _search_paused(self) -> notes.Found:
        producers = [each.stream_listener for each in self._unanswered.copy().values()]
        return nccl_search.in_values(*producers, *self._coroutines)

    def _callers_before(self, queued: Queued) -> set[int]:
        """Return the members that have yet to join, and may need this rank's default stream."""
        me = threading.get_ident()
        callers = {
            visit.request.source
            for visit in self._visits
            if not (visit.is_excused or visit.thread == me or visit.hold)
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
        with self._lock:
            for visit in self._visits:
                if visit.request is request and visit.detour and visit.detour.has_started:
                    self._detoured[graph] = request.source, visit.detour.device
            if streams.this_thread.detour is None:
                self._graphs.setdefault(graph, set()).add(request.source)

    def begin(self, request: Request, is_for_caller: bool = True) -> _Visit:
        """Call this on the thread that is about to run a request. It may put that on a detour."""
        visit = _Visit(request, is_for_caller)
        try:
            with self._lock:
                self.prune()
                if is_for_caller:
                    self._choose_stream(visit)
                self._note_actor(request, visit.hold)
                self._visits.add(visit)
            if request.context is not None:
                self.note_graph(request.context, request)
        except BaseException:
            self.end(visit)
            raise
        return visit

    def take_turn(
        self, request: Request, coroutine: object, resume: Callable[..., Any], *args: Any
    ) -> Any:
        """Return `resume(*args)`, which runs a request's coroutine up to its next wait."""
        visit = self.begin(request, is_for_caller=request.key in self._unanswered)
        try:
            with self._lock, contextlib.suppress(TypeError):  # it may allow no weak reference
                self._coroutines.add(coroutine)
            return resume(*args)
        finally:
            self.end(visit)

    def _choose_stream(self, visit: _Visit) -> None:
        request = visit.request
        holds = [each for each in self.holds if not each.has_ended]
        hold = next((it for it in holds if self._has_yet_to_join(request.source, it.queued)), None)
        if hold is not None:
            visit.detour = Detour(hold.device, functools.partial(self._on_cut, request, hold))
            if (reason := self._why_not_round(hold, request)) is not None:
                self._on_cut(request, hold, reason)
            elif (stream := hold.free_stream()) is None:
                self._on_cut(request, hold, "no stream was left for it")
            else:
                visit.detour.start(hold, stream)
        elif (device := self._device_to_watch(request, holds)) is not None:
            visit.detour = Detour(device, lambda reason: None)

    def _why_not_round(self, hold: _Hold, request: Request) -> str | None:
        if request.mailbox is not None and request.mailbox in hold.actors:
            return "its actor has run a call behind the collective"
        if hold.parked_bytes > MOST_PARKED_BYTES:
            return f"earlier calls have used {hold.parked_bytes >> 20} MiB to go round it"
        for key in hold.overlapped:
            if key == request.key or (key[0] == request.source and key not in self._unanswered):
                return "its caller's earlier work was running when the collective was queued"
        default = streams.default_streams()[hold.device.index]
        if torch.accelerator.current_stream(hold.device) != default:
            return "its thread has chosen a stream of its own"
        return None

    def _device_to_watch(self, request: Request, holds: list[_Hold]) -> torch.device | None:
        """Return a device on which a call that takes no detour must be watched all the same."""
        # A member that has yet to join may have made it by way of another rank, or of this one.
        # That member's later calls must not write ahead of what it reads.
        for hold in holds if request.depth else ():
            is_member = self._job_rank(request.source) in hold.queued.group[1]
            if request.source == self._endpoint.rank or not is_member:
                return hold.device
        # It may be the backward pass of a call that took a detour. It then runs on that detour's
        # stream, and what it allocates there must be claimed for the default stream.
        for graph, (source, device) in list(self._detoured.items()):
            if source == request.source and not (isinstance(graph, Context) and graph.ended):
                return device
        return None

    def _on_cut(self, request: Request, hold: _Hold, reason: str) -> None:
        with self._lock:
            self._note_actor(request, None)
            what = "a call" if request.function is None else name_of(request.function)
            cut = f"{what} waits for it, since {reason}"
            hold.cuts = [*dict.fromkeys([*hold.cuts, cut])][-_CUTS_REPORTED:]

    def _note_actor(self, request: Request, gone_round: Hold | None) -> None:
        """An actor's later calls may not go round a collective that this one has come after."""
        if request.mailbox is not None:
            passed = [] if gone_round is None else gone_round.with_later()
            for hold in self.holds:
                if hold not in passed:
                    hold.actors.add(request.mailbox)

    def end(self, visit: _Visit) -> None:
        try:
            if visit.detour is not None:
                visit.detour.close()
        finally:
            with self._lock:
                self._visits.discard(visit)
                self._has_served = True
            self._news.set()

    def records(self) -> Iterator[GpuBusy]:
        """Name what holds the default streams, if any call here may be waiting for them."""
        if streams.is_started() and (self._unanswered or self._endpoint.held):
            holds = [each for each in self.holds.copy() if not each.has_ended]
            for device in streams.busy_devices():
                if hold := next((each for each in holds if each.device == device), None):
                    name = f"an NCCL collective of the process group {hold.queued.group[0]!r}"
                    yield GpuBusy(str(device), name, (*(it for h in holds for it in h.cuts),))
                else:
                    yield GpuBusy(str(device), None, ())

    def is_pruning_due(self, now: float) -> bool:
        """The last collective needs pruning too, since its `Work` keeps its tensors alive."""
        if now < self._prune_at:
            return False
        self._prune_at = now + _SECONDS_BETWEEN_PRUNINGS
        return True

    def prune(self) -> None:
        """Drop the collectives that have ended, once no detour needs their notes."""
        with self._lock:
            for hold in self.holds:
                if not hold.has_ended and hold.queued.has_ended():
                    hold.has_ended, hold.queued.has_ended = True, lambda: True  # frees its `Work`
            in_use = {visit.hold for visit in self._visits}
            self.holds[:] = [hold for hold in self.holds if not hold.has_ended or hold in in_use]

    def lose(self, rank: int) -> None:
        self._lost.add(rank)

    def stop(self) -> None:
        if NcclOrder.current is self:
            collectives.before_launch = NcclOrder.current = None
            self.holds.clear()
