"""Learns which SystemExit ends the program on Python 3.10 and 3.11, which have no hook for it.

Wrapping `sys.exit` would miss `raise SystemExit(1)`, and mistake a caught exit for a real one. But
the interpreter reads `code` from the SystemExit that ends it, with no Python frame left on the
stack, and nothing else does that. So this rewrites `SystemExit.code` and `sys.exit`.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import NoReturn

_METH_VARARGS = 1


def on_system_exit(note: Callable[[object], None]) -> None:
    """Have `note` called with the code of the SystemExit that ends the program."""
    member = SystemExit.__dict__["code"]

    def read_code(error: SystemExit) -> object:
        code = member.__get__(error)
        if sys._getframe().f_back is None:
            note(code)
        return code

    (attributes,) = gc.get_referents(SystemExit.__dict__)
    attributes["code"] = property(read_code, member.__set__, member.__delete__, member.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    _make_exit_raise_an_instance()


class _Definition(ctypes.Structure):  # PyMethodDef
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("call", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_void_p),
    )


class _Builtin(ctypes.Structure):  # PyCFunctionObject, after its head
    _fields_ = tuple(
        (name, ctypes.c_void_p) for name in ("definition", "self", "module", "weak", "vectorcall")
    )


class _Exit(ModuleType):  # a builtin that is bound to a module pickles by its name
    def __call__(self, status: object = None, /) -> NoReturn:
        arguments = () if status is None else status if isinstance(status, tuple) else (status,)
        raise SystemExit(*arguments)


def _make_exit_raise_an_instance() -> None:
    """`sys.exit` raises a bare value, which has no `code` to read.

    The function is changed in place, because in `sys.exit(main())` it has been looked up already.
    """
    if not isinstance(sys.exit, BuiltinFunctionType):
        return
    builtin = _Builtin.from_address(id(sys.exit) + object.__basicsize__)
    if builtin.self != id(sys):
        return
    old, target = _Definition.from_address(builtin.definition), _Exit("sys")
    call = ctypes.cast(ctypes.pythonapi.PyObject_CallObject, ctypes.c_void_p)
    new = _Definition(old.name, call, _METH_VARARGS, old.doc)
    for lasting in (new, target):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(lasting))
    fields = _Builtin(ctypes.addressof(new), id(target), builtin.module, builtin.weak, None)
    memoryview(builtin).cast("B")[:] = bytes(fields)  # in one step, with the GIL
