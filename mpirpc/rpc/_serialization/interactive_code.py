"""Recognizes functions and classes that were defined at a prompt or in a notebook, and sends them.

Pickle sends code by name. Such code is in `__main__`, where another rank has no such name, or has
an older definition under it. So it must go by value, through cloudpickle. The functions of an
ordinary script are in `__main__` too, but every rank has those, and they go by name.

The `reduce_` functions mend what cloudpickle would lose on the way.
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

CACHED = type(functools.cache(abs))  # the class of a function under `lru_cache`
KINDS = (types.FunctionType, type, CACHED)

_GENERATED = "<string>"  # the file name of the methods that `dataclass` writes
_NO_FILE = "<dynamic-code>"  # what cloudpickle puts in place of every file's name


def is_interactive(value: Any) -> bool:
    """Return whether a function or a class of `__main__` was defined interactively."""
    if "ps1" not in vars(sys) and "__IPYTHON__" not in vars(builtins):  # quicker than hasattr
        return False
    script = _script(sys.argv[0] if sys.argv else "")
    if script is None:
        return True
    # There is both a script and a prompt, as under `python -i script.py`. Every rank has what the
    # script defines. A class knows no file, so go by its name and by its methods' files.
    if not isinstance(value, type):
        return _file_of(value) != script.co_filename
    members = [getattr(it, "__func__", getattr(it, "fget", it)) for it in vars(value).values()]
    files = {_file_of(it) for it in members if _is_from_main(it)}
    names = {each.co_name for each in script.co_consts if isinstance(each, types.CodeType)}
    is_in_script = value.__qualname__.partition(".")[0] in {*names, *script.co_names}
    return not (is_in_script and files <= {script.co_filename, os.path.abspath(_GENERATED)})


def has_name(value: Any) -> bool:
    """Return whether looking the value up by its module and name finds this very object."""
    found: Any = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def goes_by_value(value: Any) -> bool:
    """Return whether another rank could not find a function or a class by its name."""
    return not has_name(value) or (value.__module__ == "__main__" and is_interactive(value))


def reduce_cached(function: Any) -> Any:
    """Reduce a function under `functools.lru_cache` by value. By itself it pickles only by name."""
    return _cached, (function.cache_parameters(), function.__wrapped__)


def reduce_code(code: types.CodeType) -> Any:
    """Reduce a code object so that tracebacks on the other rank still show its file and lines.

    The lines are sent along if they exist only in this process's memory, as those of a prompt do.
    """
    make, parts = cloudpickle.Pickler.dispatch_table[types.CodeType](code)
    name = code.co_filename
    parts = tuple(name if type(part) is str and part == _NO_FILE else part for part in parts)
    entry: Any = linecache.cache.get(name, ())
    is_in_memory = len(entry) == 4 and entry[1] is None and not os.path.isfile(name)
    return (_code_with_lines, (parts, name, entry)) if is_in_memory else (make, parts)


def _code_with_lines(parts: tuple[Any, ...], name: str, entry: Any) -> types.CodeType:
    linecache.cache[name] = entry
    return types.CodeType(*parts)


def _cached(parameters: dict[str, Any], function: Callable[..., Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_from_main(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and value.__module__ == "__main__"


def _file_of(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return "" if code is None else os.path.abspath(code.co_filename)


@functools.cache
def _script(name: str) -> types.CodeType | None:
    """Return the compiled script that this process was started with, or None if there is none.

    `sys.orig_argv` decides, because IPython's `%run` puts a file in `sys.argv` that the other ranks
    have not run.
    """
    if name not in sys.orig_argv:
        return None
    try:
        with open(name, "rb") as file:
            return compile(file.read(), os.path.abspath(name), "exec")
    except (OSError, SyntaxError, ValueError):
        return None
