"""Watches one group of ranks, and answers their roll calls, on a communicator of its own.

A monitor sends and hears heartbeats by the rules of `_protocol/liveness.py`. It warns of a rank
that is silent, and ends the job if one has died, unless the job runs under ULFM. A rank that stays
silent and does no work counts as dead (see `_process/freezes.py`). A roll call is a question to
some ranks, each of which answers with its `registry.Report`.

All teams that are opened on the same ranks share one monitor, and so do their subteams. A monitor
lasts as long as the process, so closing a team needs no agreement, and no late message can go
astray. `monitor_thread.py` polls it while it has open teams, and again while the rank exits.

Its messages are tuples:

    ("beat", beat, counts)               a heartbeat; before a rest, with the counts of collectives
    ("question", number, team, full)     a roll call
    ("request", number, function, args)  a call to make here, for a rank on another host
    ("answer", number, value)            the answer to either of those two
    ("gave up", team, timed_out)         the sender will not open this team
    ("left", team)                       the sender opened this team, but could not start to use it
    ("abort", status)                    end the job, where MPI's own abort does not (ULFM)

`_lock` guards the mailbox and the liveness. Reporters and callbacks run outside it.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from mpirpc._mpi import library, registry
from mpirpc._mpi.health import watchdog
from mpirpc._mpi.mailbox import RankMailbox
from mpirpc._mpi.registry import Report, TeamId
from mpirpc._process import ending, launcher, shared_memory
from mpirpc._process.freezes import FreezeClock
from mpirpc._process.processes import Process
from mpirpc._protocol.liveness import Death, Liveness
from mpirpc._text import log, name_ranks

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request

# A death fails some waits. This gives them time to print their errors before the job is ended.
_SECONDS_AFTER_DEATH = 3.0
# Ranks that exit at about the same time need not tell each other.
_SECONDS_BEFORE_EXIT_NEWS = 0.3
_SECONDS_OF_POLLING = 0.3  # of fast polling after an answer was sent, so that MPI moves it
_QUITTERS_KEPT = 256
_DIED = Death("has died", is_gone=True)
# How many sends to one rank may be under way. Beats leave room for a roll call, and both leave room
# for the last beat before a rest: nothing would send that later, and this rank would look frozen.
_LIMIT_FOR_BEATS, _LIMIT_FOR_ROLL_CALLS, _LIMIT_BEFORE_REST = 2, 3, 4


class Monitor:
    """One rank's monitor. Arguments number ranks as `comm` does, and messages as the job does."""

    def __init__(
        self, comm: Comm, for_barriers: Comm, job_ranks: Sequence[int], processes: Sequence[Process]
    ) -> None:
        self.comm = comm
        self._for_barriers = for_barriers
        self.job_ranks = job_ranks  # each rank's number in COMM_WORLD
        self.teams: dict[TeamId, registry.Listed] = {}  # the open teams that use this monitor
        self.opens = 0  # root teams that this rank has begun to open
        # Counts teams of only some ranks, by a hash of their members.
        self.made: Counter[int] = Counter()
        self.unclean: deque[int] = deque(maxlen=16)  # root teams that were closed with work undone
        # By team: a rank that gave up on opening it, and whether that was for a timeout.
        self.quitters: dict[TeamId, tuple[int, bool]] = {}
        self.leavers: dict[TeamId, set[int]] = {}  # by team: the ranks that have said "left"
        self.liveness = Liveness(comm.rank, comm.size, launcher.warn_after())
        self._lost_after = launcher.lost_after()
        self._frozen_after = launcher.frozen_after()
        self._frozen = f"has been silent, and used no processor, for {self._frozen_after:g} s"
        self._clocks: dict[int, FreezeClock] = {}  # by silent subject on this host
        self._period = min(launcher.warn_after(), self._lost_after, 30.0) / 6
        self._tolerant = library.tolerates_faults()
        self._rank = comm.rank
        self._processes = processes
        before_me = [(self._rank - distance) % comm.size for distance in range(1, comm.size)]
        # The other ranks of this host, the nearest one before this rank first.
        self._neighbours = [r for r in before_me if processes[self._rank].can_see(processes[r])]
        shared_memory.ranks_here.update(processes[rank].pid for rank in self._neighbours)
        self._lock = threading.Lock()
        self._mailbox = RankMailbox(comm)
        # By listener: the version of the news in the last beat to it, and the time of that beat.
        self._told = dict.fromkeys(self.liveness.listeners, (0, 0.0))
        self._polled_at = self._looked_at = time.monotonic()
        self._stopped: int | None = None  # the neighbour whose process was last seen suspended
        self._passed_on = 0  # the version of the news that the teams have had
        # By resting subject: how many collectives it had entered in its last few teams.
        self._final_counts: dict[int, dict[TeamId, int]] = {}
        self._questions = itertools.count()
        self._answers: dict[int, dict[int, Report]] = {}  # by open roll call, and then by rank
        self._noted_dead: set[int] = set()
        self._answered_at = -_SECONDS_OF_POLLING
        self._abort_due: tuple[float, str] | None = None  # when to end the job, and why
        # The ranks that have announced an abort, with the status.
        self._aborting: dict[int, int] = {}
        self._leaving_since: float | None = None
        self._barrier: Request | None = None
        self._barriers_passed = 0

    def wake(self) -> None:
        """Start again after a rest. Silence is counted from now, and every listener gets a beat."""
        with self._lock:
            self.liveness.wake()
            self._polled_at = time.monotonic()
            self._told = dict.fromkeys(self._told, (-1, 0.0))

    def take_news(self) -> None:
        """Receive what has arrived, and answer the roll calls among it."""
        with self._lock:
            questions = self._receive()
        self._answer(questions)

    def tell_gave_up(self, ranks: Iterable[int], team: TeamId, timed_out: bool) -> None:
        """Tell these ranks that this one will not open `team`."""
        with self._lock:
            for rank in set(ranks) - {self._rank}:
                self._send(rank, ("gave up", team, timed_out), limit=math.inf)

    def tell_left(self, ranks: Iterable[int], team: TeamId) -> None:
        """Have these ranks count this one as lost to `team`."""
        with self._lock:
            for rank in set(ranks) - {self._rank}:
                self._send(rank, ("left", team), limit=math.inf)

    def rest(self) -> None:
        """Tell the listeners that no beats will come, and how far this rank got."""
        self.take_news()
        with self._lock:
            message = ("beat", self.liveness.beat(self.opens), registry.last_closed(8))
            for listener in self.liveness.listeners:
                self._send(listener, message, "beat", _LIMIT_BEFORE_REST)
            self._mailbox.flush(_LIMIT_BEFORE_REST)

    def note_running(self, ranks: Iterable[int]) -> None:
        """Note that these ranks have just made a team with this one, and so were inside MPI."""
        with self._lock:
            for rank in filter(self._told.__contains__, ranks):
                self._mailbox.note_running(rank)

    def poll(self) -> None:
        """Receive, answer, send the beats that are due, and act on silent or dead ranks."""
        now = time.monotonic()
        with self._lock:
            questions = self._receive()
            self._find_the_dead(now)
            silent = self.liveness.advance(now - self._polled_at, self._stopped)
            self._polled_at = now
            self._send_beats(now)
        for rank, status in self._aborting.copy().items():
            if self._rank not in self._aborting:
                library.abort(status, f"{self.name(rank)} is aborting")
        self._answer(questions)
        for rank in silent:
            log.warning(
                "mpirpc: rank %d: %s has been silent for %.0f s: %s. %s",
                self.job_ranks[self._rank],
                self.name(rank),
                self.liveness.quiet[rank],
                self._why_held_up(rank) or "it is frozen, or holds the GIL in a long call",
                self._fate_of_the_silent(),
            )
        if self._passed_on != self.liveness.version and self._leaving_since is None:
            self._passed_on = self.liveness.version
            for team in self.teams.copy().values():
                team.tell_lost()
        if self._abort_due is not None and now >= self._abort_due[0]:
            library.abort(1, self._abort_due[1])

    def _fate_of_the_silent(self) -> str:
        if self._frozen_after < math.inf:
            return (
                "It will be ended if it stays silent and uses no processor for "
                f"{self._frozen_after:g} s."
            )
        return f"MPIRPC_LOST_AFTER is {self._lost_after:g}."

    def see_to_watchdog(self) -> None:
        """Start this rank's watchdog, unless a rank of this host listens to its heartbeats."""
        watchers = set(self.liveness.listeners).intersection(self._neighbours)
        others = len(self.job_ranks) - 1 - len(self.liveness.news.died)
        if others and self._frozen_after < math.inf and watchers <= self.liveness.news.died.keys():
            text = f"mpirpc: {self.name(self._rank)} {self._frozen}; ending it"
            watchdog.start(self._frozen_after, text)

    def one_on_each_other_host(self) -> list[int]:
        """Return, for each other host, one of its ranks that is likely to answer a request."""
        news, me = self.liveness.news, self._processes[self._rank]
        candidates = [rank for rank in range(len(self.job_ranks)) if rank not in news.died]
        candidates.sort(key=lambda rank: rank not in news.warnings)  # the last of a host is taken
        by_host = {self._processes[rank][:2]: rank for rank in candidates}
        return [rank for rank in by_host.values() if not me.can_see(self._processes[rank])]

    def announce_abort(self, status: int) -> None:
        """Tell every rank to exit. A rank that was itself told to does so only for its own host."""
        with self._lock:
            everyone = set(range(len(self.job_ranks))) - {self._rank}
            for rank in self._neighbours if self._aborting else everyone:
                self._send(rank, ("abort", status), limit=math.inf)
            self._aborting[self._rank] = status

    def listen(self) -> None:
        """Keep messages moving during an abort, and answer none."""
        with self._lock:
            self._receive()
            self._mailbox.flush()

    def kill_stragglers(self) -> None:
        """Kill this host's ranks that have not joined an abort, or the launcher would hang."""
        for rank in self._neighbours:
            death = self.liveness.news.died.get(rank)
            if rank not in self._aborting and not (death and death.is_gone):
                self._processes[rank].kill()

    def name(self, rank: int) -> str:
        host, _, pid = self._processes[rank]
        return f"rank {self.job_ranks[rank]} (process {pid} on {host})"

    def why_silent(self, rank: int) -> str:
        """Return why a rank has not answered, in words that read well after its name."""
        if rank in self.liveness.news.died:
            return self.liveness.news.died[rank].reason
        if self.liveness.is_resting(rank):
            return "is not using mpirpc with these ranks at present"
        usual = "it is frozen, holds the GIL in a long call, or is not using mpirpc"
        return f"does not answer: {self._why_held_up(rank) or usual}"

    def _why_held_up(self, rank: int) -> str | None:
        """Return an explanation if a silent rank runs, but another rank of this host is suspended.

        The program's own sends to a suspended rank can use up MPI's buffers for the whole host,
        which silences healthy ranks too.
        """
        if rank not in self._neighbours or self._processes[rank].state() != "running":
            return None
        stopped = [r for r in self._neighbours if self._processes[r].state() == "stopped"]
        if not stopped:
            return None
        names = name_ranks(self.job_ranks[each] for each in stopped)
        return f"its process runs, so its messages may be stuck behind those for the frozen {names}"

    def ask(self, ranks: Sequence[int], team: TeamId, full: bool) -> int:
        """Send out a roll call, and return its number. `poll` collects the answers."""
        with self._lock:
            number = next(self._questions)
            self._answers[number] = {}
            for rank in ranks:
                self._send(rank, ("question", number, team, full), topic=number)
        return number

    def request(self, rank: int, function: Callable[..., object], args: Sequence[object]) -> int:
        """Like `ask`, but have one rank call a function that never waits.

        The answer is the function's result, or the OSError that it raised.
        """
        with self._lock:
            number = next(self._questions)
            self._answers[number] = {}
            self._send(rank, ("request", number, function, args), number, math.inf)
        return number

    def wants_polling(self) -> bool:
        """Return whether a roll call or an answer is under way, which moves only while we poll."""
        return bool(self._answers) or time.monotonic() < self._answered_at + _SECONDS_OF_POLLING

    def may_yet_answer(self, number: int, rank: int) -> bool:
        """Return whether it is still worth waiting for this rank's answer to a roll call."""
        return not (
            rank in self._answers[number]
            or rank in self.liveness.news.died
            or (self.liveness.is_resting(rank) and not self.liveness.has_exited(rank))
        )

    def end_roll_call(
        self, number: int, ranks: Sequence[int], team: TeamId, full: bool
    ) -> dict[int, Report]:
        """Return the answers to `ask` by rank, and take back the questions that have not left."""
        with self._lock:
            for rank in ranks:
                # A question that is not `full` also tells the rank that a collective has failed, so
                # it must still arrive. With the team as its topic, only one waits.
                if self._mailbox.withdraw(rank, number) and not full:
                    self._send(rank, ("question", number, team, full), topic=team)
            return self._answers.pop(number)

    def last_count(self, rank: int, team: TeamId) -> int | None:
        """Return how many collectives of `team` a resting rank had entered, if it has said so."""
        return self._final_counts.get(rank, {}).get(team)

    def leave(self) -> bool:
        """Make progress towards MPI_Finalize, and return whether this monitor is ready for it.

        A rank whose program has ended goes through two barriers. Until all have entered the first,
        it still sends beats and answers roll calls. After that nobody sends. A rank enters the
        second barrier once its own messages have been taken, so passing it means that no message is
        left.

        If a rank has died, the barriers can never complete, and MPI_Finalize is skipped. This rank
        then stays until all others have exited or died, and its listeners know that too.
        """
        if self._leaving_since is None:
            self._leaving_since = time.monotonic()
            self.wake()
            self._barrier = self._for_barriers.Ibarrier()
        if self._barriers_passed == 0:
            waited = time.monotonic() - self._leaving_since
            if waited >= _SECONDS_BEFORE_EXIT_NEWS and not self.liveness.has_exited(self._rank):
                with self._lock:
                    self.liveness.exit({*self.unclean, *map(registry.root_of, self.teams.copy())})
            self.poll()
        else:
            with self._lock:
                self._receive()
                self._ask_mpi_for_the_dead()
        if self.liveness.news.died:
            ending.skip_finalize()
            if self._barriers_passed:
                return True
            told = all(
                version == self.liveness.version or listener in self.liveness.news.died
                for listener, (version, _) in self._told.items()
            )
            if self._abort_due is not None or not (self.liveness.all_gone() and told):
                return False
            with self._lock:
                self._mailbox.flush(math.inf)
            return True
        with self._lock:
            return self._pass_barriers()

    def _pass_barriers(self) -> bool:
        """Test or start the barriers of `leave`, and return whether both are behind this rank."""
        if self._barrier is None and not self._mailbox.behind():
            self._barrier = self._for_barriers.Ibarrier()
        try:
            if self._barriers_passed < 2 and self._barrier is not None and self._barrier.Test():
                self._barriers_passed += 1
                self._barrier = None if self._barriers_passed == 1 else self._barrier
        except library.start().Exception:
            # A rank has died, as the next call of `leave` will find out.
            self._barrier = self._for_barriers.Ibarrier()
        return self._barriers_passed == 2 and not self._mailbox.is_receiving()

    def _send(
        self,
        rank: int,
        message: object,
        topic: Hashable = None,
        limit: float = _LIMIT_FOR_ROLL_CALLS,
    ) -> None:
        if rank not in self.liveness.news.died and self._barriers_passed == 0:
            self._mailbox.send(rank, message, topic, limit)

    def _receive(self) -> list[tuple[int, Any]]:
        """Handle the messages that have arrived, except for roll calls, which are returned.

        Answering a roll call runs reporters, so the caller does that after it has released `_lock`.
        """
        questions = []
        for rank, (kind, *content) in self._mailbox.receive():
            if kind == "beat":
                self.liveness.hear(rank, content[0])
                self._final_counts[rank] = content[1] or self._final_counts.get(rank, {})
            elif kind == "abort":
                self._aborting[rank] = content[0]
            elif kind == "gave up":
                self.quitters.setdefault(content[0], (self.job_ranks[rank], content[1]))
                if len(self.quitters) > _QUITTERS_KEPT:
                    del self.quitters[next(iter(self.quitters))]
            elif kind == "left":
                self.leavers.setdefault(content[0], set()).add(rank)
                self._passed_on = -1
            elif kind == "request":
                self._serve(rank, *content)
            elif kind == "question":
                questions.append((rank, content))
            elif content[0] in self._answers:  # an answer, to a roll call that is still open
                self._answers[content[0]][rank] = content[1]
        return questions

    def _serve(self, rank: int, number: int, function: Callable[..., object], args: Any) -> None:
        try:
            result = function(*args)
        except OSError as error:
            result = error
        self._answered_at = time.monotonic()
        self._send(rank, ("answer", number, result), limit=math.inf)

    def _answer(self, questions: list[tuple[int, Any]]) -> None:
        me, exited = self.job_ranks[self._rank], self._leaving_since is not None
        for rank, (number, team, full) in questions:
            report = registry.report(me, team, full=full, exited=exited)
            self._answered_at = time.monotonic()
            with self._lock:
                try:
                    self._send(rank, ("answer", number, report))
                except Exception as error:  # a reporter's data cannot be pickled
                    data = [f"could not report: {error!r}"]
                    report = report._replace(data=data, all_data={team: data})
                    self._send(rank, ("answer", number, report))

    def _send_beats(self, now: float) -> None:
        """Send a beat to each listener that lacks the latest news, or has had none for a period."""
        version = self.liveness.version
        due = [
            listener
            for listener, (known, at) in self._told.items()
            if known != version or now - at >= self._period
        ]
        if due:
            message = ("beat", self.liveness.beat(), None)
            for listener in due:
                self._send(listener, message, "beat", _LIMIT_FOR_BEATS)
                self._told[listener] = (version, now)
            self._mailbox.flush()  # which is also how an error on an earlier send shows

    def _ask_mpi_for_the_dead(self) -> None:
        for rank in library.failed_ranks(self.comm):
            self.liveness.mark_dead(rank, _DIED)

    def _find_the_dead(self, now: float) -> None:
        """Look for deaths in every way that there is, and warn of each new one or plan an abort."""
        self._ask_mpi_for_the_dead()
        if not self._tolerant:
            for rank, error in self._mailbox.errors.items():
                self.liveness.mark_dead(rank, Death(f"cannot be reached ({error})"))
        if now - self._looked_at >= 1:
            self._looked_at = now
            self._look_at_neighbour()
            self._look_for_the_frozen()
        for rank, seconds in self.liveness.quiet.items():
            if seconds >= self._lost_after:
                reason = f"has been silent for MPIRPC_LOST_AFTER={self._lost_after:g} s"
                self.liveness.mark_dead(rank, Death(reason))
                self._plan_abort(rank, now)  # even with ULFM: the launcher would wait for it
        died = self.liveness.news.died
        for rank in died.keys() - self._noted_dead:
            # With no MPI_Finalize after a death, ranks that leave look like more deaths.
            is_leaving = bool(self._noted_dead) and self._leaving_since is not None
            self._noted_dead.add(rank)
            # Only one rank warns.
            if self.liveness.next_alive(rank) == self._rank and not is_leaving:
                me = self.job_ranks[self._rank]
                log.warning("mpirpc: rank %d: %s %s", me, self.name(rank), died[rank].reason)
            if not self._tolerant:
                self._plan_abort(rank, now)
            elif self._leaving_since is None:
                self.see_to_watchdog()

    def _look_at_neighbour(self) -> None:
        """Check the process of the nearest living rank before this one on the same host.

        Nothing else may notice its death: srun does not end a job that has lost a task, and MPICH
        reports no error.
        """
        rank = next((r for r in self._neighbours if r not in self.liveness.news.died), None)
        state = None if rank is None else self._processes[rank].state()
        self._stopped = rank if state == "stopped" else None
        if rank is not None and state == "gone" and not self._tolerant:
            self.liveness.mark_dead(rank, _DIED)

    def _look_for_the_frozen(self) -> None:
        """Count a subject on this host as dead if it has long been both silent and idle."""
        for rank, silence in self.liveness.quiet.items():
            if silence < 2 * self._period or rank not in self._neighbours:
                self._clocks.pop(rank, None)
                continue
            clock = self._clocks.setdefault(rank, FreezeClock(self._processes[rank].pid))
            if min(silence, clock.look()) < self._frozen_after or self._why_held_up(rank):
                continue
            if self._tolerant:  # the job goes on, so the rank must never wake up
                me = self.job_ranks[self._rank]
                log.warning("mpirpc: rank %d: %s %s; ending it", me, self.name(rank), self._frozen)
                self._processes[rank].kill()
            else:
                self.liveness.mark_dead(rank, Death(self._frozen))

    def _plan_abort(self, rank: int, now: float) -> None:
        if self._abort_due is None:
            why = f"{self.name(rank)} {self.liveness.news.died[rank].reason}"
            self._abort_due = (now + _SECONDS_AFTER_DEATH, why)
