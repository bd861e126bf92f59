"""What an exception in the middle of a transfer means, and how the other ranks hear of it.

The torch.distributed backend and resharding use this. A rank can leave an operation in two ways. It
"breaks off" when something goes wrong on the rank itself, such as Ctrl-C or a lack of memory. It
"waits out" an operation when another rank is late or lost.
"""

from __future__ import annotations

import contextlib
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from mpirpc._memory import quarantine
from mpirpc._memory.views import is_out_of_memory
from mpirpc._mpi import library
from mpirpc._process.interrupts import came_from_handler
from mpirpc.errors import DeadlineError, MpirpcError, WorkerLostError

if TYPE_CHECKING:
    from mpirpc._mpi.library import Request
    from mpirpc._mpi.teams.team import Team

# A notice holds what was given up, and the rank that did so first. The former is one of the values
# below, or the tag of a single send. With `_SAW_DEATH`, the rank is the one that has died.
_NOTICE = struct.Struct("ii")
_BROKE_OFF, _WAITED_OUT, _SAW_DEATH = -1, -2, -3
# A label holds the tag of a send, and a name for its dtype. It is longer than a notice.
_LABEL = struct.Struct("i28s")


class Refusal(MpirpcError):
    """An error after which the ranks' operations still pair up, so that the group lives on."""


class _CameTooLate(MpirpcError):
    """Another rank had already given up waiting for this one."""


def is_interruption(error: BaseException) -> bool:
    """Return whether the error could have come at any line, and so is no fault of the arguments."""
    return (
        not isinstance(error, Exception)
        or isinstance(error, RecursionError)
        or is_out_of_memory(error)
        or came_from_handler(error)
    )


def explained(
    error: BaseException, team: Team, operation: str, peers: Sequence[int] | None = None
) -> BaseException:
    """Turn an error about MPI or memory into an MpirpcError that names the rank and the operation.

    Any other error is returned as it is. `peers` is as in `Team.blame`.
    """
    mpi, reason = library.start(), str(error)
    if came_from_handler(error):
        return error
    if lost := team.blame(error, operation, peers):
        return lost
    if isinstance(error, mpi.Exception):
        if error.Get_error_class() in (mpi.ERR_TRUNCATE, mpi.ERR_IN_STATUS):
            reason = f"a message may be larger than the tensor that receives it ({error})"
    elif is_out_of_memory(error):
        reason = f"this rank is out of memory ({reason or 'MemoryError'})"
    elif not isinstance(error, BufferError):
        return error
    ours = MpirpcError(f"rank {team.job_ranks[team.rank]}: {operation} failed: {reason}")
    ours.__cause__ = error
    return ours


def is_waited_out(error: BaseException) -> bool:
    """Return whether the cause is another rank, which the rest will find out by waiting too."""
    return isinstance(error, DeadlineError | WorkerLostError | _CameTooLate)


class Notices:
    """Tells a team that this rank has given up an operation, and hears the same from others.

    MPI cannot cancel a send or a collective. It goes on reading the operation's memory, although
    the program has its tensors back and may write to them, so a peer could receive changed data.
    Therefore a rank sends a notice before its caller regains control, and every rank looks for
    notices after it has received and before it uses the data. A notice of breaking off is urgent:
    it also ends the others' waits, which would otherwise last until their deadlines.

    The labels of `labels.py` travel with the same MPI tag as notices, since every other tag is
    taken. So this class also sends and receives those.

    Any thread may use this. `_lock` is held from the receipt of a notice until it is in `_heard`.
    """

    def __init__(self, team: Team, tag: int) -> None:
        self.has_any = False  # whether a notice has come; also set while one may be on its way in
        self.on_label: Callable[[int, int, str], None] | None = None  # gets source, tag and dtype
        self._team, self._tag, self._mpi = team, tag, library.start()
        self._probe, self._anyone = team.comm.Iprobe, self._mpi.ANY_SOURCE
        self._data, self._status = bytearray(_LABEL.size), self._mpi.Status()
        self._sent: set[int] = set()
        self._heard: dict[int, list[int]] = {}  # by what was given up: the ranks that did so
        self._lock = threading.RLock()  # a signal's handler may come back in

    def send(self, is_urgent: bool) -> None:
        """Tell every other rank that this one has given up, once for each kind of notice.

        This is needed even after another rank's notice, which may not have reached the rest yet.
        """
        team, what = self._team, _BROKE_OFF if is_urgent else _WAITED_OUT
        dead = [] if is_urgent else [*self._heard.get(_SAW_DEATH, ()), *team.known_dead()]
        what = _SAW_DEATH if dead else what
        if what not in self._sent:
            first, *_ = dead or self._heard.get(what) or [team.rank]
            self._tell(set(range(team.size)) - {team.rank}, what, first)
            self._sent.add(what)

    def disown_send(self, peer: int, tag: int) -> None:
        """Tell one rank to trust no more messages from this one with this tag."""
        self._tell([peer], tag, self._team.rank)

    def send_label(self, peer: int, tag: int, dtype: str) -> Request:
        return self._team.comm.Isend(_LABEL.pack(tag, dtype.encode()), peer, self._tag)

    def check(self, operation: str, only_urgent: bool = False) -> None:
        """Raise if another rank has broken off, or, unless `only_urgent`, has waited one out."""
        try:
            # The first probe may only move the notice into the queue.
            if self._probe(self._anyone, self._tag) or self._probe(self._anyone, self._tag):
                self.receive()
        except self._mpi.Exception:
            library.failed_ranks(self._team.comm)  # which mends the probe; a wait names the rank
        if not self.has_any:
            return
        with self._lock:
            broke_off, waited_out, dead = map(
                self._heard.get, (_BROKE_OFF, _WAITED_OUT, _SAW_DEATH)
            )
        where = f"in an operation of {self._team.purpose}"
        if broke_off:
            how = f"was interrupted, or had an error {where}"
            raise MpirpcError(self._text(operation, broke_off[0], how))
        if dead and not only_urgent:
            raise self._team.lost_error(operation, dead[0], "has died")
        if waited_out and not only_urgent:
            raise _CameTooLate(self._text(operation, waited_out[0], f"gave up waiting {where}"))

    def check_received(self, operation: str, source: int, tag: int) -> None:
        """Raise if the sender of a message that has arrived may have changed it on the way."""
        self.check(operation, only_urgent=True)
        if self.has_any and source in self._heard.get(tag, ()):
            how = f"gave up on a send with tag {tag}, and may have changed its tensor since"
            raise MpirpcError(self._text(operation, source, how))

    def _tell(self, peers: Iterable[int], what: int, first: int) -> None:
        notice, dead = _NOTICE.pack(what, first), self._team.dead()
        quarantine.leak(notice)
        for peer in peers:
            if peer not in dead:
                with contextlib.suppress(self._mpi.Exception):
                    quarantine.leak(self._team.comm.Isend(notice, peer, self._tag))

    def receive(self) -> None:
        """Take the notices and labels that have arrived."""
        with self._lock:
            self.has_any = True  # so that another thread's `check` waits for the lock
            data, status = self._data, self._status
            while message := library.probe_any(self._team.comm, self._tag, status):
                message.Recv(data)
                if status.count == _NOTICE.size:
                    what, rank = _NOTICE.unpack_from(data)
                    self._heard.setdefault(what, []).append(rank)
                elif self.on_label is not None:
                    tag, dtype = _LABEL.unpack(data)
                    self.on_label(status.source, tag, dtype.rstrip(b"\0").decode())
            self.has_any = bool(self._heard)

    def _text(self, operation: str, rank: int, what_it_did: str) -> str:
        team = self._team
        return (
            f"rank {team.job_ranks[team.rank]}: {operation} cannot finish: rank "
            f"{team.job_ranks[rank]} {what_it_did}. Its own error says more."
        )
