"""Foresees whether this process can take more memory.

Linux grants an allocation that it cannot back, and later kills a process when the pages are
touched. So the only way to give an error instead is to look first: at what the host has available,
and at the limits of this process's control groups, which is how SLURM and containers bound a job.

This file has no state but a cache, and no lock.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")

_SPARE_BYTES = 64 << 20  # left over for everything else
_NO_LIMIT = 1 << 60  # version 1 of control groups writes "no limit" as a number above this
# For each version: the files with the limit and the usage, and the prefix of names in memory.stat.
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = ("memory.max", "memory.current", "")


def check_room(size: int) -> None:
    """Raise MemoryError unless so many more bytes fit."""
    room = min([_on_host(), *(_in_group(*group) for group in _limited_groups())]) - _SPARE_BYTES
    if size > room:
        raise MemoryError(f"{size:,} more bytes are needed, and {max(room, 0):,} are available")


def _on_host() -> int:
    numbers = _numbers(PROC / "meminfo")
    if "MemAvailable:" not in numbers:
        return sys.maxsize
    return 1024 * (numbers["MemAvailable:"] + numbers.get("SwapFree:", 0))


def _in_group(folder: Path, limit: str, usage: str, prefix: str) -> int:
    stat = _numbers(folder / "memory.stat")
    # The usage includes cached files, which the kernel drops before it kills.
    cached = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
    return _number(folder / limit, _NO_LIMIT) - _number(folder / usage, 0) + cached


@functools.cache
def _limited_groups() -> list[tuple[Path, str, str, str]]:
    return [group for group in _groups() if _number(group[0] / group[1], _NO_LIMIT) < _NO_LIMIT]


def _groups() -> Iterator[tuple[Path, str, str, str]]:
    """Yield this process's control groups for memory, and those that contain them."""
    for line in _text(PROC / "self" / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            if not controllers:
                yield CGROUPS / folder, *_VERSION_2
            elif "memory" in controllers.split(","):
                yield CGROUPS / "memory" / folder, *_VERSION_1


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _number(file: Path, default: int) -> int:
    text = _text(file).strip()
    return int(text) if text.isdigit() else default


def _numbers(file: Path) -> dict[str, int]:
    """Read a file whose lines each begin with a name and a number."""
    return {words[0]: int(words[1]) for words in map(str.split, _text(file).splitlines())}
