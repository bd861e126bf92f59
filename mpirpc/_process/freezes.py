"""Tells a frozen rank from a busy one, by whether its process does any work.

A rank that holds the GIL sends no heartbeats, whether it computes or is deadlocked. Only Linux can
tell the two apart, and only on the rank's own host. So a rank of that host looks through /proc,
with a `FreezeClock`. A rank that no other rank of its host listens to runs this file as a separate
program, its watchdog, which does the same:

    freezes.py PID SECONDS MESSAGE [COMMAND...]

The watchdog reads the rank's heartbeats from its standard input. If the rank has been silent and
idle for SECONDS, the watchdog prints MESSAGE, runs COMMAND, and kills the rank. So that it starts
quickly and stays small, this file imports nothing of mpirpc.

"Idle" cannot mean that the processor time stands still. The threads that wait for the GIL wake
hundreds or thousands of times a second, which adds up to as much time as a computing rank gets on a
crowded host. But each of those wakings takes only microseconds. So a thread counts as working if it
uses more time than its wakings explain.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import time

BEAT, REST = b".", b"z"  # to the watchdog: the rank runs; the rank is about to stop its heartbeats

_SECONDS_PER_WAKING = 0.0001  # several times what a waking takes
_ROUNDING_TICKS = 2  # Linux rounds a thread's user time and its system time to a tick each
# A longer gap between two looks means that the watcher was held up too, as in a suspended job.
_LONGEST_GAP = 2.0
_LOOK_SECONDS = 1.0


class FreezeClock:
    """Measures for how long a process has done no work. Call `look` about once a second."""

    def __init__(self, pid: int) -> None:
        self._folder = f"/proc/{pid}"
        self._threads: dict[str, tuple[int, int]] = {}  # by id: its ticks and its wakings so far
        self._transfers = b""
        self._looked_at = time.monotonic()
        self._seconds = 0.0

    def look(self) -> float:
        """Return the seconds without work so far. They are 0 for a process that cannot be seen."""
        before, self._looked_at = self._looked_at, time.monotonic()
        try:
            is_working = self._is_working()
        except (OSError, LookupError, ValueError):  # a thread has ended, or this is not Linux
            is_working = True
        gap = min(self._looked_at - before, _LONGEST_GAP)
        self._seconds = 0.0 if is_working else self._seconds + gap
        return self._seconds

    def _is_working(self) -> bool:
        """Return whether it has worked since the last look, or a debugger has stopped it."""
        tick = 1 / os.sysconf("SC_CLK_TCK")
        old, self._threads = self._threads, {}
        is_working, transfers = False, b""
        with contextlib.suppress(OSError):
            transfers = _read(f"{self._folder}/io")
        for thread in os.listdir(f"{self._folder}/task"):
            fields = _read(f"{self._folder}/task/{thread}/stat").rpartition(b") ")[2].split()
            status = _read(f"{self._folder}/task/{thread}/status")
            state, ticks = fields[0], int(fields[11]) + int(fields[12])
            wakings = int(status.partition(b"\nvoluntary_ctxt_switches:")[2].split()[0])
            transfers += b" " + fields[9]  # its page faults that had to read from disk
            self._threads[thread] = ticks, wakings
            old_ticks, old_wakings = old.get(thread, (0, 0))
            explained = (wakings - old_wakings) * _SECONDS_PER_WAKING
            is_working |= (ticks - old_ticks - _ROUNDING_TICKS) * tick > explained
            is_working |= state == b"R" and wakings == old_wakings  # it waits for a core
            is_working |= state == b"t"  # stopped by a debugger; SIGSTOP gives "T"
        # A process that reads, writes or swaps is getting on, however little processor that takes.
        is_working |= transfers != self._transfers
        self._transfers = transfers
        return is_working


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _wait_for_freeze(pid: int, seconds: float) -> bool:
    """Return True once the rank is frozen, or False once it has ended."""
    clock, is_resting = FreezeClock(pid), False
    while os.path.exists(f"/proc/{pid}"):  # a forked child of the rank may keep our input open
        if select.select([0], [], [], _LOOK_SECONDS)[0]:
            if not (news := os.read(0, 1 << 16)):
                break
            clock, is_resting = FreezeClock(pid), news.endswith(REST)
        elif not is_resting and clock.look() >= seconds:
            return True
    return False


def _watch(pid: str, seconds: str, message: str, *command: str) -> None:
    if _wait_for_freeze(int(pid), float(seconds)):
        with contextlib.suppress(OSError):
            os.write(2, os.fsencode(f"{message}\n"))
        time.sleep(0.5)  # for the launcher to forward that
        if command:  # first, since SLURM kills this process once its node has no task left
            os.spawnvp(os.P_WAIT, command[0], list(command))
        with contextlib.suppress(OSError):
            os.kill(int(pid), signal.SIGKILL)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    if not os.fork():  # so that the rank has no child to wait for
        _watch(*sys.argv[1:])
