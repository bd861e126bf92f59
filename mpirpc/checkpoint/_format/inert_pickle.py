"""A `pickle_module` for `torch.load` that builds tensors and plain values, and nothing else.

`weights_only=True` refuses a whole file for one object of a class that it does not know, such as
the `Namespace` that Lightning saves beside the weights. This unpickler puts an `Unread` in the
place of such an object. It imports nothing that the file names, so no code from the file can run.
"""

from __future__ import annotations

import codecs
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import IO, Any

import torch

from mpirpc._memory.views import DTYPES
from mpirpc.checkpoint import _torch_private


class Unread:
    """Stands for an object that only its own code could rebuild. It drops what it is given."""

    name: str  # of its class or function
    dump_patches = False  # torch reads this from the class of a module in a file from before 1.6

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> Unread:
        return self

    def _ignore(self, *_: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


def unread_in(value: object) -> str | None:
    """Return the name of an object in this value that was not rebuilt, or None if all were."""
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if isinstance(each, Unread) or (isinstance(each, type) and issubclass(each, Unread)):
            return each.name
        if isinstance(each, dict | list | tuple | set | frozenset) and id(each) not in seen:
            seen.add(id(each))
            pending += each.items() if isinstance(each, dict) else each
    return None


def _data_of(data: object, *_: object) -> object:
    return data


def _plain_tensor(build: Callable[..., object], kind: object, arguments: Any, _: object) -> object:
    """Rebuild a tensor that had attributes, without them. That of a subclass stays unread."""
    return build(*arguments) if getattr(kind, "name", "") == "torch.Tensor" else kind


_BUILDERS: dict[str, Callable[..., object]] = {
    **_torch_private.tensor_builders(_data_of, _plain_tensor),
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "_codecs.encode": lambda text, _: codecs.latin_1_encode(text)[0],  # how protocol 2 saves bytes
    **{
        f"{module}.{kind.__name__}": kind
        for module in ("builtins", "__builtin__")
        for kind in (set, frozenset, complex)
    },
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in DTYPES:
            return DTYPES[name]
        if (build := _BUILDERS.get(f"{module}.{name}")) is not None:
            # A pickle can set attributes on what it is given, so it gets a function of its own.
            return lambda *arguments: build(*arguments)
        return type("Unread", (Unread,), {"name": f"{module}.{name}"})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
