"""What `import mpirpc` sets up in a process that a launcher started as one task of several.

This happens before MPI starts, since a rank can fail, hang or reach a breakpoint before its first
call to mpirpc. In any other process, `prepare` does nothing.
"""

from __future__ import annotations

import io
import os
import sys

from mpirpc._process import ending, launcher


def prepare() -> None:
    launch = launcher.find_launch(os.environ)
    if launch is None or launch.tasks == 1 or launcher.PARENT_RANK in os.environ:
        return
    ending.abort_on_uncaught()
    # Output to a launcher's pipe is held in blocks, which would be lost if another rank aborted.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.closed:
        sys.stdout.reconfigure(line_buffering=True)
    if (rank := launcher.find_rank(os.environ)) is None:
        return

    from mpirpc._process import inquiry

    inquiry.listen(rank)
    is_chosen = os.environ.get("PYTHONBREAKPOINT", "") not in ("", "pdb.set_trace")
    if sys.breakpointhook is sys.__breakpointhook__ and not is_chosen:
        sys.breakpointhook = _breakpoint


def _breakpoint(*, header: str | None = None) -> None:
    from mpirpc._process import debugger

    debugger.stop_at(sys._getframe(1), header)
