"""Finds files that another host has just made.

NFS remembers for up to a minute that a name was absent, unless the folder that it was looked up
in is opened. That may be any folder on the way to the file.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def exists(path: str | os.PathLike[str]) -> bool:
    """Whether `path` exists now. After True, other calls on it see it too."""
    if os.path.exists(path):
        return True
    real = Path(os.path.realpath(path))  # a link may lead to another folder's stale entry
    for end in dict.fromkeys([real, Path(path).absolute()]):
        for part in [*reversed(end.parents), end]:
            if not os.path.exists(part):
                with contextlib.suppress(OSError):
                    os.listdir(part.parent)
                if not os.path.exists(part):
                    break
    return os.path.exists(path)
