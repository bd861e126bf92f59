"""The processes around a rank on its host, from Linux's /proc: its launcher and the other ranks."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from mpirpc._process.launcher import RANK_VARIABLES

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
