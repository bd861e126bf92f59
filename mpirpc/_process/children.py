"""A rank's child processes, in which code may crash or hang without harm to the job.

`fork_server.py` makes and ends the processes, and draws the sockets. `multiprocessing` and loky
would not do. The first runs the script again in each child, with its `init_rpc`. Both give a child
the launcher's variables, and leave it running when the rank is killed.

`_lock` guards the server. A `ChildProcess` belongs to one thread, but any thread may `kill` it.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from mpirpc._process import fork_server, launcher, stacks
from mpirpc._process.fork_server import END, JOB_SIGNALS, PID, Link
from mpirpc._process.inquiry import DUMP_SIGNAL

PREFIX = "child process "  # of the names in `busy_stacks`

_PROGRAM = "import sys; sys.path[:] = {!r}; from {} import main; main({}, {}, {!r}, {!r})"
_SECONDS_FOR_DUMPS, _SECONDS_BETWEEN_LOOKS = 1.0, 0.005
_OUTERMOST = '"<string>", line 1 in <module>'  # the frame of `_PROGRAM`, as a dump shows it
_ENDS_OF_DUMP = (f"{_OUTERMOST}\n", "  ...\n")  # the second is that of a very deep stack
_DUMP_BYTES = 1 << 16
_CRASH = "Fatal Python error: "

_lock = threading.Lock()
_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None  # with its control socket
_running: set[ChildProcess] = set()


class Ending(NamedTuple):
    """How a child has ended."""

    how: str  # the rest of a sentence about the child, such as "died of SIGSEGV"
    has_read_all: bool  # False if it never read the last frame that was sent to it


class ChildProcess:
    """One child. `kill` works even before `start`."""

    def __init__(self) -> None:
        self.pid = 0
        self.is_busy = False  # while its owner sets this, `busy_stacks` shows the child
        with contextlib.ExitStack() as files:
            self._end, self._far_end = map(files.enter_context, socket.socketpair())
            self._lifeline, self._far_lifeline = map(files.enter_context, socket.socketpair())
            self._dumps = files.enter_context(tempfile.TemporaryFile())
            self._files = files.pop_all()
        for end in (self._far_end, self._lifeline, self._far_lifeline):
            end.setblocking(True)
        self.link = Link(self._end)

    def start(self, serve: Callable[[Link], None]) -> None:
        """Have the child call `serve` with its end of the link, and exit when that returns.

        It gets this process's output, folder, `sys.path` and environment as they are now. All
        children must have the same `serve`, since the server imports its module. Raise EOFError if
        the child or the server has died.
        """
        with self._far_end, self._far_lifeline:
            ends = [self._far_end.fileno(), self._far_lifeline.fileno()]
            _ask_server(serve, [*ends, self._dumps.fileno(), 1, 2])
        if not (pid := self._read_lifeline(PID.size)):
            raise EOFError
        (self.pid,) = PID.unpack(pid)
        _running.add(self)
        self.link.send((os.getcwd(), _path(), [*map(str, sys.argv)], _environment()))

    def kill(self) -> None:
        """Kill the child, and what it has started. Its link then raises EOFError. Never wait."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def end(self, seconds: float) -> Ending:
        """Close the link, give the child `seconds` to exit, and then kill it. Return once it is
        gone."""
        _running.discard(self)
        self._far_end.close()
        self._far_lifeline.close()
        with self._files:
            with contextlib.suppress(OSError):
                self._end.shutdown(socket.SHUT_WR)
                self._lifeline.settimeout(seconds)
                self._lifeline.recv(1, socket.MSG_PEEK)
            self._lifeline.setblocking(True)
            self.kill()
            if not (report := self._read_lifeline(END.size)):
                if self.pid:
                    return Ending("has died with the fork server that started it", True)
                return Ending(
                    "could not be started: the fork server has failed, or cannot fork", False
                )
            code, has_unread = END.unpack(report)
            return Ending(_describe(code) + self._crash_stack(), not has_unread)

    def _read_lifeline(self, size: int) -> bytes:
        try:
            return self._lifeline.recv(size, socket.MSG_WAITALL)
        except ConnectionError:
            return b""

    def _dumped(self, start: int) -> str:
        return os.pread(self._dumps.fileno(), _DUMP_BYTES, start).decode(errors="replace")

    def _dumped_bytes(self) -> int:
        return os.fstat(self._dumps.fileno()).st_size

    def _crash_stack(self) -> str:
        tail = self._dumped(max(self._dumped_bytes() - _DUMP_BYTES, 0))
        _, found, dump = tail.rpartition(_CRASH)
        stack = _brief_stack(dump) if found else ""
        return f", at:\n{stack.rstrip()}" if stack else ""


def count() -> int:
    return len(_running)


def busy_stacks() -> dict[str, str]:
    """Return the brief stack of each busy child, by a name for the child.

    `faulthandler` writes it from C, so this also works for a child that holds the GIL.
    """
    starts: dict[ChildProcess, int] = {}
    dumps: dict[int, str] = {}
    for child in _running.copy():
        with contextlib.suppress(OSError, ValueError):  # it has just ended
            if child.is_busy:
                starts[child] = child._dumped_bytes()
                os.kill(child.pid, DUMP_SIGNAL)
    end, is_complete = time.monotonic() + _SECONDS_FOR_DUMPS, not starts
    while not is_complete and time.monotonic() < end:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        is_complete = True
        for child, start in starts.items():
            with contextlib.suppress(OSError, ValueError):
                dump = dumps[child.pid] = child._dumped(start)
                is_complete &= dump.endswith(_ENDS_OF_DUMP)
    shown = {f"{PREFIX}{pid}": _brief_stack(dump) for pid, dump in sorted(dumps.items())}
    return {name: stack for name, stack in shown.items() if stack}


def _brief_stack(dump: str) -> str:
    # Leave out the frame of `_PROGRAM`, which would pass for the user's code.
    return "".join(stacks.from_dump(dump.replace(_OUTERMOST, "")).values())


def _describe(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"died of {next((it.name for it in signal.Signals if it == -code), f'signal {-code}')}"


def _path() -> list[str]:
    return [*map(str, sys.path)]


def _environment() -> dict[str, str]:
    """Return this process's variables, without those by which it is a rank."""
    kept = {name: it for name, it in os.environ.items() if not launcher.marks_a_rank(name)}
    return {launcher.PARENT_RANK: "0", **kept, launcher.NO_INIT: "0"}


def _ask_server(serve: Callable[[Link], None], descriptors: list[int]) -> None:
    """Ask for a child with these descriptors. Start the server first, if none runs."""
    global _server
    with _lock:
        if _server is not None:
            with contextlib.suppress(ConnectionError):
                socket.send_fds(_server[1], [b"c"], descriptors)
                return
            _stop_server()
        _server = _start_server(serve)
        socket.send_fds(_server[1], [b"c"], descriptors)


def _start_server(serve: Callable[[Link], None]) -> tuple[subprocess.Popen[bytes], socket.socket]:
    control, far_end = socket.socketpair()
    control.setblocking(True)
    far_end.setblocking(True)
    where = (serve.__module__, serve.__name__)
    program = _PROGRAM.format(_path(), fork_server.__name__, os.getpid(), far_end.fileno(), *where)
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    mask = signal.pthread_sigmask(signal.SIG_SETMASK, JOB_SIGNALS)  # which the server inherits
    try:
        server = subprocess.Popen(
            [sys.executable, *flags, "-c", program],
            stdin=subprocess.DEVNULL,
            env=_environment(),
            pass_fds=[far_end.fileno()],
            start_new_session=True,  # launchers kill a rank's whole process group
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        far_end.close()
    return server, control


def _stop_server(rank_pid: int = os.getpid()) -> None:
    global _server
    if _server is not None and os.getpid() == rank_pid:
        (server, control), _server = _server, None
        with control, contextlib.suppress(OSError):
            control.shutdown(socket.SHUT_RDWR)
        try:
            server.wait(1)
        except subprocess.TimeoutExpired:  # it is still importing, and so has no child
            server.kill()
            server.wait()


atexit.register(_stop_server)
