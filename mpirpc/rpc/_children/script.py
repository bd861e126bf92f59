"""Gives a child the functions, classes and globals of its rank's script, without running it.

Calls name a script's functions as members of `__main__`. `multiprocessing` provides those by
running the script again, but ours call `init_rpc` at the top level, and whatever comes before that
would happen twice. cloudpickle sends each function with globals of its own, so a task would not see
a global that the initializer has set.

So a child's `__main__` starts empty, and asks the rank for each name that it lacks. The rank
pickles that object by value, along with every name of the script that it uses and that the child
does not have yet. All functions get the child's `__main__` as their globals. So each name is copied
once, at its first use, and from then on belongs to the child.
"""

from __future__ import annotations

import builtins
import io
import pickle
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

import cloudpickle

from mpirpc.errors import SerializationError
from mpirpc.rpc._handles.rref import RRef
from mpirpc.rpc._serialization import interactive_code
from mpirpc.rpc._serialization.packed import Packed

_METHODS = (types.MethodType, types.BuiltinMethodType)


def _globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _Globals:
    """Is unpickled as the globals of `__main__`."""

    def __reduce__(self) -> Any:
        return _globals, ()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, known: Collection[str]) -> None:
        super().__init__(file, 5)
        self.names: list[str] = []  # those that the child must get, in the order met
        self.rrefs: list[RRef[Any]] = []
        self._known = known

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, RRef):
            return None
        self.rrefs.append(value)
        return len(self.rrefs) - 1

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:
            return interactive_code.reduce_code(value)
        if type(value) in _METHODS and (module := _module_with(value)) is not None:
            return getattr, (module, value.__name__)
        if not isinstance(value, interactive_code.KINDS):
            return super().reducer_override(value)
        if value.__module__ == "__main__" and interactive_code.has_name(value):
            if (name := value.__qualname__.partition(".")[0]) in self._known:
                return NotImplemented
            self.names.append(name)
            if isinstance(value, interactive_code.CACHED):
                return interactive_code.reduce_cached(value)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            # cloudpickle drops this, and a nested class could then not go back by its name.
            reduced[2][0]["__qualname__"] = value.__qualname__
        if reduced is NotImplemented or getattr(value, "__globals__", None) is not _globals():
            return reduced
        make, (code, _, *arguments), (attributes, members), *rest = reduced
        used = {name: it for name, it in members["__globals__"].items() if name not in self._known}
        self.names += used
        state = attributes, {**members, "__globals__": used}
        return make, (code, _Globals(), *arguments), state, *rest


def _module_with(method: Any) -> types.ModuleType | None:
    """Return the module that offers a bound method as a function, as `random` does `choice`.

    Pickle would copy the object behind it. Every child would then draw the same random numbers.
    """
    owner = method.__self__
    if owner is None or isinstance(owner, type | types.ModuleType):
        return None
    module = sys.modules.get(type(owner).__module__)
    is_offered = getattr(module, "__dict__", {}).get(method.__name__) is method
    return module if is_offered and module is not sys.modules["__main__"] else None


def export(name: str, known: Collection[str]) -> Packed:
    """On the rank: pickle a name of the script, for a child that has the names `known`.

    The result is a series of pairs of a name and its value. It is empty if there is no such name.
    """
    script, file = _globals(), io.BytesIO()
    pickler, done = _Pickler(file, known), set()
    pickler.names += [name] if name in script else []
    try:
        for each in pickler.names:  # which grows meanwhile
            if each not in done:
                done.add(each)
                pickler.dump((each, script[each]))
    except Exception as error:
        culprit = next((it for it in pickler.names if not _can_be_pickled(script[it])), name)
        user = "" if culprit == name else f", which {name!r} uses,"
        raise SerializationError(
            f"the script's global {culprit!r}{user} cannot be pickled for a child process "
            f"({type(error).__name__}: {error}). Move the code into a module, or make that object "
            "in the child itself, as in an initializer."
        ) from error
    return Packed(file.getvalue(), rrefs=pickler.rrefs)


def _can_be_pickled(value: object) -> bool:
    try:
        _Pickler(io.BytesIO(), _globals()).dump(value)
    except Exception:
        return False
    return True


def install(file: str | None, ask: Callable[[str, list[str]], Packed]) -> None:
    """In the child: make an empty `__main__`, which gets what it lacks from the rank's `export`."""
    module: Any = types.ModuleType("__main__")
    script = vars(module)

    def fetch(name: str) -> Any:
        if not name.startswith("__"):  # libraries probe every module for such names
            _load(ask(name, [*script]), script)
        if name not in script:
            raise AttributeError(f"the rank's script has not defined {name!r}")
        return script[name]

    script.update(__getattr__=fetch, __builtins__=builtins, **({"__file__": file} if file else {}))
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module


class _Unpickler(pickle.Unpickler):
    rrefs: Any

    def persistent_load(self, number: int) -> object:
        return self.rrefs[number]


def _load(exported: Packed, script: dict[str, Any]) -> None:
    file, before = io.BufferedReader(io.BytesIO(exported.body)), set(script)
    unpickler = _Unpickler(file)
    unpickler.rrefs = exported.rrefs
    try:
        while file.peek(1):
            script.setdefault(*unpickler.load())
    except BaseException:
        for name in script.keys() - before:  # or a function could stay without its globals
            del script[name]
        raise
