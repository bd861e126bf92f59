"""Sends all that a rank writes, also from C and from its children, through a label or to a log."""

from __future__ import annotations

import io
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

to_launcher = 1  # the standard output that this process began with
log: Path | None = None


def to_file(path: Path, rank: int) -> None:
    """Add to the file, which may hold the log of the same job before a requeue."""
    global log
    path.parent.mkdir(parents=True, exist_ok=True)
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    log = path.absolute()
    if log.is_file():
        _name_after_crash(rank, log, os.fstat(file).st_size)
    _redirect(file, file)
    os.close(file)


def _name_after_crash(rank: int, path: Path, start: int) -> None:
    """No Python runs in a process that has crashed, so another one waits for this one's end."""
    end, alive = os.pipe()
    _start("crash_notice.py", rank, path, start, stdin=end, stdout=subprocess.DEVNULL)
    os.close(end)
    os.register_at_fork(after_in_child=io.FileIO(alive, "w").close)


def label(text: str) -> None:
    """Another process does it, since a thread would lose what is written just before a crash."""
    (read_out, out), (read_error, error) = os.pipe(), os.pipe()
    pipes = (read_out, read_error)
    _start("label_lines.py", text, *pipes, stdin=subprocess.DEVNULL, pass_fds=pipes)
    _redirect(out, error)
    for descriptor in (read_out, out, read_error, error):
        os.close(descriptor)


def _start(program: str, *arguments: object, **options: Any) -> None:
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
