"""How the ranks find out that they have not all made the same collective call.

MPI compares nothing. If the ranks differ on a collective, its size, its datatype or its operation,
MPI may return wrong values, hang, or end the job. A check cannot travel with the data either, since
ranks that disagree would not even be in the same MPI call. So every collective begins with one that
is always the same: a sum of `SLOTS` doubles, called the tally.

Slot 0 of the tally adds up hashes that cancel out if the calls fit together:

- The first rank subtracts the hash of its call once for each other rank, and every other rank adds
  the hash of its own.
- Where blocks may differ in size, as in an all-to-all, a block's sender adds the hash of what it
  sends, and its receiver subtracts the hash of what it expects.

All ranks get the same total, so all go on or all raise, and the group stays usable. Only after a
mismatch do they exchange their calls as text, for the error's message. A mismatch goes unnoticed
with a chance of one in four billion.

The other slots make the check nearly free for the calls that could least afford a second MPI
operation. A barrier is just a tally, and the data of the smallest collectives rides in the tally.

This file has no state and no lock.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from mpirpc._text import name_ranks

SLOTS = 32  # 256 bytes; Open MPI takes a slower path for longer messages
WORD_BYTES = 4 * (SLOTS - 1)  # how many bytes can ride in the tally, as 32-bit words
# The largest prime below 2**32. Doubles add numbers below it exactly, for a million ranks.
MODULUS = 4294967291.0


class CallSummary:
    """One rank's side of a collective, as text that can be compared and shown.

    `call` must be the same on every rank. `sends` and `receives` describe, by peer, the blocks of a
    collective whose blocks may differ. They leave out empty blocks.
    """

    __slots__ = ("balance", "call", "digest", "receives", "sends")

    def __init__(
        self,
        call: str,
        rank: int = 0,
        sends: Mapping[int, str] | None = None,
        receives: Mapping[int, str] | None = None,
    ) -> None:
        self.call, self.sends, self.receives = call, sends or {}, receives or {}
        self.digest = _hash(call)
        balance = 0.0
        for peer, block in self.sends.items():
            balance += _hash(f"{rank} {peer} {block}")
        for peer, block in self.receives.items():
            balance -= _hash(f"{peer} {rank} {block}")
        self.balance = balance % MODULUS


def _hash(text: str) -> float:
    return float(xxhash.xxh3_64_intdigest(text.encode()) % int(MODULUS))


def difference(summaries: Sequence[CallSummary]) -> str:
    """Describe the first difference among the ranks' calls."""
    callers: dict[str, list[int]] = {}
    for rank, each in enumerate(summaries):
        callers.setdefault(each.call, []).append(rank)
    if len(callers) == 1:
        pairs = {(rank, peer) for rank, each in enumerate(summaries) for peer in each.sends}
        pairs |= {(peer, rank) for rank, each in enumerate(summaries) for peer in each.receives}
        for sender, receiver in sorted(pairs):
            sent = summaries[sender].sends.get(receiver, "nothing")
            expected = summaries[receiver].receives.get(sender, "nothing")
            if sent != expected:
                return (
                    f"in {summaries[0].call}, rank {sender} sends {sent}, "
                    f"but rank {receiver} expects {expected}"
                )
    return "; ".join(f"{name_ranks(ranks)} called {call}" for call, ranks in callers.items())


class Rider(NamedTuple):
    """How the numbers of a small sum ride in the tally, from slot 1 up to slot `end`.

    Floats ride as doubles, and are rounded once at the end. Integers ride as 32-bit words, since a
    double cannot hold an int64, but can hold the exact sum of the ranks' words. ctypes does the
    conversions: it is quicker than NumPy for a few numbers, and overflows silently, as torch does.
    """

    words: Any  # the type of ctypes array as which the tensor's memory is read and written
    end: int
    to_words: Callable[[list[float]], list[int]] | None  # for integers; it gets the sums


def _whole(sums: list[float]) -> list[int]:
    return [*map(int, sums)]


def _with_carry(sums: list[float]) -> list[int]:
    """Do `_with_carries` for a single int64 with its low word first, in less time."""
    low = int(sums[0])
    return [low, int(sums[1]) + (low >> 32)]


def _with_carries(sums: list[float]) -> list[int]:
    """Add what overflows the low word of each int64 to its high word."""
    words, low = [*map(int, sums)], _LOW_WORD
    while low < len(words):
        words[low ^ 1] += words[low] >> 32
        low += 2
    return words


_LOW_WORD = 0 if sys.byteorder == "little" else 1
# By MPI's name for a datatype: the type of its words, and its `to_words`.
_WORDS: dict[str, tuple[Any, Any]] = {
    "FLOAT": (ctypes.c_float, None),
    "DOUBLE": (ctypes.c_double, None),
    "INT32_T": (ctypes.c_uint32, _whole),
    "INT64_T": (ctypes.c_uint32, _with_carries),
}


@functools.lru_cache(maxsize=256)
def rider_for(datatype: str, length: int) -> Rider | None:
    """Return the rider for a sum of `length` bytes, or None if it is empty or does not fit."""
    word, to_words = _WORDS[datatype]
    count = length // ctypes.sizeof(word)
    if to_words is _with_carries and count == 2 and _LOW_WORD == 0:
        to_words = _with_carry
    return Rider(word * count, 1 + count, to_words) if 0 < count < SLOTS else None
