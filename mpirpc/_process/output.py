"""Sends a rank's output to a log file, or labels its lines, for `mpirpc run`.

It redirects the descriptors and not `sys.stdout`, so it also catches what C code and child
processes write.
"""

from __future__ import annotations

import io
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

to_launcher = 1  # a descriptor of the standard output that this process began with
log: Path | None = None  # the file that the output goes to, if any


def to_file(path: Path, rank: int) -> None:
    """Append all output to the file, which may hold the log of the same job before a requeue."""
    global log
    path.parent.mkdir(parents=True, exist_ok=True)
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    log = path.absolute()
    if log.is_file():
        _name_after_crash(rank, log, os.fstat(file).st_size)
    _redirect(file, file)
    os.close(file)


def _name_after_crash(rank: int, path: Path, start: int) -> None:
    """Start a process that names this rank on the terminal if it crashes.

    No Python runs in a process that has crashed, so the rank cannot do that itself.
    """
    end, alive = os.pipe()
    _start("crash_notice.py", rank, path, start, stdin=end, stdout=subprocess.DEVNULL)
    os.close(end)
    # A forked child must close its copy, or the pipe would outlive the rank.
    os.register_at_fork(after_in_child=io.FileIO(alive, "w").close)


def label(text: str) -> None:
    """Start each line of output with `text`.

    Another process does it, since a thread would lose what is written just before a crash.
    """
    (read_out, out), (read_error, error) = os.pipe(), os.pipe()
    pipes = (read_out, read_error)
    _start("label_lines.py", text, *pipes, stdin=subprocess.DEVNULL, pass_fds=pipes)
    _redirect(out, error)
    for descriptor in (read_out, out, read_error, error):
        os.close(descriptor)


def _start(program: str, *arguments: object, **options: Any) -> None:
    """Run a program of this folder. It forks and returns at once, and its child does the work."""
    subprocess.run(
        [sys.executable, "-IS", Path(__file__).with_name(program), *map(str, arguments)],
        start_new_session=True,  # launchers signal a rank's whole process group
        check=True,
        **options,
    )


def _redirect(out: int, error: int) -> None:
    global to_launcher
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)  # which also flushes
    to_launcher = os.dup(to_launcher)
    os.dup2(out, 1)
    os.dup2(error, 2)
