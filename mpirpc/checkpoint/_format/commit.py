"""A checkpoint's folder: starting a generation, committing it, and clearing away the rest.

A save first creates a ticket, then the generation folder of the same name. It commits by writing
the manifest into the ticket and renaming that. So a generation without a ticket can no longer be
committed, and may be deleted unless the manifest, read afterwards, names it. That holds between
jobs and without locks. A lock on the ticket, where the file system has them, only keeps one job
from cancelling a save that another is still writing.

A generation that is being deleted has a mark beside it until it is gone. So one with no ticket, no
mark and no manifest was committed and has lost its manifest, and only `delete` may remove it.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import pathlib
import re
import secrets
import time
from collections.abc import Collection
from typing import Any

from mpirpc._process import network_files
from mpirpc.checkpoint._format import manifest
from mpirpc.checkpoint._format.io import InputFile, sync_folder, write_at
from mpirpc.errors import CheckpointError, DamagedCheckpointError

VISIBLE_WITHIN = 2.0  # seconds for a network file system to show another host's new folder

_TICKET = ".pending"
_MARK = ".discarded"
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:/")  # pathlib makes one slash of the two
_DATA_FILE = re.compile(r"[0-9]{5,}\.safetensors")


def absolute(path: str | os.PathLike[str]) -> str:
    """Return an absolute path, since the working directory may change, or differ on other ranks."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"the path of a checkpoint is a str or a Path, not a {type(path).__qualname__}. "
            "save and load take the state first, and then the path."
        )
    if not (text := os.fsdecode(path)):
        raise ValueError("the path of a checkpoint cannot be empty")
    if _URL.match(text):
        raise ValueError(
            f"{text} is a URL, and checkpoints need a path on a file system that the ranks share"
        )
    return str(pathlib.Path(os.path.expanduser(text)).absolute())


def manifest_path(folder: str) -> str:
    return os.path.join(folder, manifest.NAME)


def has_manifest(folder: str) -> bool:
    if network_files.exists(manifest_path(folder)):
        return True
    try:
        os.lstat(manifest_path(folder))
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def read_manifest(folder: str) -> bytes:
    with contextlib.closing(InputFile(folder, manifest.NAME)) as file:
        if file.size > manifest.MAX_BYTES:
            raise DamagedCheckpointError(
                f"{file.path} has {file.size:,} bytes, over the limit of {manifest.MAX_BYTES:,}"
            )
        return file.read(0, file.size)


def document_in(folder: str, data: bytes) -> dict[str, Any]:
    return manifest.document_of(data, manifest_path(folder))


def read_document(folder: str) -> dict[str, Any]:
    return document_in(folder, read_manifest(folder))


def check_visible(folder: str, generation: str) -> None:
    """Raise unless this rank sees the generation that the leading rank sees."""
    deadline = time.monotonic() + VISIBLE_WITHIN
    while not network_files.exists(os.path.join(folder, generation)):
        if time.monotonic() >= deadline:
            cause = "it is not there, or is another folder of the same name"
            try:
                os.listdir(folder)
            except OSError as error:
                cause = str(error.strerror)
            raise CheckpointError(
                f"cannot see the checkpoint folder {folder} of the leading rank: {cause}. Every "
                "rank must be given the same folder, on a file system that they share."
            )
        time.sleep(0.05)


class Generation:
    """A save in progress. Call `commit`, or `abandon`."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.name = f"generation-{secrets.token_hex(8)}"
        self._ticket = os.path.join(folder, self.name + _TICKET)
        self._descriptor: int | None = None

    def begin(self) -> None:
        _make_folders(self.folder)
        if why := _why_untouchable(self.folder):
            raise CheckpointError(f"a save would replace {manifest_path(self.folder)}, which {why}")
        with contextlib.suppress(OSError):  # only to free space; the last sweep reports errors
            sweep(self.folder)
        self._descriptor = os.open(self._ticket, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        _lock(self._descriptor)
        os.mkdir(os.path.join(self.folder, self.name))

    def commit(self, data: bytes) -> None:
        assert self._descriptor is not None
        try:
            sync_folder(os.path.join(self.folder, self.name))
            sync_folder(self.folder)
            write_at(self._descriptor, data, 0)
            os.fsync(self._descriptor)
            os.replace(self._ticket, manifest_path(self.folder))
        except FileNotFoundError:
            raise CheckpointError(
                f"another job cancelled this save, by saving to {self.folder} or deleting it"
            ) from None
        self._close()
        sync_folder(self.folder)

    def abandon(self) -> None:
        """Delete this generation's files as far as possible, unless it was committed."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                self._close()
                sweep(self.folder, unwanted=[self.name])

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):  # a forked child may share the lock
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _why_untouchable(folder: str) -> str:
    """Return why a save must not replace the folder's `manifest.json`, if there is a reason.

    A manifest is ours if it starts like one or, however damaged, lies beside a generation.
    """
    if not has_manifest(folder):
        return ""
    with contextlib.closing(InputFile(folder, manifest.NAME)) as file:
        data = file.read(0, min(file.size, manifest.MAX_BYTES))
    if manifest.is_newer(data):
        return "has a newer format than this release knows"
    return "" if manifest.version_of(data) is not None or generations(folder) else "is not mpirpc's"


def _make_folders(folder: str) -> None:
    if os.path.isdir(folder):
        return
    parent = os.path.dirname(folder)
    _make_folders(parent)
    try:
        os.mkdir(folder)
    except FileExistsError:
        if not os.path.isdir(folder):
            raise CheckpointError(f"{folder} is a file, and a checkpoint is a folder") from None
    with contextlib.suppress(PermissionError):  # a folder may be writable but not readable
        sync_folder(parent)


def _lock(descriptor: int) -> bool:
    """Lock a ticket. Return False if a running save holds it, and True if locks are unsupported."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def generations(folder: str) -> dict[str, bool]:
    """Return the generations in a folder, and for each whether it has a ticket or a mark."""
    names = set(os.listdir(folder))
    found = sorted({name.removesuffix(_TICKET).removesuffix(_MARK) for name in names})
    return {
        name: name + _TICKET in names or name + _MARK in names
        for name in filter(manifest.GENERATION.fullmatch, found)
    }


def sweep(folder: str, unwanted: Collection[str] = ()) -> None:
    """Delete the generations that the manifest has replaced, and those that were given up.

    The `unwanted` generations are deleted too, unless the manifest may name them.
    """
    verdicts = {name: _cancel(os.path.join(folder, name)) for name in generations(folder)}
    idle = [name for name, verdict in verdicts.items() if verdict != "live"]
    doomed = [name for name in idle if verdicts[name] == "marked"]
    if not has_manifest(folder):
        doomed = [name for name in idle if name in doomed or name in unwanted]
    else:
        with contextlib.suppress(CheckpointError):  # then it may name any finished generation
            current = read_document(folder)["generation"]
            doomed = [name for name in idle if name != current]
    if doomed:
        sync_folder(folder)  # the manifest that replaced them must outlast a power cut
    for name in doomed:
        _delete_generation(os.path.join(folder, name))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name + _MARK))


def _cancel(generation: str) -> str:
    """Turn the ticket into a mark, unless a live save holds it."""
    try:
        descriptor = os.open(generation + _TICKET, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if not _lock(descriptor):
                return "live"
        finally:
            os.close(descriptor)
        try:
            os.replace(generation + _TICKET, generation + _MARK)
        except OSError:  # the space matters more than the mark
            os.unlink(generation + _TICKET)
    except FileNotFoundError:
        return "marked" if os.path.lexists(generation + _MARK) else "finished"
    return "marked"


def _delete_generation(path: str) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        return
    with contextlib.suppress(FileNotFoundError):  # another job is deleting it too
        for name in filter(_DATA_FILE.fullmatch, os.listdir(path)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(path, name))
    _remove_if_empty(path)


def _remove_if_empty(path: str) -> None:
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ENOTDIR):
            raise


def delete(folder: str) -> None:
    """Delete a checkpoint, and no other file. Its manifest goes first, by one rename."""
    with contextlib.suppress(DamagedCheckpointError):  # another rank was first, or it is a link
        if why := _why_untouchable(folder):
            raise CheckpointError(f"cannot delete {folder}: its {manifest.NAME} {why}")
    sweep(folder)
    with contextlib.suppress(FileNotFoundError):
        try:
            mark = os.path.join(folder, read_document(folder)["generation"] + _MARK)
        except DamagedCheckpointError:
            os.unlink(manifest_path(folder))
        else:
            os.replace(manifest_path(folder), mark)  # which, unlike a new file, needs no space
    clear_debris(folder, unwanted=generations(folder))


def clear_debris(folder: str, unwanted: Collection[str] = ()) -> None:
    with contextlib.suppress(FileNotFoundError):
        sweep(folder, unwanted)
    _remove_if_empty(folder)
