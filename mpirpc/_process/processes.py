"""Tells whether another rank on this host still exists, which silence alone cannot."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    host: str
    namespace: str  # containers on one host can share a name, but not their process ids
    pid: int

    @classmethod
    def current(cls) -> Process:
        try:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            namespace = boot + os.readlink("/proc/self/ns/pid")
        except OSError:
            namespace = ""
        return cls(socket.gethostname()[:128], namespace, os.getpid())

    def can_see(self, other: Process) -> bool:
        return self[:2] == other[:2]

    def state(self) -> str:
        """One of "running", "stopped" and "gone"."""
        try:
            os.kill(self.pid, 0)
            with open(f"/proc/{self.pid}/stat", "rb") as stat:
                letter = stat.read().rpartition(b") ")[2][:1]
        except ProcessLookupError:
            return "gone"
        except OSError:
            return "running"
        return {b"Z": "gone", b"X": "gone", b"T": "stopped"}.get(letter, "running")

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            os.kill(self.pid, signal.SIGKILL)
