"""Makes `breakpoint()` work on any rank and thread, with its prompt on the launcher's terminal.

A launcher passes the keyboard only to rank 0, so on other ranks pdb would read the end of its input
and quit. This pdb reads rank 0's input instead, through `terminal.py`, which also makes ranks take
turns. Where there is no terminal, a breakpoint is passed over with a warning.
"""

from __future__ import annotations

import contextlib
import io
import os
import pdb
import threading
import time
from types import FrameType
from typing import Any

from mpirpc._process import launcher, output, terminal
from mpirpc._text import log

_NAP = 0.02
_NO_TERMINAL = "the launcher has no terminal"

_warned: set[str] = set()  # the places of breakpoints that have been passed over


def stop_at(frame: FrameType, header: str | None = None) -> None:
    rank = launcher.find_rank(os.environ) or 0
    keyboard = _Keyboard(rank, f"{frame.f_code.co_filename}:{frame.f_lineno}")
    if keyboard.call(terminal.exists):
        _Debugger(keyboard, header).set_trace(frame)
    else:
        keyboard.give_up(_NO_TERMINAL)


class _Keyboard:
    """The debugger's standard input. Once it `is_lost`, it answers every prompt with "continue"."""

    def __init__(self, rank: int, place: str) -> None:
        self.rank, self._place = rank, place
        self._name = (rank, threading.get_ident())
        self._call = terminal.way_to_call()
        self.is_lost = False

    def call(self, function: Any, *args: object) -> Any:
        """Call a function of `terminal.py`, here or on rank 0. Return None if that fails."""
        try:
            return None if self.is_lost else self._call(function, *args)
        except OSError as error:
            self.give_up(str(error))
            return None

    def give_up(self, reason: str) -> None:
        self.is_lost = True
        if self._place not in _warned:
            _warned.add(self._place)
            text = "mpirpc: rank %d: passing over breakpoint() at %s, since %s"
            log.warning(text, self.rank, self._place, reason)

    def take(self) -> None:
        """Wait for this thread's turn at the terminal."""
        while not (self.call(terminal.take, self._name) or self.is_lost):
            time.sleep(_NAP)

    def give_back(self) -> None:
        with contextlib.suppress(OSError):
            self._call(terminal.give_back, self._name)

    def readline(self) -> str:
        while (line := self.call(terminal.read_line)) is None and not self.is_lost:
            time.sleep(_NAP)
        if line == b"":
            self.give_up(f"{_NO_TERMINAL}, or its input has ended")
        return line.decode(errors="replace") if line else "continue\n"


class _Debugger(pdb.Pdb):
    def __init__(self, keyboard: Any, header: str | None) -> None:
        file = io.FileIO(output.to_launcher, "w", closefd=False)
        screen = io.TextIOWrapper(file, errors="backslashreplace", write_through=True)
        super().__init__(stdin=keyboard, stdout=screen, nosigint=True)
        self._keyboard, self._header = keyboard, header
        # Launchers other than MPICH's hold a line back until it is whole.
        end = "" if "MPI_LOCALNRANKS" in os.environ else "\n"
        self.prompt = f"(Pdb rank {keyboard.rank}) {end}"

    def interaction(self, frame: Any, traceback: Any) -> None:
        """Hold the terminal only while the program is stopped.

        A command such as `next` may run a collective, for which a rank that waits for its own turn
        at the terminal must be able to go on.
        """
        try:
            self._keyboard.take()
            if self._header is not None:
                self.message(self._header)
                self._header = None
            super().interaction(frame, traceback)
        finally:
            self._keyboard.give_back()
