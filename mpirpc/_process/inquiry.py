"""Lets `mpirpc status` ask a rank what it is doing, and makes a crash say which rank it was.

Each rank keeps two things open, which another process reaches through /proc/PID/fd: a pipe for
questions, and a deleted file for answers. A socket or a named file would also work, but this way
only the rank's own user can ask, and nothing is left behind when the rank is killed. The file
begins with the rank's `RankInfo`. `cli/status.py` is the asking side.

A thread sleeps on the pipe. It cannot answer while another thread holds the GIL, so the command
then sends a signal, on which `faulthandler` writes the stacks to the file from C.

`_answering` is held during an answer, so that no answer is inside MPI when MPI is finalized.
"""

from __future__ import annotations

import _thread
import base64
import contextlib
import faulthandler
import json
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import NamedTuple

from mpirpc._process import stacks

FILE_PREFIX = "mpirpc-rank-"
ANSWER = b"\nanswer "
ABOUT_RANK, ABOUT_JOB = b"r", b"j"
DUMP_SIGNAL = signal.SIGURG  # harmless: a process that does not expect it ignores it


class RankInfo(NamedTuple):
    """The first line of the file of answers, as JSON."""

    pid: int
    rank: int
    pipe: int  # the descriptor to write questions to
    slurm_job: str
    command: list[str]
    dumps: bool  # whether DUMP_SIGNAL makes it write its stacks


# By question: the function that answers it. The MPI layer adds these once it runs. Until then,
# every answer is this process's stacks.
answers: dict[bytes, Callable[[], object]] = {}
has_ended = False
_answering = threading.Lock()
_is_listening = False


def listen(rank: int) -> None:
    """Start to answer questions, and have a crash print stacks. Later calls do nothing."""
    global _is_listening
    if _is_listening:
        return
    _is_listening = True
    with contextlib.suppress(OSError, RuntimeError):  # the job can run without all this
        if not faulthandler.is_enabled():
            faulthandler.enable(2)
        # Otherwise UCX would take the signals of a crash from `faulthandler` when it is loaded.
        os.environ.setdefault("UCX_ERROR_SIGNALS", "")
        _start(rank)


def note_end() -> None:
    """Note that the program has ended. From now on no answer uses MPI, which is about to end."""
    global has_ended
    with _answering:
        has_ended = True


def _start(rank: int) -> None:
    descriptor, path = tempfile.mkstemp(prefix=FILE_PREFIX)
    file = os.open(path, os.O_WRONLY | os.O_APPEND)
    os.close(descriptor)
    os.unlink(path)
    questions, pipe = os.pipe()
    if dumps := signal.getsignal(DUMP_SIGNAL) == signal.SIG_DFL:
        faulthandler.register(DUMP_SIGNAL, file)
    job = os.environ.get("SLURM_JOB_ID", "")
    os.write(
        file,
        f"{json.dumps(RankInfo(os.getpid(), rank, pipe, job, sys.orig_argv, dumps))}\n".encode(),
    )

    def serve() -> None:
        with contextlib.suppress(OSError):  # the program may close every file
            while question := os.read(questions, 1):
                thread = threading.Thread(
                    target=_answer, args=(question, file), name="mpirpc-status", daemon=True
                )
                try:
                    thread.start()
                except RuntimeError:  # from Python 3.12, once the program has ended
                    _answer(question, file)

    # After a crash, `faulthandler` prints every thread's stack and nothing else. So to get the
    # rank's number into that report, we make it the name of this thread's function.
    name = f"mpirpc: this is rank {rank} (process {os.getpid()} on {socket.gethostname()})"
    serve.__code__ = serve.__code__.replace(co_name=name)
    # A low-level thread stays out of `threading.enumerate()`, where one that never ends would look
    # like a leak.
    _thread.start_new_thread(serve, ())


def _answer(question: bytes, file: int) -> None:
    with _answering:
        function = answers.get(ABOUT_RANK if has_ended else question) or answers.get(ABOUT_RANK)
        answer = function() if function else stacks.of_threads(sys._current_frames())
        os.write(file, ANSWER + base64.b64encode(pickle.dumps(answer)) + b"\n")
