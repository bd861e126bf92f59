"""Which version of live weights lies in which slot, who has pinned it, and whom a reader asks.

A version appears only once every publishing rank holds it. Its slot is not written again while a
reader has it pinned, nor while it is the newest and there is another slot. A pin ends at its
deadline, so a reader learns from `release` whether all that it read was sound.

A reader numbers its *attempts* to fetch. It does not wait for the last calls of one that has
failed, so those may arrive after the first calls of the next, and must leave the new pin alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

DIRECT = 4  # replicas that read a version from its publishers; later ones read from earlier ones
FAN_OUT = 2


class Reader(NamedTuple):
    """Names one replica."""

    workers: tuple[int, ...]
    number: int  # tells apart the subscribers on the first of those workers


class Pin(NamedTuple):
    version: int
    slot: int
    deadline: float
    attempt: int


class Versions:
    def __init__(self, keep: int) -> None:
        self.newest: int | None = None  # the version that a reader would get now
        self.highest: int | None = None  # the highest version that has ever appeared
        self.pins: dict[Reader, Pin] = {}
        self._slot = 0  # the slot of the newest version
        self._keep = keep
        self._routes: dict[int, dict[Hashable, list[Reader]]] = defaultdict(dict)

    def free_slots(self) -> list[int]:
        """Return the slots that may be written."""
        used = {pin.slot for pin in self.pins.values()}
        if self.newest is not None and self._keep > 1:
            used.add(self._slot)
        return [slot for slot in range(self._keep) if slot not in used]

    def reserve(self) -> int | None:
        """Return a slot to write the next version in, or None while all are in use."""
        slot = min(self.free_slots(), default=None)
        if slot == self._slot:
            self.newest = None
        return slot

    def commit(self, version: int, slot: int) -> None:
        self.newest = self.highest = version
        self._slot = slot
        for old in self._routes.keys() - {pin.version for pin in self.pins.values()}:
            del self._routes[old]

    def pin(self, reader: Reader, attempt: int, least: int | None, deadline: float) -> Pin | None:
        """Pin the newest version, unless it is below `least`. It ends the reader's earlier pin."""
        if reader in self.pins and self.pins[reader].attempt > attempt:
            return None
        self.pins.pop(reader, None)
        if self.newest is None or (least is not None and self.newest < least):
            return None
        self.pins[reader] = pin = Pin(self.newest, self._slot, deadline, attempt)
        return pin

    def release(self, reader: Reader, attempt: int) -> bool:
        """End a pin. Return False if it had already ended, so that what was read may be mixed."""
        if reader not in self.pins or self.pins[reader].attempt != attempt:
            return False
        del self.pins[reader]
        return True

    def expire(self, now: float, lost: frozenset[int] = frozenset()) -> None:
        """End the pins that are past their deadline, or whose workers are lost."""
        self.pins = {
            reader: pin
            for reader, pin in self.pins.items()
            if now < pin.deadline and lost.isdisjoint(reader.workers)
        }

    def route(self, reader: Reader, version: int, wants: Hashable) -> Reader | None:
        """Return an earlier reader of the same pieces to fetch from, or None for the publishers."""
        line = self._routes[version].setdefault(wants, [])
        if reader in line:  # its first try has failed
            return None
        line.append(reader)
        return line[(len(line) - 1 - DIRECT) // FAN_OUT] if len(line) > DIRECT else None
