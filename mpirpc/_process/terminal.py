"""Lets any rank read the launcher's terminal, one reader at a time, for `breakpoint()`.

A launcher passes its input only to rank 0. A rank on the same host opens that input through /proc.
A rank on another host has rank 0's monitor call these functions for it, and so none of them may
wait.

`_lock` guards this process's state. Between processes, an `flock` on the input gives the turns.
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


# Calls one of the functions below on rank 0, or raises OSError. The MPI layer replaces it.
on_rank_zero: Callable[..., Any] = _no_way

_lock = threading.Lock()
_input: int | None = None
_holder: object = None  # the reader whose turn it is, if this process holds the flock
_line = bytearray()


def way_to_call() -> Callable[..., Any]:
    """Return `call(function, *args)`, which runs a function of this file where it can work.

    That is here if this process can open rank 0's input, and otherwise on rank 0.
    """
    try:
        with _lock:
            _open()
    except OSError:
        return on_rank_zero
    return lambda function, *args: function(*args)


def exists() -> bool:
    """Return False if it is known that nobody can type into rank 0's input."""
    with _lock:
        return os.isatty(_open()) or not processes.launcher_lacks_terminal()


def take(reader: object) -> bool:
    """Try to begin this reader's turn, and return whether it is now its turn."""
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
    """Return the next line, or None if no whole line has come yet, or b"" at the end of the input.

    It reads a byte at a time, so that whatever follows the line is left for the next reader.
    """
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
        try:  # open it anew even on rank 0: processes that inherit a descriptor share its flock
            pid = os.getpid() if is_first else processes.first_rank()
            _input = os.open(f"/proc/{pid}/fd/0", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:
            if not is_first:
                raise
            _input = os.dup(0)
    return _input
