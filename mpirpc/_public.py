"""Gives a class its public path, so that users' pickles and tracebacks outlive a move."""

from __future__ import annotations

from collections.abc import Callable
from typing import ForwardRef, TypeVar

_C = TypeVar("_C", bound=type)


def exported_by(module: str) -> Callable[[_C], _C]:
    """Decorate a class that `module` exports. It goes above `@dataclass`, which needs the real one.

    `inspect.getsource` then finds the class's methods, but no longer the class as a whole.
    """

    def rename(cls: _C) -> _C:
        # `typing.get_type_hints` would look for the names in annotations in the public module.
        annotations = cls.__annotations__
        for name, text in annotations.items():
            if isinstance(text, str):
                annotations[name] = ForwardRef(text, module=cls.__module__, is_class=True)
        cls.__module__ = module
        return cls

    return rename
