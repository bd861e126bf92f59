"""Makes a class report its public module, such as `mpirpc`, in place of the file that defines it.

Pickles and tracebacks name a class by its `__module__`. With the public one there, users' pickles
still load after the class has moved to another private file.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import ForwardRef, TypeVar

_C = TypeVar("_C", bound=type)


def exported_by(module: str) -> Callable[[_C], _C]:
    """Return a decorator for a class that `module` exports.

    Put it above `@dataclass`, which must see the real module. Afterwards `inspect.getsource` still
    finds the class's methods, but no longer the class as a whole.
    """

    def rename(cls: _C) -> _C:
        # `typing.get_type_hints` would now look up the names in annotations in the public module,
        # which lacks most of them. So tie each annotation to the module in which it was written.
        annotations = cls.__annotations__
        for name, text in annotations.items():
            if isinstance(text, str):
                annotations[name] = ForwardRef(text, module=cls.__module__, is_class=True)
        cls.__module__ = module
        return cls

    return rename
