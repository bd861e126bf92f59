"""Tells whether another rank on this host still exists, which silence alone cannot."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mpirpc._process.launcher import RANK_VARIABLES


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


PROC = Path("/proc")
# The programs that a person starts, and those that they start on each host.
_LAUNCHERS = ("mpiexec", "mpirun", "prterun", "orterun")
_DAEMONS = ("hydra_pmi_proxy", "prted", "orted", "slurmstepd")


def own_processes() -> Iterator[int]:
    """This user's."""
    for folder in PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if folder.stat().st_uid == os.getuid():
                yield int(folder.name)


def ancestors(pid: int) -> Iterator[int]:
    while (fields := _status(pid)) and (pid := int(fields[1])):
        yield pid


def starter(pid: int) -> int | None:
    """The process that started the job's ranks on this host, past any wrapper of this one."""
    rank = _rank_variable(pid)
    for each in ancestors(pid):
        if not rank or _rank_variable(each) != rank or _is_one_of(each, _LAUNCHERS + _DAEMONS):
            return each
    return None


def first_rank() -> int | None:
    """The process that was started as rank 0 of this process's job, if it is on this host."""
    parent = starter(os.getpid())
    for pid in own_processes():
        if next(ancestors(pid), None) == parent and _rank_variable(pid).endswith(b"=0"):
            return pid
    return None


def launcher_lacks_terminal() -> bool:
    """False also where that cannot be told, as under srun or on another host."""
    pid = next((each for each in ancestors(os.getpid()) if _is_one_of(each, _LAUNCHERS)), None)
    if pid is None or not (fields := _status(pid)):
        return False
    is_in_background = fields[5] not in (b"-1", fields[2])
    return is_in_background or not input_of(pid).startswith(("/dev/pts/", "/dev/tty"))


def input_of(pid: int) -> str:
    try:
        return os.readlink(PROC / str(pid) / "fd" / "0")
    except OSError:
        return ""


def _read(pid: int, name: str) -> bytes:
    try:
        return (PROC / str(pid) / name).read_bytes()
    except OSError:
        return b""


def _status(pid: int) -> list[bytes]:
    """State, parent, process group, session, terminal, the terminal's process group, and more."""
    return _read(pid, "stat").rpartition(b") ")[2].split()


def _is_one_of(pid: int, programs: tuple[str, ...]) -> bool:
    return os.fsdecode(_read(pid, "comm")).startswith(programs)


def _rank_variable(pid: int) -> bytes:
    entries = _read(pid, "environ").split(b"\0")
    prefixes = [f"{name}=".encode() for name in (*RANK_VARIABLES, "SLURM_PROCID")]
    return next(
        (entry for prefix in prefixes for entry in entries if entry.startswith(prefix)), b""
    )
