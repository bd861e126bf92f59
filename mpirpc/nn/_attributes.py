"""A remote layer's plain attributes: which are shown to the caller, and when they have changed.

Numbers, strings and short containers of those are *simple*, and the caller gets copies. In place of
a tensor or another container it gets an `OnOwner`. With no such attribute at all, `hasattr` would
be false, and a loop that collects the layers' auxiliary losses would find none in silence.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch.nn import Module

from mpirpc._state.modules import modules_in
from mpirpc.errors import MpirpcError

STANDARD = vars(Module()).keys() - {"training"}  # what every module has, such as its tables

_SIMPLE = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size))
_MUTABLE = frozenset((list, set, dict))
_LONGEST = 64  # items in a container that counts as simple


class OnOwner:
    """Takes the place of an attribute that stays on the owner. It can be replaced, but not used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}, which is on the layer's owner>"

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise MpirpcError(
            f"{self._name} is neither a parameter, a buffer nor a simple value, so it stays on "
            "the RemoteModule's owner. Have the forward return it, or read it there through "
            "get_module_rref()."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __bool__ = __float__ = __len__ = __iter__ = __getitem__ = __setitem__ = _refuse
    __torch_function__ = classmethod(lambda cls, *_, **__: cls("this attribute")._refuse())


def views_of(container: Any) -> list[Iterable[Any]]:
    """Return iterables that show what the container holds whenever they are read."""
    return [container, container.values()] if isinstance(container, dict) else [container]


def _is_simple(value: Any) -> bool:
    if type(value) in (tuple, list, set, dict):
        items = itertools.chain(*views_of(value))
        return len(value) <= _LONGEST and _SIMPLE.issuperset(map(type, items))
    return type(value) in _SIMPLE


def attributes_of(module: Module) -> dict[str, Any]:
    """On the owner: return what the caller is to be shown."""
    shown, own = {}, vars(module)
    for name in own.keys() - STANDARD:
        if _is_simple(value := own[name]):
            shown[name] = value
        elif isinstance(value, torch.Tensor) or type(value) in (tuple, *_MUTABLE):
            shown[name] = OnOwner(f"{type(module).__name__}.{name}")
    return shown


class AttributeWatch:
    """On the owner: tells whether a forward has set an attribute of a module or of its layers."""

    def __init__(self, module: Module) -> None:
        self._views: list[Iterable[Any]] = []
        for own in map(vars, modules_in(module)):
            values: list[Any] = [own.get(name) for name in own.keys() - STANDARD]
            self._views.append(own.values())
            for value in values:
                if type(value) in _MUTABLE and len(value) <= _LONGEST:
                    self._views += views_of(value)
        self._before = [*itertools.chain(*self._views)]

    def has_changed(self) -> bool:
        now = [*itertools.chain(*self._views)]
        return len(now) != len(self._before) or not all(map(operator.is_, now, self._before))
