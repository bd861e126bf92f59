"""Finds files that another host has just made.

Once a lookup has failed, NFS remembers for up to a minute that the name was absent, so
`os.path.exists` can go on saying no. Opening the folder that the name was looked up in clears that.
The stale entry may be in any folder on the way to the file, so each one is tried.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def exists(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` exists now. Once this says so, other calls on the path see it too."""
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
