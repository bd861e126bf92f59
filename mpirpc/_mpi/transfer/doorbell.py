"""Lets a rank wake a sleeping rank of its host, when it has sent that rank a message.

MPI cannot wake a thread. A rank could poll between short naps, but those either delay its messages
or take its core and its GIL. So each rank has a `Bell`: a few words in memory that the ranks of a
host share, on one of which it sleeps by Linux's futex.

    the sleeper                          a sender
    notes the count of rings             sends its message
    arms its bell                        if the bell is armed: disarms it, adds to the count,
    polls once more                        and wakes the sleeper
    sleeps, unless the count has changed

Either the sleeper's last poll finds the message, or the sender finds the bell armed. Sleeps are
bounded, so a lost ring would only cost time. While a rank is awake, a sender pays for reading one
word.

The memory is a memfd of the host's first rank, which the others open through `/proc`. It has no
name, so a killed job leaves nothing. An MPI window would need blocking collectives to make and to
free, which a rank's death would leave waiting.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import platform
import secrets
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpirpc._memory.memfd import create_memfd
from mpirpc._memory.segments import has_name, map_file

_BELL_BYTES = 128  # so that no two share a cache line
_FUTEX_CALLS = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221, "s390x": 238}
_FUTEX = ctypes.c_long(_FUTEX_CALLS.get(platform.machine(), 0) if sys.platform == "linux" else 0)
_WAIT, _WAKE, _ALL = 0, 1, 1 << 30

ARMED, RINGS = 0, 1  # the places in `Bell.words`

_Timespec = ctypes.c_long * 2
_call_without_gil, _call_with_gil = ctypes.CDLL(None), ctypes.PyDLL(None)


class Bell:
    """One rank's bell. That of a rank on another host is memory of our own, and is never armed."""

    def __init__(self, memory: memoryview | None = None) -> None:
        self.can_wake = memory is not None
        memory = memoryview(bytearray(_BELL_BYTES)) if memory is None else memory
        self.words, self.rung_at = memory[:8].cast("i"), memory[8:16].cast("d")
        self._futex = ctypes.byref(ctypes.c_int.from_buffer(memory, 4 * RINGS))

    def ring(self) -> None:
        """Wake every thread that sleeps on this bell. One alone might be a former poller."""
        words = self.words
        words[ARMED], words[RINGS], self.rung_at[0] = 0, (words[RINGS] + 1) % _ALL, time.monotonic()
        if self.can_wake:
            _call_with_gil.syscall(_FUTEX, self._futex, _WAKE, _ALL, None, None, 0)

    def sleep(self, rings: int, seconds: float) -> None:
        """Sleep for so long, or until the count of rings differs from `rings`."""
        limit = _Timespec(*divmod(int(seconds * 1e9), 1_000_000_000))
        _call_without_gil.syscall(_FUTEX, self._futex, _WAIT, rings, limit, None, 0)


class Offer(NamedTuple):
    """Where the other ranks of a host can open a rank's memory for bells."""

    host: str
    path: str
    name: str  # random, since the path may lead to another file in another container


@contextlib.contextmanager
def offered(ranks: int) -> Iterator[Offer | None]:
    """Make memory for so many bells, which others can open until the block ends."""
    with contextlib.ExitStack() as stack:
        offer, name = None, f"mpirpc-bells-{secrets.token_hex(8)}"
        if _FUTEX.value:
            with contextlib.suppress(OSError):
                stack.callback(os.close, descriptor := create_memfd(name, ranks * _BELL_BYTES))
                offer = Offer(socket.gethostname(), f"/proc/{os.getpid()}/fd/{descriptor}", name)
        yield offer


class Bells:
    """The bells of a job, from every rank's offer. Those that cannot be reached wake nobody."""

    def __init__(self, offers: Sequence[Offer | None], me: int) -> None:
        host = socket.gethostname()
        near = {rank: it for rank, it in enumerate(offers) if it is not None and it.host == host}
        self._bells: dict[int, Bell] = {}
        self._silent = Bell()
        self.memory_name = ""  # equal on the ranks that can wake each other
        if me in near:
            for offer in (next(iter(near.values())), near[me]):
                if (memory := _opened(offer, len(near))) is not None:
                    starts = enumerate(range(0, len(memory), _BELL_BYTES))
                    ranks = [*near]
                    self._bells = {
                        ranks[n]: Bell(memory[at : at + _BELL_BYTES]) for n, at in starts
                    }
                    self.memory_name = offer.name
                    break
        self.own = self._bells.get(me) or Bell()
        self.reach_all = False  # whether every rank of the job rings this one; its maker sets it

    def of(self, rank: int) -> Bell:
        return self._bells.get(rank, self._silent)


def _opened(offer: Offer, bells: int) -> memoryview | None:
    with contextlib.suppress(OSError, MemoryError):
        if has_name(offer.path, offer.name):
            with open(offer.path, "r+b") as file:
                return map_file(file.fileno(), 0, bells * _BELL_BYTES, mmap.MAP_SHARED)
    return None
