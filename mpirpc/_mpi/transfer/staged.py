"""Flows with buffers on a GPU. Pieces are copied and sent side by side, and the host never waits.

Each piece is a generator, which yields while it waits for an event or for MPI. On the wire a piece
is the same as one of `bulk`, so either end may be on the CPU. Only over a link it is two empty
messages: one says that its slot is full, and the other is taken once the slot has been read.

Bytes count as sent or received only when the host has seen their copy end. So no stream of the
program waits for ours, and ours waits for none.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from mpirpc._memory import quarantine
from mpirpc._memory.gpu import buffers, ipc, streams
from mpirpc._memory.gpu.buffers import GpuLoan, ring
from mpirpc._memory.views import Loan, bytes_of, host_tensor
from mpirpc._mpi.transfer import routes
from mpirpc._mpi.transfer.routes import SharedArea

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm, Request

PIECE_BYTES = buffers.SLOT_BYTES  # at most
_PIECES_IN_FLIGHT = 8

_NOTHING = memoryview(b"")

Ends = tuple[str, str]  # the devices that a buffer goes from and to
Progress = Generator[None, None, None]


class GpuFlow:
    """Used as a flow of `bulk` is. `links` has an entry for each loan, or none at all."""

    def __init__(
        self,
        comm: Comm,
        peer: int,
        tag: int,
        loans: Sequence[Loan],
        piece_bytes: int,
        is_guarded: bool,
        links: Sequence[SharedArea | None],
    ) -> None:
        self.peer, self.pieces_moved = peer, 0
        self._comm, self._tag, self._loans, self._is_guarded = comm, tag, loans, is_guarded
        self._piece_bytes, self._links = piece_bytes, links or [None] * len(loans)
        self._gives_pointers = routes.gives_pointers()
        self._marks = [*{loan.ready for loan in loans if isinstance(loan, GpuLoan)}]
        self._unstarted = self._pieces()
        self._running: dict[int, Progress] = {}  # by number, oldest first
        self._turn = 0  # the piece that may post next
        self._slots = 0  # taken from the ring
        self._is_blocked = False
        self._queue_for_links()

    def _queue_for_links(self) -> None:
        """Only the sender has to do this."""

    def is_ready(self) -> bool:
        """Whether the device has finished what comes before this flow."""
        while self._marks and self._marks[-1].has_passed():
            self._marks.pop()
        return not self._marks

    @property
    def pieces_in_flight(self) -> int:
        """All that there may be while it cannot begin, so that no later flow does."""
        return _PIECES_IN_FLIGHT if self._is_blocked else len(self._running)

    @property
    def bytes_in_flight(self) -> int:
        return max(self._piece_bytes * len(self._running), 1)

    def post(self) -> None:
        """Nothing can be posted before it has been copied."""

    def advance(self) -> bool:
        self._is_blocked = not self._may_begin()
        if self._is_blocked:
            return False
        running = self._running
        while True:
            while len(running) < _PIECES_IN_FLIGHT and (piece := next(self._unstarted, None)):
                running[piece[0]] = piece[1]
            if not running:
                return True
            before = self.pieces_moved
            for number, progress in list(running.items()):
                if next(progress, True):
                    del running[number]
                    self.pieces_moved += 1
            if self.pieces_moved == before:
                return False

    def abandon(self) -> None:
        slots, self._slots = self._slots, 0
        ring.write_off(slots)
        if self._running:
            quarantine.leak(self)

    def _may_begin(self) -> bool:
        return self.is_ready()

    def _pieces(self) -> Iterator[tuple[int, Progress]]:
        number = 0
        for loan, link in zip(self._loans, self._links, strict=True):
            length = ipc.SLOT_BYTES if link else self._piece_bytes
            for at in range(0, len(loan.view), length):
                cut = slice(at, at + length)
                if link:
                    yield number, self._move_over_link(number, loan, cut, link)
                elif isinstance(loan, GpuLoan) and not self._gives_pointers:
                    yield number, self._move_through_host(number, loan, cut)
                else:
                    yield number, self._move_in_place(number, loan, cut)
                number += 1
        if self._is_guarded:
            yield number, self._move_verdict(number)

    def _move_through_host(self, number: int, loan: GpuLoan, cut: slice) -> Progress:
        size = len(loan.view[cut])
        while (room := (slot := ring.take())) is None:
            # Slow peers may hold the whole ring. The oldest piece makes do with pageable memory.
            if number == next(iter(self._running)):
                with contextlib.suppress(MemoryError):
                    room = host_tensor((size,), torch.uint8)
                    break
            yield
        self._slots += slot is not None
        yield from self._move_through(room[:size], number, loan, cut)
        if slot is not None:
            self._slots -= 1
            ring.give_back(slot)

    def _await_turn(self, number: int) -> Progress:
        while self._turn != number:
            yield

    def _post_and_wait(
        self, number: int, start: Callable[..., Request], view: memoryview
    ) -> Progress:
        """Post the piece's last message, and see it through."""
        yield from self._await_turn(number)
        request = start(view, self.peer, self._tag)
        self._turn += 1
        while not request.Test():
            yield

    def _move_in_place(self, number: int, loan: Loan, cut: slice) -> Progress:
        raise NotImplementedError

    def _move_through(self, room: torch.Tensor, number: int, loan: GpuLoan, cut: slice) -> Progress:
        raise NotImplementedError

    def _move_over_link(self, number: int, loan: Loan, cut: slice, link: SharedArea) -> Progress:
        raise NotImplementedError

    def _move_verdict(self, number: int) -> Progress:
        raise NotImplementedError


class GpuOutflow(GpuFlow):
    def _queue_for_links(self) -> None:
        for link in filter(None, set(self._links)):
            link.flows.append(self)

    def advance(self) -> bool:
        if not super().advance():
            return False
        for link in filter(None, set(self._links)):
            link.flows.remove(self)
        return True

    def _may_begin(self) -> bool:
        return self.is_ready() and all(link.flows[0] is self for link in self._links if link)

    def _move_in_place(self, number: int, loan: Loan, cut: slice) -> Progress:
        yield from self._await_turn(number)
        view = loan.view[cut] if loan.is_intact() else _NOTHING
        yield from self._post_and_wait(number, self._comm.Issend, view)

    def _move_through(self, room: torch.Tensor, number: int, loan: GpuLoan, cut: slice) -> Progress:
        if loan.is_intact():
            yield from _copy_out(room, loan.tensor[cut])
        yield from self._post_and_wait(number, self._comm.Issend, bytes_of(room))

    def _move_over_link(self, number: int, loan: Loan, cut: slice, link: SharedArea) -> Progress:
        assert isinstance(loan, GpuLoan)
        while next(iter(self._running)) <= number - ipc.SLOTS:
            yield
        if loan.is_intact():
            piece = loan.tensor[cut]
            yield from _copy_out(link.area.slots[number % ipc.SLOTS][: len(piece)], piece)
        yield from self._await_turn(number)
        is_full = self._comm.Isend(_NOTHING, self.peer, self._tag)
        yield from self._post_and_wait(number, self._comm.Issend, _NOTHING)
        while not is_full.Test():
            yield

    def _move_verdict(self, number: int) -> Progress:
        while len(self._running) > 1:
            yield
        is_intact = all(loan.is_unchanged() for loan in self._loans)
        yield from self._post_and_wait(number, self._comm.Issend, memoryview(bytes([is_intact])))


class GpuInflow(GpuFlow):
    """What comes over a link for a loan that is not on a GPU is dropped."""

    is_intact = True

    def _move_in_place(self, number: int, loan: Loan, cut: slice) -> Progress:
        yield from self._post_and_wait(number, self._comm.Irecv, loan.view[cut])

    def _move_through(self, room: torch.Tensor, number: int, loan: GpuLoan, cut: slice) -> Progress:
        yield from self._post_and_wait(number, self._comm.Irecv, bytes_of(room))
        if loan.is_intact():
            yield from _copy_in(loan.tensor[cut], room)

    def _move_over_link(self, number: int, loan: Loan, cut: slice, link: SharedArea) -> Progress:
        yield from self._await_turn(number)
        is_full = self._comm.Irecv(bytearray(), self.peer, self._tag)
        while not is_full.Test():
            yield
        if isinstance(loan, GpuLoan):
            piece = loan.tensor[cut]
            yield from _copy_in(piece, link.area.slots[number % ipc.SLOTS][: len(piece)])
        yield from self._post_and_wait(number, self._comm.Irecv, memoryview(bytearray()))

    def _move_verdict(self, number: int) -> Progress:
        verdict = bytearray(1)
        yield from self._post_and_wait(number, self._comm.Irecv, memoryview(verdict))
        self.is_intact = bool(verdict[0])


def allocate(size: int, device: torch.device) -> GpuLoan:
    """Return new memory on a GPU for a flow to fill. Raises Shortage if there is no room."""
    prepare(device)
    with streams.on(stream := streams.own_stream(device, "in")):
        return GpuLoan(buffers.new_bytes(size, device), streams.Mark(stream))


def prepare(device: torch.device) -> None:
    """Call this before a flow with that device, while a Shortage can still fail it cleanly."""
    open_streams(device)
    if not routes.gives_pointers():
        ring.fill(device)


@functools.cache
def open_streams(device: torch.device) -> None:
    """The first streams take memory on the device, and so does a context."""
    with buffers.room_on(device):
        for purpose in ("in", "out"):
            streams.Mark(streams.own_stream(device, purpose))


def _copy_out(slot: torch.Tensor, piece: torch.Tensor) -> Progress:
    copied = _start_copy(slot, piece, streams.own_stream(piece.device, "out"))
    while not copied.has_passed():
        yield


def _copy_in(piece: torch.Tensor, slot: torch.Tensor) -> Progress:
    copied = start_copy_in(piece, slot)
    while not copied.has_passed():
        yield


def start_copy_in(piece: torch.Tensor, slot: torch.Tensor) -> streams.Mark:
    return _start_copy(piece, slot, streams.own_stream(piece.device, "in"))


def _start_copy(into: torch.Tensor, source: torch.Tensor, stream: torch.Stream) -> streams.Mark:
    # In this mode any tensor may be written, whichever mode made it.
    with streams.on(stream), torch.inference_mode():
        into.copy_(source, non_blocking=True)
    return streams.Mark(stream)
