"""Shows threads' stacks in brief: the program's own frames, and the library call that they are in.

A full stack of a waiting rank is mostly mpirpc and torch, and differs from one poll to the next.
Brief ones are equal on ranks that wait in the same place, so a report can show them once.
"""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

_FRAMES_SHOWN = 8
_OURS = tuple(folder + os.sep for folder in sys.modules[__name__.partition(".")[0]].__path__)
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def is_ours(self) -> bool:
        return self.file.startswith(_OURS)

    @property
    def is_installed(self) -> bool:
        return not self.is_ours and bool(_INSTALLED.search(self.file))

    @property
    def is_users(self) -> bool:
        return not (self.is_ours or self.is_installed or self.file.startswith(_STANDARD))

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


def frames_of(frame: FrameType | None) -> list[Frame]:
    """Return the stack that ends in `frame`, outermost first."""
    frames = []
    while frame is not None:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


def users_place(frame: FrameType | None) -> str:
    """Return the innermost line of the program's own code in the stack, or "" if there is none."""
    return next((str(each) for each in reversed(frames_of(frame)) if each.is_users), "")


def of_threads(frames: Mapping[int, FrameType]) -> dict[str, str]:
    """Return each thread's brief stack by its name, the main one first, without idle threads."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    order = sorted(frames, key=lambda thread: thread != threading.main_thread().ident)
    return _named((names.get(thread, "thread"), frames_of(frames[thread])) for thread in order)


def from_dump(dump: str) -> dict[str, str]:
    """Like `of_threads`, from the text that `faulthandler` wrote. The main thread is last there."""
    dump = _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), dump)
    threads = [
        [Frame(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(part)][::-1]
        for part in dump.split("(most recent call first):")[:0:-1]
    ]
    return _named(("thread" if at else "MainThread", each) for at, each in enumerate(threads))


def _named(threads: Iterable[tuple[str, list[Frame]]]) -> dict[str, str]:
    """Threads that run the program's own code come first. Equal names get a number."""
    stacks: dict[str, str] = {}
    for name, frames in sorted(threads, key=lambda it: not any(f.is_users for f in it[1])):
        if text := _brief(frames, is_main=name == "MainThread"):
            stacks[f"{name} #{len(stacks)}" if name in stacks else name] = text
    return stacks


def _brief(frames: Sequence[Frame], is_main: bool) -> str:
    """Return the stack as text, or "" for a thread that is not worth showing."""
    shown = [at for at, frame in enumerate(frames) if frame.is_users]
    # With none of the program's frames, show those of installed packages, unless this is a
    # background thread that sleeps in `threading`.
    if not shown and frames and (is_main or frames[-1].file != threading.__file__):
        shown = [at for at, frame in enumerate(frames) if frame.is_installed]
    if not shown:
        return ""
    lines = []
    for file, line, function in (frames[at] for at in shown[-_FRAMES_SHOWN:]):
        lines.append(f'  File "{file}", line {line}, in {function}')
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source}")
    if below := frames[shown[-1] + 1 :]:
        # Inside mpirpc the innermost frame is left out: our waits poll, so it would differ between
        # ranks that are in the same wait.
        is_ours = any(frame.is_ours for frame in below)
        called = f"{below[0].function} ({below[0].file})"
        lines.append(
            f"  inside {called}" + ("" if is_ours or not below[1:] else f", at {below[-1]}")
        )
    return "\n".join(lines) + "\n"
