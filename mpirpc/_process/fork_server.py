"""The helper process that forks a rank's children, reports how each has ended, and kills them.

A rank cannot fork a child itself: it has threads, MPI and perhaps a GPU context, and none of those
survives a fork. A new interpreter for each child would spend seconds importing torch, after every
crash and timeout. So a rank starts one new interpreter, which imports the children's code and then
only forks. `children.py` is the rank's side.

    rank ---- control ----> server     a request for a child, with five descriptors
    rank <--- lifeline ---> server     the child's process id, and later its exit status;
                              |        the server kills the child when the rank shuts its end
                              | fork
    rank <----- link -----> child      requests and their answers

No child outlives its rank. The obvious way, Linux's PR_SET_PDEATHSIG, fires when the parent
*thread* ends, and a rank starts children from threads that come and go. So the server watches for
the rank's end, and a child uses PR_SET_PDEATHSIG only against the server's, which has one thread.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import io
import marshal
import os
import selectors
import signal
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from mpirpc._process.inquiry import DUMP_SIGNAL

# Schedulers send these to every process of a job, to announce its end. The server starts with them
# blocked, and keeps them so.
JOB_SIGNALS = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
PID = struct.Struct("i")
END = struct.Struct("i?")  # the exit code, negative for a signal, and whether it left data unread

_SIZES = struct.Struct("QQ")
_JOINED_BYTES = 1 << 16  # a body up to this size is sent in one piece with its head
_LOOK_SECONDS = 0.2  # between looks at whether the rank still exists
_PR_SET_PDEATHSIG = 1


class Link:
    """One end of the socket between a rank and its child. One thread at a time may use it.

    A frame is a head that `marshal` can write, a body, and any number of buffers. The receiver must
    learn the buffers' sizes from the head. Each method raises EOFError if the other end is gone.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self._socket, self._reader = end, open(end.fileno(), "rb", closefd=False)  # noqa: SIM115

    def send(self, head: Any, body: Any = b"", buffers: Sequence[Any] = ()) -> None:
        head = marshal.dumps(head)
        start = _SIZES.pack(len(head), len(body)) + head
        pieces = (start + body,) if len(body) <= _JOINED_BYTES else (start, body)
        try:
            for piece in (*pieces, *buffers):
                self._socket.sendall(piece, socket.MSG_NOSIGNAL)
        except ConnectionError:
            raise EOFError from None

    def receive(self) -> tuple[Any, bytes]:
        """Return the next head and body. Its buffers must then be read with `fill`."""
        try:
            head_size, body_size = _SIZES.unpack(self._reader.read(_SIZES.size))
            head, body = marshal.loads(self._reader.read(head_size)), self._reader.read(body_size)
        except (ConnectionError, struct.error):
            raise EOFError from None
        if len(body) < body_size:
            raise EOFError
        return head, body

    def fill(self, buffer: Any) -> None:
        with contextlib.suppress(ConnectionError):
            if self._reader.readinto(buffer) == len(buffer):
                return
        raise EOFError


class _Child(NamedTuple):
    link: socket.socket  # the server's copy of the child's end
    lifeline: socket.socket


def main(rank_pid: int, control: int, module: str, function: str) -> None:
    """Be the server. In each child, call `function(link)` of `module`, and then return."""
    children: dict[int, _Child] = {}

    def end() -> NoReturn:
        for pid in children:
            _kill(pid)
        os._exit(0)

    # A fork of the rank, such as a DataLoader's worker, may keep `control` open after the rank has
    # died. So look at the parent too, from a timer, which also works during the long import.
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == rank_pid or end())
    signal.setitimer(signal.ITIMER_REAL, _LOOK_SECONDS, _LOOK_SECONDS)
    serve = getattr(importlib.import_module(module), function)
    gc.freeze()  # or each child's collector would write to, and so copy, the server's memory
    server_pid = os.getpid()
    descriptors = _fork_on_request(socket.socket(fileno=control), children, end)
    serve(_become_child(rank_pid, server_pid, *descriptors))


def _fork_on_request(
    control: socket.socket, children: dict[int, _Child], end: Callable[[], NoReturn]
) -> list[int]:
    """The server's loop. It returns only in a child, with that child's descriptors."""
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    selector.register(woken, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is woken:
                woken.recv(4096)
            elif key.fileobj is not control:
                selector.unregister(key.fileobj)
                _kill(key.data)
            elif not (descriptors := socket.recv_fds(control, 1, 5)[1]):
                end()
            elif (pid := _fork()) is None:
                for descriptor in descriptors:
                    os.close(descriptor)
            elif pid:
                link, lifeline, *others = descriptors
                child = children[pid] = _Child(
                    socket.socket(fileno=link), socket.socket(fileno=lifeline)
                )
                for descriptor in others:
                    os.close(descriptor)
                selector.register(child.lifeline, selectors.EVENT_READ, pid)
                with contextlib.suppress(OSError):
                    child.lifeline.sendall(PID.pack(pid))
            else:
                signal.set_wakeup_fd(-1)
                for each in (control, woken, wake, *(it for c in children.values() for it in c)):
                    each.close()
                os.close(descriptors.pop(1))
                return descriptors
        # Leave an ended child unreaped at first, so that its id cannot be reused before the kill.
        while children and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            _kill(ended.si_pid)
            code = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
            if (reaped := children.pop(ended.si_pid, None)) is not None:
                with contextlib.suppress(KeyError):
                    selector.unregister(reaped.lifeline)
                _report(reaped, code)


def _fork() -> int | None:
    """Return None if there is no room for a process. The other children must live on."""
    try:
        return os.fork()
    except OSError:
        return None


def _kill(pid: int) -> None:
    """Kill a child, and the processes that it has started."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)


def _report(child: _Child, code: int) -> None:
    with child.link, child.lifeline, contextlib.suppress(OSError):
        # Closing would not wake the rank, if the child has left a process that has the link open.
        child.link.shutdown(socket.SHUT_RDWR)
        child.lifeline.sendall(END.pack(code, bool(child.link.recv(1))))


def _become_child(
    rank_pid: int, server_pid: int, end: int, dumps: int, out: int, error: int
) -> Link:
    """Make this fork like a process that the rank had started itself."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != server_pid:
        os._exit(1)
    os.setpgid(0, 0)
    for number in (signal.SIGALRM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    _share_signals_with(rank_pid)
    for descriptor, standard in ((out, 1), (error, 2)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # a kill must not lose what has been printed
    for descriptor in (end, dumps):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(dumps, all_threads=False)
    faulthandler.register(DUMP_SIGNAL, dumps, all_threads=False)
    link = Link(socket.socket(fileno=end))
    (folder, sys.path[:], sys.argv[:], environment), _ = link.receive()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    return link


def _share_signals_with(rank_pid: int) -> None:
    """Have this process outlive just those of `JOB_SIGNALS` that the rank outlives.

    The rank may set its handlers long after the child has started, so the child looks when a
    signal comes. To ignore these signals would pass that on to every program that the child runs.
    """

    def on_signal(number: int, _: object) -> None:
        if not _outlives(rank_pid, number):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def let_terminate_work() -> None:
        if signal.getsignal(signal.SIGTERM) is on_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=let_terminate_work)  # as in a pool of `multiprocessing`
    for number in JOB_SIGNALS:
        signal.signal(number, on_signal)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _outlives(pid: int, number: int) -> bool:
    """Return whether a process catches, ignores or blocks a signal."""
    try:
        lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
    except OSError:
        return False
    masks = (
        line.split()[1] for line in lines if line.startswith((b"SigCgt", b"SigIgn", b"SigBlk"))
    )
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
