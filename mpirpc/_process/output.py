"""Sends all that a rank writes, also from C and from its children, through a label or to a log."""

from __future__ import annotations

import io
import os
import subprocess
import sys
from pathlib import Path

to_launcher = 1  # the standard output that this process began with
log: Path | None = None


def to_file(path: Path) -> None:
    """Add to the file, which may hold the log of the same job before a requeue."""
    global log
    path.parent.mkdir(parents=True, exist_ok=True)
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    _redirect(file, file)
    os.close(file)
    log = path.absolute()


def label(text: str) -> None:
    """Another process does it, since a thread would lose what is written just before a crash."""
    (read_out, out), (read_error, error) = os.pipe(), os.pipe()
    script = Path(__file__).with_name("label_lines.py")
    subprocess.run(
        [sys.executable, "-IS", script, text, str(read_out), str(read_error)],
        stdin=subprocess.DEVNULL,
        pass_fds=(read_out, read_error),
        start_new_session=True,  # launchers signal a rank's whole process group
        check=True,
    )
    _redirect(out, error)
    for descriptor in (read_out, out, read_error, error):
        os.close(descriptor)


def _redirect(out: int, error: int) -> None:
    global to_launcher
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)  # which also flushes
    to_launcher = os.dup(to_launcher)
    os.dup2(out, 1)
    os.dup2(error, 2)
