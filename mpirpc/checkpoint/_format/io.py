"""Reads and writes of whole byte ranges, and opening a file without leaving its folder."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import stat
from collections.abc import Iterator

from mpirpc._process import network_files
from mpirpc.errors import CheckpointError, DamagedCheckpointError

_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # Linux only


class InputFile:
    """A regular file that lies inside `folder`, wherever links lead on the way.

    With `may_be_link`, the file may be a link to anywhere, as in Hugging Face's cache.
    """

    def __init__(self, folder: str, name: str, may_be_link: bool = False) -> None:
        self.path = os.path.join(folder, name)
        network_files.exists(self.path)
        root, real = os.path.realpath(folder), os.path.realpath(self.path)
        place = os.path.realpath(os.path.dirname(self.path)) if may_be_link else real
        if os.path.commonpath([root, place]) != root:
            raise DamagedCheckpointError(f"{self.path} leads outside the checkpoint's folder")
        try:
            # Opening a pipe would block.
            self._descriptor = os.open(real, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise self._failure(error) from error
        status = os.fstat(self._descriptor)
        self.size = status.st_size
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise DamagedCheckpointError(f"{self.path} is not a regular file")
        os.set_blocking(self._descriptor, True)

    def _failure(self, error: OSError) -> CheckpointError:
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            return DamagedCheckpointError(f"{self.path} is missing")
        kind = (
            DamagedCheckpointError if error.errno in (errno.EIO, errno.ELOOP) else CheckpointError
        )
        return kind(f"cannot read {self.path}: {error.strerror}")

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            try:
                count = os.preadv(self._descriptor, [buffer], offset)
            except OSError as error:
                raise self._failure(error) from error
            if not count:
                raise DamagedCheckpointError(f"{self.path} is truncated")
            buffer, offset = buffer[count:], offset + count

    def read(self, offset: int, count: int) -> bytes:
        if not 0 <= offset <= offset + count <= self.size:
            raise DamagedCheckpointError(f"{self.path} is truncated")
        data = bytearray(count)
        self.read_into(memoryview(data), offset)
        return bytes(data)

    def close(self) -> None:
        os.close(self._descriptor)


@contextlib.contextmanager
def parsing(what: str) -> Iterator[None]:
    """Report whatever is wrong with the contents of a file as damage to it."""
    try:
        yield
    except RecursionError:
        raise DamagedCheckpointError(f"{what} is nested too deeply") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(f"{what} is malformed: {error!r:.300}") from error


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[count:], offset + count


def start_flushing(descriptor: int, start: int, end: int) -> None:
    """Ask the kernel to start writing to the disk now, so that the last `fsync` has less to do."""
    if _sync_file_range is not None:
        offset, count = ctypes.c_int64(start), ctypes.c_int64(end - start)
        _sync_file_range(descriptor, offset, count, _SYNC_FILE_RANGE_WRITE)


def sync_folder(path: str) -> None:
    """Make a folder's entries survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (
            errno.EINVAL,
            errno.ENOTSUP,
        ):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
