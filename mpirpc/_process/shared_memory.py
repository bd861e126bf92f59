"""Removes the files that a job's libraries would leave in /dev/shm if the job were killed.

Each library removes its own files at a normal exit, or has a helper process do so. An abort kills
the ranks and those helpers alike. The files then hold memory until the host restarts, and a stale
one of MPICH's can stop a later job from starting.

Only files that a library names by itself are removed, and only those of this job's processes. A
file that the program has made by an explicit call may be meant to outlive it, and stays.

This file has no lock. A file or a process may go away at any moment.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from mpirpc._process import processes

FOLDER = Path("/dev/shm")
_MPICH = "mpich_shm_"
# How the names of mapped files begin: those of MPICH, Open MPI 5 and 4, and Python's semaphores.
_MAPPED = ("mpich_", "sm_segment.", "vader_segment.", "sem.mp-", "sem.loky-")

ranks_here: set[int] = set()  # the process ids of this host's ranks that we have met, dead or alive


def unname_mpich_segment() -> None:
    """Remove the name of MPICH's segment, so that not even SIGKILL can leave it behind.

    Call this after MPI_Init, which returns only when all ranks of the host have opened the segment.
    """
    _remove(mapped_by=[os.getpid()], mapped=(_MPICH,))


def remove_leftovers() -> None:
    """Remove the files of all the job's processes on this host, which are about to be killed."""
    pids = processes.with_descendants({os.getpid(), *ranks_here, *processes.siblings()})
    # torch's names hold the id of the process that made the file. So do those of LLVM's OpenMP,
    # which it does not keep mapped.
    _remove(
        mapped_by=pids,
        mapped=(*_MAPPED, *(f"torch_{pid}_" for pid in pids)),
        unmapped=tuple(f"__KMP_REGISTERED_LIB_{pid}_" for pid in pids),
    )


def _remove(
    mapped_by: Iterable[int], mapped: tuple[str, ...], unmapped: tuple[str, ...] = ()
) -> None:
    """Remove files by how their names begin. Those in `mapped` must be in use by a process."""
    # Files are told by inode, since a semaphore is mapped under a temporary name.
    inodes = {inode for pid in mapped_by for inode in processes.mapped_inodes(pid, FOLDER)}
    with contextlib.suppress(OSError), os.scandir(FOLDER) as entries:
        for entry in entries:
            is_used = entry.name.startswith(mapped) and entry.inode() in inodes
            if is_used or entry.name.startswith(unmapped):
                with contextlib.suppress(OSError):
                    os.unlink(entry.path)
