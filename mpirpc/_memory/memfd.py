"""Makes a *memfd*: a file that lies in memory, and has no name in any file system.

Python has `os.memfd_create` only if it was built against a recent C library, and conda's Python is
built against an old one. So this file calls the C library that the process runs with.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os

# As on Linux, for every processor.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4

_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)


def create_memfd(name: str, size: int) -> int:
    """Return the descriptor of a new memfd, whose size is fixed and whose bytes are zero.

    The name shows only in `/proc/PID/fd` and `/proc/PID/maps`. Pages are allocated when they are
    first touched. Raises OSError on a system that has no memfd, or if a limit is in the way.
    """
    if _memfd_create is None:
        raise OSError(errno.ENOSYS, "this system has no memfd_create")
    descriptor: int = _memfd_create(os.fsencode(name), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
