"""The launcher's terminal as ranks can read it: through rank 0's standard input, one at a time.

No call here waits, so rank 0's monitor can make them for ranks that cannot open that input.
`_lock` guards this process's part. Between processes, a lock on the input itself gives turns.
"""

from __future__ import annotations

import fcntl
import os
import select
import threading
from collections.abc import Callable
from typing import Any

from mpirpc._process import launcher, processes


def _no_way(function: Callable[..., Any], *args: object) -> Any:
    raise OSError("it cannot reach rank 0 until RPC or a process group is open")


# The MPI layer sets it. It raises OSError if there is no answer.
on_rank_zero: Callable[..., Any] = _no_way

_lock = threading.Lock()
_input: int | None = None
_holder: object = None
_line = bytearray()


def way_to_call() -> Callable[..., Any]:
    """What makes a call of this module's, given the function and its arguments."""
    try:
        with _lock:
            _open()
    except OSError:
        return on_rank_zero
    return lambda function, *args: function(*args)


def exists() -> bool:
    with _lock:
        return os.isatty(_open()) or not processes.launcher_lacks_terminal()


def take(reader: object) -> bool:
    """Whether it is now this reader's turn."""
    global _holder
    with _lock:
        if _holder is None:
            try:
                fcntl.flock(_open(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            _holder = reader
        return _holder == reader


def give_back(reader: object) -> None:
    global _holder
    with _lock:
        if _holder == reader:
            _holder = None
            fcntl.flock(_open(), fcntl.LOCK_UN)


def read_line() -> bytes | None:
    """None if no whole line has come, and nothing at the end. What follows is the next reader's."""
    with _lock:
        poll = select.poll()
        poll.register(_open(), select.POLLIN)
        while poll.poll(0):
            _line.extend(byte := os.read(_open(), 1))
            if byte in (b"\n", b""):
                line = bytes(_line)
                _line.clear()
                return line
        return None


def _open() -> int:
    global _input
    if _input is None:
        is_first = not launcher.find_rank(os.environ)
        try:  # afresh, since a lock is shared by all that have inherited a file
            pid = os.getpid() if is_first else processes.first_rank()
            _input = os.open(f"/proc/{pid}/fd/0", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:
            if not is_first:
                raise
            _input = os.dup(0)
    return _input
