"""The backend's sends and receives. They do not queue behind collectives.

MPI moves a message only while somebody tests it. A thread that waits for a transfer tests it
itself, and the group's polling thread tests those that nobody waits for. That thread exists only
while there are such transfers.

An interrupted transfer fails its group. torch's `send` and `recv` drop their handle, so the program
could not tell whether the message went, and its next message could take this one's place.

A transfer's `_testing` guards its message. `Transfers._lock` guards the start and the end of the
polling thread.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from mpirpc._memory import quarantine
from mpirpc._memory.gpu.buffers import Shortage
from mpirpc._memory.views import check_intact, is_out_of_memory
from mpirpc._mpi import library
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.transfer.failures import Notices, explained, is_interruption
from mpirpc._mpi.transfer.p2p import GpuReceive, GpuSend, P2pReceive, P2pSend, Port
from mpirpc._mpi.waiting import POLLS_PER_CHECK, in_bursts, wait_until
from mpirpc.distributed._access import TensorAccess
from mpirpc.distributed._queue import GroupState
from mpirpc.distributed._work import Outputs, Work
from mpirpc.errors import LimitError, MpirpcError

_NAP = 0.001
_SHORT_NAP = 0.00005  # while a flow moves, since each of its pieces takes several polls
_LINGER = 0.2  # the idle thread stays this long: starting it costs more than a small transfer
_CANCEL_SECONDS = 1.0
_BYTES = str(torch.uint8)  # a tensor of this dtype stands for the raw bytes of any other

_log = logging.getLogger("mpirpc.distributed")


class Transfer(Work):
    """One send or receive, and its handle."""

    def __init__(
        self,
        owner: Transfers,
        tensor: torch.Tensor,
        peer: int | None,
        tag: int,
        sending: bool,
        end_profile: Callable[[], None] | None,
    ) -> None:
        name = "send" if sending else "recv"
        whom = "any rank" if peer is None else f"rank {owner.team.job_ranks[peer]}"
        self._operation = f"{name} {'to' if sending else 'from'} {whom} with tag {tag}"
        self._access = access = TensorAccess(name, [tensor])
        super().__init__(
            f"{owner.state.who}: {self._operation}", [tensor], access.device, end_profile
        )
        self.sending, self._peer, self._owner = sending, peer, owner
        # Reentrant, since a signal's handler may destroy the group.
        self._testing = threading.RLock()
        self._is_posted = False
        self._polls = 0
        self._settled = False  # the outcome is known, and MPI must not be asked again
        self._outcome: BaseException | None = None
        self.watched = False  # it has a future, and so a thread of its own that waits for it
        self._message: Any  # a P2pSend if it is `sending`, and else a P2pReceive
        if access.device is not None:
            self._message, length = self._on_gpu(tensor, peer, tag), tensor.nbytes
        else:
            # A receive uses `update` and not `write`, since a short message must leave the rest of
            # the tensor as it was.
            buffer = access.read(tensor) if sending else access.update(tensor)
            kind: Any = P2pSend if sending else P2pReceive
            self._message, length = kind(owner.port, buffer, peer, tag), len(buffer)
        self._dtype = str(tensor.dtype)
        if sending:
            self._message.label = self._dtype
        self._test_message = in_bursts(self._message.test, length)

    def _on_gpu(self, tensor: torch.Tensor, peer: Any, tag: int) -> P2pSend | P2pReceive:
        try:
            loan = self._access.lend(tensor, is_written=not self.sending)
            return (GpuSend if self.sending else GpuReceive)(self._owner.port, loan, peer, tag)
        except Shortage as error:
            raise LimitError(f"{self.title} cannot begin: this rank has {error}") from None

    def advance(self) -> bool:
        """Post the message or test it, and return whether the transfer has finished or failed."""
        with self._testing:
            try:
                if not (self._settled or self._test()):
                    return False
                self._settled = True
            except BaseException as error:
                is_foreseen = isinstance(error, MpirpcError | self._owner.mpi_error)
                self._break_off(error, fails_group=not is_foreseen or is_interruption(error))
                if is_interruption(error) and not is_out_of_memory(error):
                    raise
        self.finish(self._outcome)
        return True

    def _test(self) -> bool:
        """Return whether the message is through. Raise if it never can be."""
        owner = self._owner
        if owner.state.stops_messages:
            owner.state.refuse(self._operation)
        check_intact(self._access.lent)  # before MPI gets a chance to touch freed memory
        if not self._is_posted:
            if self.sending:  # or the send could overwrite a tensor of a rank that has given up
                owner.notices.check(self._operation, only_urgent=True)
                if owner.may_outlive_peers:  # MPI lets a small send to a dead rank succeed
                    owner.team.check_alive(self._operation, self._peer)
            self._is_posted = True
            (owner.port.send if self.sending else owner.port.receive)(self._message)
        if self._test_message():
            self._deliver()
            return True
        self._polls += 1
        if not self._polls % POLLS_PER_CHECK:
            message = self._message
            source = self._peer if self.sending or message.flow is None else message.source
            if self.sending or source is None:
                owner.notices.check(self._operation, only_urgent=True)
            else:  # if the sender has given up, what its GPU had yet to send will never come
                owner.notices.check_received(self._operation, source, message.tag)
        return False

    def stop(self, error: BaseException) -> None:
        """Fail this transfer and its group, because an exception has left a call for it halfway."""
        with self._testing:
            self._break_off(error, fails_group=True)
        self.finish(self._outcome)

    def _break_off(self, error: BaseException, fails_group: bool) -> None:
        """Settle the transfer with this error, unless it already has an outcome."""
        if self._is_posted and not self._settled:
            self._quarantine()
        if fails_group:
            self._owner.state.fail(self._operation, error)
        if self._settled:
            return
        peers = None if self._peer is None else [self._peer]
        outcome = explained(error, self._owner.team, self._operation, peers)
        if outcome is error and is_interruption(error):
            outcome = MpirpcError(f"{self.title} was stopped by {error!r}")
        self._outcome, self._settled = outcome, True
        if not self.sending:
            with contextlib.suppress(self._owner.mpi_error):  # `error` says more
                self._message.cancel()

    def give_up(self, error: BaseException) -> None:
        """Fail with this error. A receive is withdrawn, so that it takes no later message."""
        with self._testing:
            if not self._settled:
                ended = False
                if not self.sending:
                    with contextlib.suppress(self._owner.mpi_error):  # `error` says more
                        self._message.cancel()
                        ended = wait_until(self._message.test, _CANCEL_SECONDS)
                if not ended:
                    self._quarantine()
                if not ended or self._message.was_cancelled:
                    self._outcome, self._settled = error, True
        self.advance()  # which delivers a message that came before it could be withdrawn

    def _quarantine(self) -> None:
        """Leak the memory, which MPI may still use. A send's peer is told not to trust its data."""
        quarantine.leak((self._access, self._message))
        self._owner.clean = False
        if self.sending and self._peer is not None:
            self._owner.notices.disown_send(self._peer, self._message.tag)
        self._message.abandon()

    def finish(self, error: BaseException | None = None) -> None:
        self._owner.pending.pop(self, None)
        super().finish(error)

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException as error:
            if is_interruption(error):
                self.stop(error)
            raise

    def is_completed(self) -> bool:
        return self.advance()

    def source_rank(self) -> int:
        if self.sending or not self.is_success():
            raise MpirpcError(f"{self.title}: only a completed receive has a source rank")
        return self._message.source

    def get_future(self) -> Outputs:
        future = super().get_future()
        if not (self._done or self.watched):
            # It may be that nobody ever waits for this transfer, so a thread of its own applies the
            # group's timeout. That thread also runs the callbacks, so one that blocks holds up no
            # other transfer.
            threading.Thread(target=self._watch, name="mpirpc-transfer", daemon=True).start()
            self.watched = True
        return future

    def _watch(self) -> None:
        self.adopt_device()
        self._block()
        self._settle()  # in case an exception stopped the thread that finished

    def _deliver(self) -> None:
        """Check that the finished message can be trusted, and copy it to its tensor if needed."""
        if not self.sending:
            message = self._message
            self._owner.notices.check_received(self._operation, message.source, message.tag)
            if message.label != self._dtype and _BYTES not in (message.label, self._dtype):
                sender = self._owner.team.job_ranks[message.source]
                raise MpirpcError(
                    f"{self.title} failed: rank {sender} sent {message.label}, and the tensor that "
                    f"receives it is {self._dtype}"
                )
        check_intact(self._access.lent)
        if self._access.has_results:
            with self._access.after_stream():
                self._access.finish(self.title)

    def _block(self, seconds: float | None = None) -> None:
        """Wait for the transfer.

        If `seconds` is shorter than the group's timeout, running out of it only raises, and the
        transfer goes on. Any other timeout gives the transfer up.
        """
        team = self._owner.team
        if seconds is not None and (team.timeout is None or seconds < team.timeout):
            if not wait_until(self.advance, seconds):
                raise self._still_running(seconds)
            return
        peers = [] if self._peer is None else [self._peer]
        try:
            team.wait_for(self.advance, self._operation, timeout=seconds, peers=peers)
        except MpirpcError as error:
            if is_interruption(error):
                raise
            self.give_up(error)


class Transfers:
    """One group's transfers in progress. Holding them here keeps their tensors alive."""

    def __init__(self, team: Team, state: GroupState, notices: Notices) -> None:
        self.team, self.state, self.notices, self.port = team, state, notices, Port(team, notices)
        self.mpi_error: type[Exception] = library.start().Exception
        self.may_outlive_peers = library.tolerates_faults()
        self.pending: dict[Transfer, None] = {}
        self.clean = True  # no transfer has left a message or a buffer with MPI
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._last_added = 0.0
        self._closed = threading.Event()

    def add(self, transfer: Transfer) -> None:
        """Start a transfer, and leave it to the polling thread unless it finishes at once."""
        try:
            if transfer.advance():
                return
            with self._lock:
                self.pending[transfer] = None
                self._last_added = time.monotonic()
                if self._thread is None:
                    thread = threading.Thread(
                        target=self._poll, name="mpirpc-transfers", daemon=True
                    )
                    thread.start()
                    self._thread = thread
        except BaseException as error:
            transfer.stop(error)
            raise

    def close(self, *, deliver: bool) -> None:
        """Wait for the sends if `deliver` is set, and give up on all other transfers."""
        for transfer in sorted(self.pending.copy(), key=lambda each: not each.sending):
            if deliver and transfer.sending:
                try:
                    transfer.wait()
                except MpirpcError as error:
                    _log.warning("a message was not delivered before its group ended: %s", error)
            elif not transfer.advance():
                transfer.give_up(MpirpcError(f"{transfer.title}: its group was destroyed"))
        self._closed.set()
        if (thread := self._thread) is not None:
            thread.join()

    def _poll(self) -> None:
        while not self._closed.wait(self._nap()):
            self._advance_all()
            with self._lock:
                if not self.pending and time.monotonic() > self._last_added + _LINGER:
                    self._thread = None
                    return

    def _nap(self) -> float:
        return _SHORT_NAP if time.monotonic() < self.port.moved_at + 2 * _NAP else _NAP

    def _advance_all(self) -> None:
        for transfer in self.pending.copy():
            if not transfer.watched:
                transfer.advance()
