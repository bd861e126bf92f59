"""What a publishing rank keeps of each version, and the calls by which readers reach it.

Each rank keeps its cells of a version in one of a few *slots*. The first rank's store also has the
`Versions`, which say what is in each slot and who is reading it, and which its `_lock` guards. The
slots need no lock: a reader whose pin has ended throws away what it read.
"""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

import mpirpc
from mpirpc._protocol.versions import Reader, Versions
from mpirpc._state.plan import Stored
from mpirpc._state.values import Path
from mpirpc._text import FEW, name_workers
from mpirpc.errors import DeadlineError
from mpirpc.rpc.internal import Latch, Runtime
from mpirpc.sharding.internal import Box
from mpirpc.weights._slot import CellForm, Slot, SlotAddress, Wanted, check_cast, packed

_LOOK_SECONDS = 0.05  # between looks for pins that have expired, or whose readers are lost


class Outline(NamedTuple):
    """What stays the same from one version to the next."""

    tree: Any  # as `Planner.tree` gives it
    tensors: Mapping[str, Stored]
    workers: Mapping[int, int]  # by rank in the job
    job_size: int


class VersionInfo(NamedTuple):
    """All that a reader needs to know of a version before it asks for data."""

    origin: str  # names the publisher, since a later one may start from any version
    version: int
    slot: int
    token: str  # names the outline
    outline: Outline | None  # None if the reader has it
    values: Mapping[Path, Any]  # the plain ones, encoded
    addresses: Mapping[int, SlotAddress | None]  # of the slot, by worker


class VersionStore:
    def __init__(self, name: str, keep: int, first_worker: int) -> None:
        self.name, self.first_worker = name, first_worker
        self.runtime, self.origin = Runtime(), uuid.uuid4().hex
        self.slots: dict[int, Slot] = {}
        self.versions = Versions(keep)
        self.is_closed = False
        self._newest: VersionInfo | None = None
        self._lock = threading.RLock()
        self._changed = Latch()

    def reserve(self, seconds: float) -> list[int]:
        """Wait until readers leave a slot free. Return the free ones, the next version's first."""
        free: list[int] = []

        def has_room() -> bool:
            free[:] = self.versions.free_slots()
            return self.versions.reserve() is not None

        if not self._await(has_room, seconds):
            raise self._held_up("has no room for another version", seconds)
        return free

    def writable_slot(self, free: Sequence[int], forms: Sequence[CellForm]) -> Slot:
        """Return this rank's memory for the first of the free slots.

        A reader may still hold that memory after its pin has ended. Then the memory of another free
        slot changes places with it. If all are held, the readers are left with the old memory.
        """
        slots, number = self.slots, free[0]
        other = next((at for at in free if at not in slots or not slots[at].is_held()), None)
        slot = slots.pop(number if other is None else other, None)
        if other is not None and number in slots:
            slots[other] = slots.pop(number)
        if slot is None or other is None or slot.forms != forms:
            del slot  # frees the old memory before more is allocated
            slot = Slot(forms)
        slots[number] = slot
        return slot

    def commit(self, info: VersionInfo) -> None:
        with self._lock:
            self._newest = info
            self.versions.commit(info.version, info.slot)
            self._announce()

    def await_version(self, least: int, seconds: float) -> None:
        def is_here() -> bool:
            newest = self.versions.newest
            return self.is_closed or (newest is not None and newest >= least)

        self._await(is_here, seconds)

    def pin(
        self, reader: Reader, attempt: int, least: int | None, seconds: float, token: str
    ) -> VersionInfo | None:
        with self._lock:
            deadline = time.monotonic() + seconds
            if self.is_closed or not self.versions.pin(reader, attempt, least, deadline):
                return None
            assert self._newest is not None
            info = self._newest
            return info._replace(outline=None) if info.token == token else info

    def route(self, reader: Reader, version: int, wants: Hashable) -> Reader | None:
        with self._lock:
            return self.versions.route(reader, version, wants)

    def release(self, reader: Reader, attempt: int) -> bool:
        with self._lock:
            self._announce()
            return self.versions.release(reader, attempt)

    def close(self, seconds: float) -> None:
        """Let no reader begin, and wait for those that have."""
        with self._lock:
            self.is_closed = True
            self._announce()
        if not self._await(lambda: not self.versions.pins, seconds):
            error = self._held_up("was closed under its readers", seconds)
            with self._lock:
                self.versions.expire(float("inf"))
            raise error

    def _announce(self) -> None:
        changed, self._changed = self._changed, Latch()
        changed.set()

    def _await(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            with self._lock:
                now, changed = time.monotonic(), self._changed
                self.versions.expire(now, self.runtime.lost_workers())
                if condition():
                    return True
            if now >= deadline:
                return False
            self.runtime.wait(changed, min(deadline, now + _LOOK_SECONDS))

    def _held_up(self, problem: str, seconds: float) -> DeadlineError:
        pins = self.versions.pins.copy()
        names = {at: mpirpc.get_worker_info(at).name for (at, *_), _ in pins}
        held = sorted({pin.version for pin in pins.values()})
        return DeadlineError(
            f"the publisher {self.name!r} {problem} after {seconds:g} s: the replicas that begin "
            f"with {name_workers(names, FEW)} are still fetching the versions {held}. Raise the "
            "publisher's `keep` or `timeout`, or lower the subscribers' `timeout`."
        )


stores: dict[str, VersionStore] = {}  # a closed one stays, empty, so that a late reader is told


def add(store: VersionStore) -> None:
    stores[store.name] = store
    store.runtime.at_shutdown(_clear)


def _clear() -> None:
    stores.clear()


class Held(NamedTuple):
    """The version that a replica's state holds, and the publisher that it came from."""

    origin: str
    version: int


class Absent(NamedTuple):
    """Why a reader gets no version."""

    why: str
    is_final: bool = False  # the publisher is closed
    is_unknown: bool = False  # there is no publisher of that name yet
    is_replaced: bool = False  # what the reader holds is of an earlier publisher


def offer(
    name: str,
    reader: Reader,
    attempt: int,
    least: int | None,
    held: Held | None,
    seconds: float,
    token: str,
) -> Any:
    """Pin the newest version for so many seconds, and return its `VersionInfo`; or an `Absent`.

    `token` names the outline that the reader has, which then need not be sent.
    """
    if (store := stores.get(name)) is None:
        others = f", only {list(stores)}" if stores else ""
        return Absent(f"it has no publisher of that name{others}", is_unknown=True)
    if store.first_worker != mpirpc.get_worker_info().id:
        raise ValueError(
            f"the source of {name!r} is its first publishing worker, "
            f"{mpirpc.get_worker_info(store.first_worker).name}"
        )
    highest = store.versions.highest
    why = "nothing has been published" if highest is None else f"the last published is {highest}"
    is_replaced = held is not None and held.origin != store.origin
    if store.is_closed:
        return Absent(
            f"its publisher has been closed, and {why}", is_final=True, is_replaced=is_replaced
        )
    if held is not None and not is_replaced:
        least = held.version + 1 if least is None else max(least, held.version + 1)
    return store.pin(reader, attempt, least, seconds, token) or Absent(why, is_replaced=is_replaced)


def on_store(name: str, method: Callable[..., Any], *args: object) -> Any:
    """Run a method of the publisher's store on this rank. Return None if there is no store."""
    store = stores.get(name)
    return None if store is None else method(store, *args)


def read(name: str, number: int, wanted: Sequence[Wanted]) -> list[torch.Tensor]:
    store, pieces = stores.get(name), []
    slot = store.slots.get(number) if store else None
    for key, corner, offsets, sizes, dtype in wanted:
        if slot is None or (cell := slot.cells.get((key, corner))) is None:
            raise DeadlineError(f"the publisher {name!r} has withdrawn the version being fetched")
        piece = Box(offsets, sizes).view(cell, Box.whole(cell.shape))
        check_cast(key, piece, dtype)
        pieces.append(packed(piece, dtype))
    return pieces
