"""PyTorch's distributed RPC stack on MPI.

Each public name is imported on first use, so that `import mpirpc` neither starts MPI nor loads
torch. Type checkers cannot follow such lazy imports, and need a stub, `__init__.pyi`. This file
reads the same stub to learn where each name is defined, so that there is only one list.
"""

import ast
import importlib
import pkgutil
from typing import Any

from mpirpc._process.imports import after_import as _after_import
from mpirpc._process.task import prepare as _prepare_task

__version__ = "0.2.0"

# For each public name, the module that the stub imports it from. For a submodule such as
# `mpirpc.nn`, that is this package itself.
_HOMES = {
    alias.name: statement.module
    for statement in ast.parse(pkgutil.get_data(__name__, "__init__.pyi")).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}

__all__ = sorted(["functions", *(name for name, home in _HOMES.items() if home != __name__)])


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] == __name__:
        return importlib.import_module(f"{__name__}.{name}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _watch_torch() -> None:
    """A load must know of calls of `to_empty` and `state_dict` that may come long before it."""
    from mpirpc._memory import state_dicts, uninitialized  # noqa: F401


def _watch_accelerate() -> None:
    from mpirpc import _accelerate

    _accelerate.watch()


_prepare_task()
_after_import("torch", _watch_torch)
_after_import("accelerate.state", _watch_accelerate)
