"""Runs a function once a package has been imported, without importing that package."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def after_import(package: str, callback: Callable[[], None]) -> None:
    """Call `callback` now if the package is loaded, and otherwise as its import ends."""
    if package in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportHook(package, callback))


class _ImportHook:
    """A finder that lets the other finders find one package, and adds a callback to its loader."""

    def __init__(self, package: str, callback: Callable[[], None]) -> None:
        self._package, self._callback = package, callback

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._package:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (each.find_spec(name, path) for each in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve many modules
                    self._callback()

            spec.loader.exec_module = execute_and_call_back
        return spec
