"""Flows whose buffers are on a GPU. Pieces are copied and sent side by side, and nothing blocks.

A flow waits until the device has finished the work that comes before it, and then moves up to 8
pieces at a time. A piece takes one of the routes of `routes.py`:

             sender                            wire            receiver
    host     GPU --copy--> pinned slot   ---- the piece --->   pinned slot --copy--> GPU
    mpi      GPU                         ---- the piece --->   GPU
    ipc      GPU --copy--> shared slot   ---- "full" ------>   shared slot --copy--> GPU
             may fill the slot again     ---- "read" ------>   (received only after that copy)

On the first two routes the wire looks as it does in `bulk.py`, verdict included, so the other end
may be a flow of that kind. On the ipc route both messages are empty. The second is a synchronous
send, so its completion tells the sender that the slot has been read.

Why stage at all? Most MPI libraries cannot read a GPU's memory. One copy of a whole tensor to the
host would need as much pinned memory, and the network would be idle during it. With pieces, the
copy of one overlaps the send of another, through a small ring of slots.

Why poll events? If our stream waited for one of the program's, or the reverse, one slow kernel or
one slow peer would hold up all other transfers, or the program. So the host tests each event, and
bytes count as sent or received only once it has seen their copy end. Each piece is a generator,
which yields whenever it would have to wait for an event or for MPI.

`flows.py` opens a flow, and describes the interface. There is no lock: one thread at a time may use
a flow.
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

Ends = tuple[str, str]  # the names of the devices that a buffer goes from and to
# The moving of one piece. It yields while it has to wait, and ends when the piece is done.
Progress = Generator[None, None, None]


class GpuFlow:
    """What both ends share. `links` has an entry for each loan, or is empty if there are none."""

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
        # The events that must pass before the flow may begin.
        self._marks = [*{loan.ready for loan in loans if isinstance(loan, GpuLoan)}]
        self._unstarted = self._pieces()
        self._running: dict[int, Progress] = {}  # the started pieces by number, oldest first
        # The number of the piece that may post next. All pieces have one tag, so MPI matches them
        # by their order, even though their copies may end in another.
        self._turn = 0
        self._slots = 0  # how many of the ring's slots this flow holds
        self._is_blocked = False
        self._queue_for_links()

    def _queue_for_links(self) -> None:
        """Get in line for the links that this flow uses. Only a sender has to."""

    def is_ready(self) -> bool:
        """Return whether the device has finished the work that comes before this flow."""
        while self._marks and self._marks[-1].has_passed():
            self._marks.pop()
        return not self._marks

    @property
    def pieces_in_flight(self) -> int:
        """While this flow is blocked it reports the maximum, so that no later flow overtakes it."""
        return _PIECES_IN_FLIGHT if self._is_blocked else len(self._running)

    @property
    def bytes_in_flight(self) -> int:
        return max(self._piece_bytes * len(self._running), 1)

    def post(self) -> None:
        """Do nothing: a piece cannot be posted before it has been copied."""

    def advance(self) -> bool:
        """Move what can move now, and return whether the flow has ended."""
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
                has_ended = next(progress, True)  # a piece that has to wait yields None
                if has_ended:
                    del running[number]
                    self.pieces_moved += 1
            if self.pieces_moved == before:
                return False

    def abandon(self) -> None:
        """Give up. MPI may still use the running pieces' memory, so it is leaked."""
        slots, self._slots = self._slots, 0
        ring.write_off(slots)
        if self._running:
            quarantine.leak(self)

    def _may_begin(self) -> bool:
        return self.is_ready()

    def _pieces(self) -> Iterator[tuple[int, Progress]]:
        """Yield each piece's number and generator. The verdict, if any, is the last piece."""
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
        """Take a pinned slot from the ring, move the piece through it, and give it back."""
        size = len(loan.view[cut])
        while (room := (slot := ring.take())) is None:
            # Flows to slow peers may hold the whole ring. So that this flow still moves, its oldest
            # piece makes do with pageable memory.
            if number == next(iter(self._running)):
                with contextlib.suppress(MemoryError):
                    room = host_tensor((size,), torch.uint8)
                    break
            yield
        if slot is not None:
            self._slots += 1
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
        """Post the piece's last message when its turn comes, and wait for it to complete."""
        yield from self._await_turn(number)
        request = start(view, self.peer, self._tag)
        self._turn += 1
        while not request.Test():
            yield

    def _move_in_place(self, number: int, loan: Loan, cut: slice) -> Progress:
        """Give MPI the buffer's own memory: it is on the host, or the route is "mpi"."""
        raise NotImplementedError

    def _move_through(self, room: torch.Tensor, number: int, loan: GpuLoan, cut: slice) -> Progress:
        """Move a piece by way of `room`, which is host memory of its size."""
        raise NotImplementedError

    def _move_over_link(self, number: int, loan: Loan, cut: slice, link: SharedArea) -> Progress:
        """Move a piece through a slot of GPU memory that both ranks share."""
        raise NotImplementedError

    def _move_verdict(self, number: int) -> Progress:
        """Move the byte that says whether the sender's memory stayed unchanged."""
        raise NotImplementedError


class GpuOutflow(GpuFlow):
    """The sending end. It uses a link only once the flows before it on that link have ended."""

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
        # Wait until the earlier piece that used this slot is done.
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
        # The verdict covers all other pieces, so it waits for them.
        while len(self._running) > 1:
            yield
        is_intact = all(loan.is_unchanged() for loan in self._loans)
        yield from self._post_and_wait(number, self._comm.Issend, memoryview(bytes([is_intact])))


class GpuInflow(GpuFlow):
    """The receiving end.

    A loan that has a link but is not on a GPU is one of a `Sink`, and its pieces are dropped.
    """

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
    """Allocate what a flow on this device needs. Call it before the flow is opened.

    A Shortage can then still fail the transfer cleanly, before the peer depends on it.
    """
    open_streams(device)
    if not routes.gives_pointers():
        ring.fill(device)


@functools.cache
def open_streams(device: torch.device) -> None:
    """Make our streams now. They take memory on the device, and so does its context.

    Also run the kernels that join and split small tensors. CUDA loads a kernel at its first launch,
    and may then wait for everything that runs on the device, such as a collective.
    """
    with buffers.room_on(device):
        for purpose in ("in", "out"):
            streams.Mark(streams.own_stream(device, purpose))
        with streams.on(streams.own_stream(device, "out")):
            parts = [buffers.new_bytes(size, device) for size in (16, 3)]
            torch.split_with_sizes_copy(torch.cat(parts), [16, 3], out=parts)


def _copy_out(slot: torch.Tensor, piece: torch.Tensor) -> Progress:
    copied = _start_copy(slot, piece, streams.own_stream(piece.device, "out"))
    while not copied.has_passed():
        yield


def _copy_in(piece: torch.Tensor, slot: torch.Tensor) -> Progress:
    copied = start_copy_in(piece, slot)
    while not copied.has_passed():
        yield


def start_copy_in(piece: torch.Tensor, slot: torch.Tensor) -> streams.Mark:
    """Start to copy a slot into a piece on the GPU. The mark passes when the copy has ended."""
    return _start_copy(piece, slot, streams.own_stream(piece.device, "in"))


def _start_copy(into: torch.Tensor, source: torch.Tensor, stream: torch.Stream) -> streams.Mark:
    # In inference mode any tensor may be written to, whichever mode it was made in.
    with streams.on(stream), torch.inference_mode():
        into.copy_(source, non_blocking=True)
    return streams.Mark(stream)
