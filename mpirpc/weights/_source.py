"""A version as a saved state whose files are the publishing ranks, and how its pieces travel.

A rank gets the boxes that it wants in *batches*, each from one publishing rank. It takes a batch
from shared memory if it can map that rank's slot, and asks for it in a call otherwise.

A rank keeps the batches that it last received, so that it can be a *relay*: the rank at the same
position in a later replica, which wants the same batches, may be sent here for them. That replica
has pinned the version itself, so whatever the relay read before then is sound, and so is what it
reads from shared memory meanwhile. If the relay is slow, lost, or has other batches by now, the
publishers are asked instead.
"""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

import mpirpc
from mpirpc._memory.views import DTYPES, dtype_name
from mpirpc._protocol.versions import Reader
from mpirpc._state.plan import Stored
from mpirpc._state.source import File, Read, SavedValue, Source
from mpirpc._state.tree import tree_of
from mpirpc._state.values import Path, decode
from mpirpc.errors import DeadlineError, WorkerLostError
from mpirpc.rpc.internal import Future, Latch, error_of, wait
from mpirpc.sharding.internal import Box, boxes_between, cells_in
from mpirpc.weights import _store
from mpirpc.weights._slot import MappedSlot, SlotAddress, Wanted, check_cast, packed
from mpirpc.weights._store import Outline, VersionInfo

BATCH_BYTES = 16 << 20
BATCH_PIECES = 1024

Wants = list[tuple[str, Box, str]]  # for each read: a name, a box, and the dtype to send it in


class PieceBatch(NamedTuple):
    """The pieces that one call brings."""

    worker: int
    wanted: list[Wanted]
    places: list[tuple[int, Box]]  # for each: the number of its read, and its box in the tensor


class Version(Source):
    format = "live weights"
    foreign = False
    verb, lacks = "published", "is not published"

    def __init__(self, name: str, info: VersionInfo, outline: Outline, seconds: float) -> None:
        super().__init__(name)
        self.info, self.outline, self.tensors = info, outline, outline.tensors
        self.tree = tree_of(self, outline.tree, outline.tensors, self._value_at)
        self.is_fetched = False
        self._seconds = seconds

    def _value_at(self, _: object, path: Path) -> SavedValue:
        """Versions share an outline, and each has values of its own."""
        return SavedValue(lambda: decode(self.info.values[path]))

    def _open_file(self, number: int) -> File:
        raise TypeError("the pieces of live weights are read in batches")

    def part(self, stored: Stored, box: Box, dtype: torch.dtype) -> torch.Tensor:
        """Fetch a box at once, for a match that compares what was published for tied tensors.

        The match in `apply` must not communicate, so it gets zeros: the fetch has compared them.
        """
        tensor = torch.zeros(box.sizes, dtype=dtype, device="cpu")
        wants = [] if self.is_fetched else [(stored.name, box, stored.dtype)]
        for worker, wanted, places in batches(self.outline, wants):
            arguments = (self.path, self.info.slot, wanted)
            pieces = mpirpc.rpc_sync(worker, _store.read, arguments, timeout=self._seconds)
            for (_, place), piece in zip(places, pieces, strict=True):
                place.view(tensor, box).copy_(piece)
        return tensor


def wants_of(reads: Iterable[Read]) -> Wants:
    """A cast to a dtype that is no wider is left to the publisher, so that fewer bytes travel."""
    return [
        (
            stored.name,
            box,
            dtype_name(into.dtype)
            if into.itemsize <= DTYPES[stored.dtype].itemsize
            else stored.dtype,
        )
        for stored, box, into in reads
    ]


def batches(outline: Outline, wants: Wants, start: float = 0) -> list[PieceBatch]:
    """Return the calls that bring some boxes, going round the publishing ranks.

    `start`, from 0 to 1, says how far round to begin, so that readers do not all ask the same rank.
    """
    by_holder: dict[int, list[PieceBatch]] = {}
    sizes: dict[int, int] = {}  # of each holder's last batch
    for number, (name, box, dtype) in enumerate(wants):
        itemsize = DTYPES[dtype].itemsize
        for cell, holder in cells_in(outline.tensors[name].layout, box):
            worker = outline.workers[holder % outline.job_size]
            mine = by_holder.setdefault(worker, [])
            for piece in _cut(box.overlap(cell), BATCH_BYTES // itemsize):
                size = piece.volume * itemsize
                if (
                    not mine
                    or sizes[worker] + size > BATCH_BYTES
                    or len(mine[-1][1]) >= BATCH_PIECES
                ):
                    mine.append(PieceBatch(worker, [], []))
                    sizes[worker] = 0
                mine[-1].wanted.append((name, cell.offsets, *piece.within(cell), dtype))
                mine[-1].places.append((number, piece))
                sizes[worker] += size
    lines: Sequence[list[PieceBatch]] = [by_holder[worker] for worker in sorted(by_holder)]
    first = int(start * len(lines))
    lines = [*lines[first:], *lines[:first]]
    turns = range(max(map(len, lines), default=0))
    return [line[turn] for turn in turns for line in lines if turn < len(line)]


def _cut(box: Box | None, most: int) -> Iterator[Box]:
    if box is None:
        return
    if box.volume <= most:
        yield box
        return
    for at in range(0, box.volume, most):
        for corner, sizes in boxes_between(box.sizes, at, min(at + most, box.volume)):
            yield Box(tuple(map(sum, zip(corner, box.offsets, strict=True))), sizes)


class HostSlots:
    """The slots of one version that this rank can map. It holds each from its first use on."""

    def __init__(self, addresses: Mapping[int, SlotAddress | None]) -> None:
        self._addresses = addresses
        self._opened: dict[int, MappedSlot | None] = {}

    def views(self, batch: PieceBatch) -> list[torch.Tensor] | None:
        """Return a batch's pieces with no copy and no cast, or None if a call must bring them."""
        if batch.worker not in self._opened:
            self._opened[batch.worker] = MappedSlot.open(self._addresses[batch.worker])
        slot, pieces = self._opened[batch.worker], []
        for name, corner, offsets, sizes, dtype in batch.wanted:
            if slot is None or (name, corner) not in slot.table:
                return None
            pieces.append(slot.view((name, corner), offsets, sizes))
            check_cast(name, pieces[-1], dtype)
        return pieces

    def copies(self, batch: PieceBatch) -> list[torch.Tensor] | None:
        """Return a batch's pieces as a call would bring them, or None if a call must."""
        if (views := self.views(batch)) is None:
            return None
        pairs = zip(views, batch.wanted, strict=True)
        return [packed(view, dtype, must_copy=True) for view, (*_, dtype) in pairs]


_IN_FLIGHT = 4
_PATIENCE_SECONDS = 2.0  # how long a relay may keep a reader waiting for each batch


class Relay(NamedTuple):
    reader: Reader
    worker: int


class Received:
    """The batches of one fetch. `contents` names the version, and the pieces that were wanted."""

    def __init__(
        self,
        contents: Hashable,
        batches: Sequence[PieceBatch],
        addresses: Mapping[int, SlotAddress | None],
    ) -> None:
        self.contents, self.batches, self.addresses = contents, batches, addresses
        # None for a batch that has not arrived, or that a pull takes straight from shared memory.
        self.pieces: list[Sequence[torch.Tensor] | None] = [None] * len(batches)
        self.arrivals = [Latch() for _ in batches]

    def finish(self) -> None:
        """Wake the readers that wait for batches which will now never come."""
        for arrival in self.arrivals:
            arrival.set()


# A rank enters its batches here before its replica can be named as a relay.
kept: weakref.WeakValueDictionary[Reader, Received] = weakref.WeakValueDictionary()


def hand_on(reader: Reader, contents: Hashable, number: int) -> Sequence[torch.Tensor] | None:
    """On a relay: return one batch, or None if the publishers must be asked for it."""
    if (received := kept.get(reader)) is None or received.contents != contents:
        return None
    wait(received.arrivals[number], time.monotonic() + _PATIENCE_SECONDS)
    if (pieces := received.pieces[number]) is not None:
        return pieces
    return HostSlots(received.addresses).copies(received.batches[number])


def receive(
    received: Received,
    name: str,
    slot: int,
    batches: Sequence[PieceBatch],
    relay: Relay | None,
    deadline: float,
) -> None:
    """Ask for the batches that have not arrived, with a few calls in flight."""
    asked: deque[tuple[int, bool, Future[Any]]] = deque()
    waiting = deque(at for at, arrival in enumerate(received.arrivals) if not arrival.done)
    try:
        while waiting or asked:
            while waiting and len(asked) < _IN_FLIGHT:
                number, left = waiting.popleft(), deadline - time.monotonic()
                if left <= 0:
                    raise DeadlineError(f"fetching {name!r} took longer than its timeout")
                if relay is None:
                    call = (
                        batches[number].worker,
                        _store.read,
                        (name, slot, batches[number].wanted),
                    )
                    future = mpirpc.rpc_async(*call, timeout=min(left, 1e9))
                else:
                    arguments = (relay.reader, received.contents, number)
                    seconds = min(left, 2 * _PATIENCE_SECONDS)
                    future = mpirpc.rpc_async(relay.worker, hand_on, arguments, timeout=seconds)
                asked.append((number, relay is not None, future))
            number, is_relayed, future = asked.popleft()
            try:
                received.pieces[number] = future.wait()
            except (DeadlineError, WorkerLostError):
                if not is_relayed:
                    raise
            if received.pieces[number] is None:
                relay = None
                waiting.appendleft(number)
            else:
                received.arrivals[number].set()
    finally:
        for _, _, future in asked:
            future.add_done_callback(error_of)  # or its failure would be logged as unseen
        received.finish()
