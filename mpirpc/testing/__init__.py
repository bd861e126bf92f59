"""Tools for testing programs that run on many ranks: a pytest plugin, and `fake_world`.

The plugin starts in `_plugin.py`. Under `--with-mpi`, `_ranks.py` keeps the ranks together, and
under plain `pytest`, `_launching.py` starts a job for the tests that need one.

pytest loads this module in every run, so importing it imports neither torch nor MPI.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpirpc.testing._fake_world import fake_world

__all__ = ["fake_world"]

pytest_plugins = ["mpirpc.testing._plugin", "mpirpc.testing._fixtures"]


def __getattr__(name: str) -> Any:
    if name == "fake_world":
        from mpirpc.testing._fake_world import fake_world

        return fake_world
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
