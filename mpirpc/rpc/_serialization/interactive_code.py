"""Functions and classes that were typed at a prompt or in a notebook, which must go by value.

They are in `__main__`, where another rank has no such name, or an older version under it.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import linecache
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

CACHED = type(functools.cache(abs))
KINDS = (types.FunctionType, type, CACHED)

_GENERATED = "<string>"  # the file of a dataclass's methods
_NO_FILE = "<dynamic-code>"  # what cloudpickle puts in place of every file's name


def is_interactive(value: Any) -> bool:
    """For one of the KINDS, from `__main__`."""
    if "ps1" not in vars(sys) and "__IPYTHON__" not in vars(builtins):  # quicker than hasattr
        return False
    script = _script(sys.argv[0] if sys.argv else "")
    if script is None:
        return True
    # As under `python -i script.py`, whose own functions every rank has.
    if not isinstance(value, type):
        return _file_of(value) != script.co_filename
    members = [getattr(it, "__func__", getattr(it, "fget", it)) for it in vars(value).values()]
    files = {_file_of(it) for it in members if _is_from_main(it)}
    names = {each.co_name for each in script.co_consts if isinstance(each, types.CodeType)}
    is_in_script = value.__qualname__.partition(".")[0] in {*names, *script.co_names}
    return not (is_in_script and files <= {script.co_filename, os.path.abspath(_GENERATED)})


def has_name(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def reduce_cached(function: Any) -> Any:
    """`functools.lru_cache` pickles by name alone."""
    return _cached, (function.cache_parameters(), function.__wrapped__)


def reduce_code(code: types.CodeType) -> Any:
    """Keep the file's name for tracebacks, and its lines if a prompt holds them in memory."""
    make, parts = cloudpickle.Pickler.dispatch_table[types.CodeType](code)
    name = code.co_filename
    parts = tuple(name if type(part) is str and part == _NO_FILE else part for part in parts)
    entry: Any = linecache.cache.get(name, ())
    is_in_memory = len(entry) == 4 and entry[1] is None and not os.path.isfile(name)
    return (_code_with_lines, (parts, name, entry)) if is_in_memory else (make, parts)


def keeping_original(reduced: Any) -> Any:
    """cloudpickle would give a class that comes back methods with copies of their globals."""
    if not (isinstance(reduced, tuple) and len(reduced) == 6):
        return reduced
    return *reduced[:5], functools.partial(_set_unless_original, reduced[5])


def _code_with_lines(parts: tuple[Any, ...], name: str, entry: Any) -> types.CodeType:
    linecache.cache[name] = entry
    return types.CodeType(*parts)


def _cached(parameters: dict[str, Any], function: Callable[..., Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _set_unless_original(set_state: Callable[[type, Any], object], cls: type, state: Any) -> None:
    if not has_name(cls):
        set_state(cls, state)


def _is_from_main(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and value.__module__ == "__main__"


def _file_of(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return "" if code is None else os.path.abspath(code.co_filename)


@functools.cache
def _script(name: str) -> types.CodeType | None:
    """The program that this process was started with. IPython's `%run` changes only `sys.argv`."""
    if name not in sys.orig_argv:
        return None
    try:
        with open(name, "rb") as file:
            return compile(file.read(), os.path.abspath(name), "exec")
    except (OSError, SyntaxError, ValueError):
        return None
