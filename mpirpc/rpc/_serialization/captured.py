"""Fails a call that has changed a variable which its code captured on the caller.

A lambda, a closure, a local class or code from a prompt goes by value, with copies of the variables
that it uses. A change to such a copy reaches no variable of the program, on either worker. So the
callee takes a digest of each before the call, and compares it afterwards.

A change is not lost if the result holds the changed object, as in `model.fit(x); return model`.
That is no excuse where the callee has a global of the same name, since the code was then likely
meant for that one.

A bound method also runs on a copy of its object. A program's own method may well do its work and
change that copy on the way. But if a method of Python's, NumPy's or torch's has changed the copy
and gives nothing back, as `list.append` and `load_state_dict` do, then the change was all its work.
"""

from __future__ import annotations

import dis
import gc
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mpirpc._memory.reach import ATOMS
from mpirpc.errors import MpirpcError
from mpirpc.rpc._serialization import local_classes
from mpirpc.rpc._serialization.fingerprint import ReadTolerantFingerprinter

METHODS = frozenset((types.MethodType, types.BuiltinMethodType, types.MethodWrapperType))

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_GLOBAL_WRITES = frozenset(("STORE_GLOBAL", "DELETE_GLOBAL"))
_FRAMEWORKS = sys.stdlib_module_names | {"mpirpc", "numpy", "torch"}
_MOST_SEARCHED = 100_000  # objects in a result
_EMPTY = object()  # what a cell holds before its variable is assigned


class ValueWithCode(NamedTuple):
    """What a pickle holds in place of a value that has code in it."""

    value: Any
    code: list[Any]  # the functions and classes in it that go by value


def is_programs(function: types.FunctionType) -> bool:
    """False for a closure of Python's or torch's own, such as a decorator's wrapper."""
    module = str(function.__globals__.get("__name__"))
    return module == "__main__" or module.partition(".")[0] not in _FRAMEWORKS


def check_assigns_no_global(function: types.FunctionType) -> None:
    if name := next(_assigned_globals(function.__code__), None):
        raise ValueError(
            f"{function.__qualname__} assigns to the global {name!r}. It is sent by value, so it "
            "would assign only to a copy. Define it at the top level of a module or of the script, "
            "or keep that state in an actor."
        )


def _assigned_globals(code: types.CodeType) -> Iterator[str]:
    if any(dis.opname[byte] in _GLOBAL_WRITES for byte in code.co_code[::2]):
        yield from (it.argval for it in dis.get_instructions(code) if it.opname in _GLOBAL_WRITES)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _assigned_globals(constant)


class _Variable(NamedTuple):
    function: types.FunctionType
    name: str
    is_also_here: bool  # this worker has a global of that name
    read: Callable[[], object]
    value: object
    digest: bytes | None


def _digest(value: object, is_exact: bool) -> bytes | None:
    if type(value) in ATOMS or value is _EMPTY or isinstance(value, _CODE):
        return None
    try:
        return ReadTolerantFingerprinter(is_exact).digest(value)
    except RecursionError:
        return None


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


def _functions_in(code: Sequence[Any]) -> Iterator[types.FunctionType]:
    """A class may have arrived before, and its methods are then not those in this message."""
    for each in code:
        if not isinstance(each, type):
            yield each
        elif local_classes.is_copy(each):
            members = (getattr(it, "__func__", it) for it in vars(each).values())
            yield from (it for it in members if isinstance(it, types.FunctionType))


def _is_frameworks_method(target: Any) -> bool:
    if type(target) not in METHODS or target.__self__ is None or isinstance(target.__self__, _CODE):
        return False
    module = getattr(target, "__module__", None) or type(target.__self__).__module__
    return module.partition(".")[0] in _FRAMEWORKS - {"mpirpc"}


class Captured:
    """The variables of the code in one request, as they were before the call."""

    def __init__(self, code: Sequence[Any], target: Any) -> None:
        self._variables: dict[object, _Variable] = {}
        self._method = target if _is_frameworks_method(target) else None
        self._object_digest = self._method and _digest(target.__self__, is_exact=True)
        for function in filter(is_programs, _functions_in(code)):
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            for name, cell in cells:
                self._add(id(cell), function, name, False, lambda cell=cell: _content(cell))
            copies = function.__globals__
            own = getattr(sys.modules.get(copies.get("__name__", "")), "__dict__", {})
            for name, value in list(copies.items()) if copies is not own else ():
                if not name.startswith("__"):
                    self._add((id(copies), name), function, name, name in own, lambda it=value: it)

    def _add(
        self, key: object, function: Any, name: str, is_also_here: bool, read: Callable[..., object]
    ) -> None:
        if key not in self._variables:
            digest = _digest(value := read(), is_also_here)
            self._variables[key] = _Variable(function, name, is_also_here, read, value, digest)

    def check(self, result: object, worker: str, actor: object = None) -> None:
        """Raise if a variable has changed, and neither the result nor the actor holds it."""
        method: Any = self._method
        gives_nothing = method and (result is None or method.__name__ == "load_state_dict")
        if gives_nothing and _digest(method.__self__, is_exact=True) != self._object_digest:
            raise MpirpcError(
                f"{worker}: {method.__qualname__} has changed its object, and that change is "
                "lost: a bound method is sent with a copy of its object. To change this worker's "
                "own object, call a function from the top level of a module or of the script, or "
                "call the method through an RRef or an actor."
            )
        for function, name, is_also_here, read, value, digest in self._variables.values():
            if (now := read()) is value and _digest(value, is_also_here) == digest:
                continue
            if not is_also_here and now is value and _holds([result, actor], value):
                continue
            raise MpirpcError(
                f"{worker}: the call has changed {name!r}, and that change is lost: "
                f"{function.__qualname__} was sent by value, with a copy of that variable. To "
                "change this worker's own global, call a function from the top level of a module "
                "or of the script. To work on a copy, pass it as an argument."
            )


def captured_by(code: Sequence[Any], target: Any) -> Captured | None:
    """`code` has come by value in a call of `target`. Return None if there is nothing to check."""
    return Captured(code, target) if code or _is_frameworks_method(target) else None


def _holds(result: object, wanted: object) -> bool:
    queue, seen = [result], {id(result)}
    for each in queue:
        if each is wanted:
            return True
        if not isinstance(each, _CODE) and len(queue) < _MOST_SEARCHED:
            children = (it for it in gc.get_referents(each) if type(it) not in ATOMS)
            fresh = {id(it): it for it in children if id(it) not in seen}
            seen.update(fresh)
            queue += fresh.values()
    return False
