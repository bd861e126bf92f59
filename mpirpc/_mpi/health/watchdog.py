"""The rank's end of the watchdog of `_process/freezes.py`: starts it, and sends it heartbeats.

A rank has at most one watchdog, for all of its monitors. There is no lock: any thread may write
to the pipe, and if two start a watchdog at once, one of those just rests for good.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys

from mpirpc._process import ending, freezes, launcher

_pipe: int | None = None


def start(seconds: float, message: str) -> None:
    """Have this process killed, with this message, once it has been frozen for so long."""
    global _pipe
    if _pipe is not None:
        return
    then = [] if ending.tolerates_faults() else launcher.command_to_end_step()
    arguments = [str(os.getpid()), str(seconds), message, *then]
    with contextlib.suppress(OSError):  # the job can run without a watchdog
        # This process keeps the reading end too, so that a write can never raise SIGPIPE.
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        os.write(writing, freezes.REST)
        command = [sys.executable, "-IS", freezes.__file__, *arguments]
        subprocess.run(
            command, stdin=reading, stdout=subprocess.DEVNULL, stderr=ending.stderr, check=False
        )
        _pipe = writing


def beat() -> None:
    _write(freezes.BEAT)


def rest() -> None:
    """Say that no heartbeats will come for now, and that this means nothing."""
    _write(freezes.REST)


def _write(news: bytes) -> None:
    if _pipe is not None:
        with contextlib.suppress(OSError):
            os.write(_pipe, news)
