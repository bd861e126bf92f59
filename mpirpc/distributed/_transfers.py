"""Sends and receives. They are posted at once, and do not queue behind collectives.

Whoever waits for a transfer polls it, and a thread polls those that nobody waits for. A transfer's
`_testing` guards its message. `Transfers._lock` guards the start and the end of the thread.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable

import torch

from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.transfer.p2p import Port
from mpirpc._mpi.waiting import wait_until
from mpirpc.distributed._access import TensorAccess, abandon
from mpirpc.distributed._work import Work, explained
from mpirpc.errors import MpirpcError

_NAP = 0.001
_LINGER = 0.2  # starting the thread costs more than a small transfer does
_CANCEL_SECONDS = 1.0

_log = logging.getLogger("mpirpc.distributed")


class Transfer(Work):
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
        super().__init__(f"{owner.who}: {self._operation}", [tensor], access.device, end_profile)
        self.sending, self._peer, self._owner = sending, peer, owner
        self._testing = threading.Lock()
        self._settled = False  # MPI is not to be asked again
        self.watched = False  # a thread of its own waits for it
        with access.after_stream():
            if sending and peer is not None:
                self._message = owner.port.send(access.read(tensor), peer, tag)
            else:  # `update`, since a message may be shorter than the tensor
                self._message = owner.port.receive(access.update(tensor), peer, tag)

    def advance(self) -> bool:
        """Test the message, and finish if it is through."""
        with self._testing:
            if self._settled:
                return self._done
            error = None
            try:
                if not self._message.test():
                    return False
                self._deliver()
            except Exception as failure:
                abandon(self._access)
                error = explained(failure, self.title)
            self._settled = True
        self.finish(error)
        return True

    def give_up(self, error: BaseException) -> None:
        """Fail with this error. A receive is withdrawn, so that it takes no later message."""
        with self._testing:
            if self._settled:
                return
            self._settled = True
            outcome: BaseException | None = error
            ended = False
            if not self.sending:
                with contextlib.suppress(RuntimeError):  # MPI's own errors add nothing here
                    self._message.cancel()
                    ended = wait_until(self._message.test, _CANCEL_SECONDS)
            if not ended:
                abandon((self._access, self._message))
                self._owner.clean = False
            elif not self._message.was_cancelled:
                self._deliver()
                outcome = None
        self.finish(outcome)

    def finish(self, error: BaseException | None = None) -> None:
        self._owner.pending.pop(self, None)
        super().finish(error)

    def is_completed(self) -> bool:
        return self.advance()

    def source_rank(self) -> int:
        if self.sending or not self.is_success():
            raise MpirpcError(f"{self.title}: only a completed receive has a source rank")
        return self._message.source

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        future = super().get_future()
        if not (self._done or self.watched):
            # That thread applies the group's timeout, and callbacks that block hold up no others.
            self.watched = True
            threading.Thread(target=self._block, name="mpirpc-transfer", daemon=True).start()
        return future

    def _deliver(self) -> None:
        with self._access.after_stream():
            self._access.finish()

    def _block(self, seconds: float | None = None) -> None:
        team = self._owner.team
        if seconds is not None and (team.timeout is None or seconds < team.timeout):
            if not wait_until(self.advance, seconds):
                raise self._still_running(seconds)
            return
        peers = [] if self._peer is None else [self._peer]
        try:
            team.wait_for(self.advance, self._operation, timeout=seconds, peers=peers)
        except MpirpcError as error:
            self.give_up(error)
            super()._block(None)  # another thread may be the one that finishes


class Transfers:
    """One group's transfers in progress. Holding them here keeps their tensors alive."""

    def __init__(self, team: Team, who: str) -> None:
        self.team, self.who, self.port = team, who, Port(team)
        self.pending: dict[Transfer, None] = {}
        self.clean = True
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._last_added = 0.0
        self._closed = threading.Event()

    def add(self, transfer: Transfer) -> None:
        if transfer.advance():
            return
        with self._lock:
            self.pending[transfer] = None
            self._last_added = time.monotonic()
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._poll, name="mpirpc-transfers", daemon=True
                )
                self._thread.start()

    def close(self, *, deliver: bool) -> None:
        """Withdraw the receives. Sends are first waited for, if `deliver` is set."""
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
        while not self._closed.wait(_NAP):
            self._advance_all()
            with self._lock:
                if not self.pending and time.monotonic() > self._last_added + _LINGER:
                    self._thread = None
                    return

    def _advance_all(self) -> None:
        for transfer in self.pending.copy():
            if not transfer.watched:
                transfer.advance()
