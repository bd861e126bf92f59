"""A *segment*: bytes that one process writes, and that the processes of its host map to read.

A segment is a memfd. It has no name in any file system, so a killed job leaves nothing behind, and
the size of /dev/shm does not limit it. Another process opens it through `/proc/PID/fd`. The kernel
frees the memory when the last descriptor and the last mapping are gone.

A segment is ordinary private memory instead if it is small, if the system has no memfd, or if
segments hold their share of this process's descriptors already. Reading it is then a copy.

Threads may write different parts of a segment at once, with no lock. A process that writes its
segment again and again can ask whether a reader *holds* it. A hold is a shared `flock`, so the
kernel ends it when the reader drops the segment and its views, or dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import resource
import secrets
import socket
import weakref
from typing import NamedTuple

import numpy as np

from mpirpc._memory.memfd import create_memfd
from mpirpc._memory.room import check_room

_SMALLEST = 1 << 20  # fewer bytes are not worth a descriptor
_LARGE = 64 << 20
_STEP = 256 << 20  # bytes that are allocated between two looks at the available memory
_HUGE_PAGE = 2 << 20
_MOST_MAPPINGS = 10_000  # each takes up to three of the 65,530 that Linux allows a process
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25  # as on Linux; Python has no names for them

_mmap = ctypes.PYFUNCTYPE(
    ctypes.c_void_p,
    *(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long),
)(("mmap", ctypes.PyDLL(None)))
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)

_descriptors: set[int] = set()  # those that segments hold
_mappings: set[weakref.ref[mmap.mmap]] = set()


class Location(NamedTuple):
    """Where the other processes of a host find a segment, for as long as its process holds it."""

    host: str
    pid: int
    descriptor: int
    name: str  # random, since the same two numbers may mean another file in another container


class Segment:
    """Allocates `size` bytes, all at once. Raises MemoryError if they do not fit."""

    location: Location | None = None  # None if the memory is private

    def __init__(self, size: int) -> None:
        self.size = size
        if _may_hold_descriptor(size):
            # This fails, for instance, with no memfd, or under a limit on the size of files.
            with contextlib.suppress(OSError):
                self._allocate_shared()
                return
        if size >= _SMALLEST:
            check_room(size)
        self._private = np.empty(size, np.uint8)

    def _allocate_shared(self) -> None:
        name, size = f"mpirpc-{secrets.token_hex(8)}", self.size
        descriptor = create_memfd(name, size)
        try:
            # With a fixed size and every page allocated, no access to a mapping can end in SIGBUS.
            for start in range(0, size, _STEP):
                check_room(size - start)  # again and again, since other ranks allocate too
                _allocate(descriptor, start, min(_STEP, size - start))
        except BaseException:
            os.close(descriptor)
            raise
        self._adopt(descriptor, name)

    @classmethod
    def of(cls, data: memoryview) -> Segment:
        """Return a new segment with a copy of these bytes."""
        (segment := cls(len(data))).write(0, data)
        return segment

    @classmethod
    def open(cls, location: Location | None, size: int) -> Segment | None:
        """Return another process's segment, to read. Return None if it cannot be opened here."""
        if location is None or location.host != socket.gethostname():
            return None
        path = f"/proc/{location.pid}/fd/{location.descriptor}"
        try:
            if not (_may_hold_descriptor(size) and has_name(path, location.name)):
                return None
            descriptor = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
        except OSError:
            return None
        segment = object.__new__(cls)
        segment.size = size
        segment._adopt(descriptor, location.name)
        # The other process may have ended, and its id have been reused, since the first look.
        return segment if has_name(f"/proc/self/fd/{descriptor}", location.name) else None

    def _adopt(self, descriptor: int, name: str) -> None:
        weakref.finalize(self, _close, descriptor).atexit = False
        _descriptors.add(descriptor)
        self.location = Location(socket.gethostname(), os.getpid(), descriptor, name)

    def write(self, start: int, data: memoryview) -> None:
        if self.location is None:
            self._private[start : start + len(data)] = data
            return
        while data:  # one call writes less than 2 GiB
            written = os.pwrite(self.location.descriptor, data[:_STEP], start)
            start, data = start + written, data[written:]

    def read(self, start: int, size: int) -> np.ndarray:
        """Return a copy of a part."""
        if self.location is None:
            return self._private[start : start + size].copy()
        part = np.empty(min(size, self.size - start), np.uint8)
        for at in range(0, len(part), _STEP):
            os.preadv(self.location.descriptor, [part[at : at + _STEP].data], start + at)
        return part

    def view(self) -> memoryview:
        """Return all the bytes. Writes to them reach nobody else, and they outlive the segment.

        This copies nothing, unless the memory is private or the process has too many mappings.
        """
        if self.location is not None and len(_mappings) < _MOST_MAPPINGS:
            return map_file(self.location.descriptor, 0, self.size, mmap.MAP_PRIVATE)
        if self.size >= _SMALLEST:
            check_room(self.size)
        return self.read(0, self.size).data

    def writable_view(self) -> memoryview:
        """Return all the bytes of a segment that this process made. Readers see writes to them."""
        if self.location is None:
            return self._private.data
        return map_file(self.location.descriptor, 0, self.size, mmap.MAP_SHARED)

    def hold(self) -> bool:
        """Hold a segment that this process has opened. Return False if that failed."""
        return self._lock(fcntl.LOCK_SH)

    def is_held(self) -> bool:
        """Return whether a reader holds this segment, which this process made."""
        try:
            return self.location is not None and not self._lock(fcntl.LOCK_EX)
        finally:
            self._lock(fcntl.LOCK_UN)

    def _lock(self, operation: int) -> bool:
        if self.location is None:
            return False
        try:
            fcntl.flock(self.location.descriptor, operation | fcntl.LOCK_NB)
        except OSError:
            return False
        return True


def _may_hold_descriptor(size: int) -> bool:
    """Segments take at most half of the descriptors, and keep half of those for large ones."""
    if size < _SMALLEST:
        return False
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return len(_descriptors) < limit // (2 if size >= _LARGE else 4)


def has_name(path: str, name: str) -> bool:
    return os.readlink(path).removesuffix(" (deleted)").endswith(f"memfd:{name}")


def _close(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    os.close(descriptor)


def _allocate(descriptor: int, start: int, size: int) -> None:
    """Allocate a part of a memfd, in huge pages if the kernel can.

    With ordinary pages, each new mapping spends longer on page faults than on reading the bytes.
    Most systems give a memfd no huge pages when it is first written, whatever the advice. But since
    Linux 6.1 they *collapse* a stretch into a huge page on request, if it has any page at all.
    """
    if whole := size - size % _HUGE_PAGE:
        for at in range(start, start + whole, _HUGE_PAGE):
            os.posix_fallocate(descriptor, at, 1)
        mapped = map_file(descriptor, start, whole, mmap.MAP_SHARED)
        _madvise(_address_of(mapped), whole, _MADV_COLLAPSE)  # a failure only costs time
    os.posix_fallocate(descriptor, start, size)


def map_file(descriptor: int, start: int, size: int, flags: int) -> memoryview:
    """Map a file. The mapping lasts until the last view of it is dropped.

    Python's `mmap` would hold a descriptor for each mapping, and cannot choose the address, which
    must be a multiple of a huge page. So it only reserves a stretch of addresses here, and unmaps
    that in the end. The file is mapped over the stretch.
    """
    try:
        stretch = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot map {size:,} bytes: {error}") from None
    address = _address_of(stretch)
    skipped = -address % _HUGE_PAGE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    mapped = _mmap(address + skipped, size, access, flags | _MAP_FIXED, descriptor, start)
    if mapped != address + skipped:
        raise MemoryError(f"cannot map {size:,} bytes")
    _mappings.add(weakref.ref(stretch, _mappings.discard))
    return memoryview(stretch)[skipped : skipped + size]


def _address_of(buffer: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
