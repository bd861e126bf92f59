"""Looks at the other processes of this host, mostly through Linux's /proc.

`Process` tells whether another rank still exists, which its silence alone cannot. The functions
find a rank's relatives: its launcher, and the other ranks that the same launcher started. They
serve `mpirpc status`, `mpirpc shell`, `breakpoint()` and the clearing of /dev/shm.

This file has no state and no lock. A process may end at any moment, and then reads as absent.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from mpirpc._process.launcher import RANK_VARIABLES

PROC = Path("/proc")
_LAUNCHERS = ("mpiexec", "mpirun", "prterun", "orterun")  # the programs that a person starts
_DAEMONS = ("hydra_pmi_proxy", "prted", "orted", "slurmstepd")  # what those start on each host


class Process(NamedTuple):
    """Identifies a rank's process to the other ranks."""

    host: str
    namespace: str  # containers on one host can share its name, but not their process ids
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
        """Return whether the other's process id is valid here, so that `state` can be asked."""
        return self[:2] == other[:2]

    def state(self) -> str:
        """Return "running", "stopped" or "gone". A process that we may not look at is "running"."""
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


def own_processes() -> Iterator[int]:
    """Yield the ids of this user's processes."""
    for folder in PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if folder.stat().st_uid == os.getuid():
                yield int(folder.name)


def pid_as_it_sees_it(pid: int) -> int:
    """Return what `os.getpid()` gives in a process. That differs if it is in a container."""
    for line in _read(pid, "status").splitlines():
        if line.startswith(b"NSpid:"):
            return int(line.split()[-1])
    return pid


def ancestors(pid: int) -> Iterator[int]:
    """Yield the ids of the process's parent, its grandparent, and so on."""
    while (fields := _status(pid)) and (pid := int(fields[1])):
        yield pid


def starter(pid: int) -> int | None:
    """Return the process that started this rank and the job's other ranks on this host.

    That is usually the parent. But a wrapper script may stand in between, which shows by having the
    same rank in its environment.
    """
    rank = _rank_variable(pid)
    for each in ancestors(pid):
        if not rank or _rank_variable(each) != rank or _is_one_of(each, _LAUNCHERS + _DAEMONS):
            return each
    return None


def siblings() -> list[int]:
    """Return the processes that this rank's launcher has started for its job on this host.

    The list is empty under a launcher that we do not know, which may run other jobs too.
    """
    parent = starter(os.getpid())
    if parent is None or not _is_one_of(parent, _LAUNCHERS + _DAEMONS):
        return []
    job = _variable(os.getpid(), ["PMIX_NAMESPACE"])  # one prted may serve several jobs
    children = (pid for pid in own_processes() if next(ancestors(pid), None) == parent)
    return [pid for pid in children if _variable(pid, ["PMIX_NAMESPACE"]) == job]


def with_descendants(pids: set[int]) -> set[int]:
    """Return these processes, their children, their grandchildren, and so on."""
    return pids | {pid for pid in own_processes() if not pids.isdisjoint(ancestors(pid))}


def mapped_inodes(pid: int, folder: Path) -> set[int]:
    """Return the inodes of the files in `folder` that the process has mapped."""
    marker = os.fsencode(f" {folder}/")
    return {int(line.split()[4]) for line in _read(pid, "maps").splitlines() if marker in line}


def first_rank() -> int | None:
    """Return the process that was started as rank 0 of this job, or None if it is not here."""
    parent = starter(os.getpid())
    for pid in own_processes():
        if next(ancestors(pid), None) == parent and _rank_variable(pid).endswith(b"=0"):
            return pid
    return None


def launcher_lacks_terminal() -> bool:
    """Return whether the launcher is known to be unable to read a terminal.

    The result is False where that cannot be told, as under srun or on another host.
    """
    pid = next((each for each in ancestors(os.getpid()) if _is_one_of(each, _LAUNCHERS)), None)
    if pid is None or not (fields := _status(pid)):
        return False
    own_group, foreground_group = fields[2], fields[5]
    is_in_background = foreground_group not in (b"-1", own_group)
    return is_in_background or not input_of(pid).startswith(("/dev/pts/", "/dev/tty"))


def input_of(pid: int) -> str:
    """Return the path of the process's standard input, or "" if it cannot be read."""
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
    """Return the fields of /proc/PID/stat after the program's name, or none if it has ended.

    They begin with the state, parent, process group, session, terminal and foreground group.
    """
    return _read(pid, "stat").rpartition(b") ")[2].split()


def _is_one_of(pid: int, programs: tuple[str, ...]) -> bool:
    return os.fsdecode(_read(pid, "comm")).startswith(programs)


def _rank_variable(pid: int) -> bytes:
    """Return the entry of the process's environment that gives its rank, such as b"PMI_RANK=3"."""
    return _variable(pid, (*RANK_VARIABLES, "SLURM_PROCID"))


def _variable(pid: int, names: Iterable[str]) -> bytes:
    """Return the process's entry for the first of these variables that it has, or else b""."""
    entries = _read(pid, "environ").split(b"\0")
    prefixes = [f"{name}=".encode() for name in names]
    return next(
        (entry for prefix in prefixes for entry in entries if entry.startswith(prefix)), b""
    )
