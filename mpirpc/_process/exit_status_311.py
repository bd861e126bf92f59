"""Learns which SystemExit ends the program on Python 3.10 and 3.11, which have no hook for it.

Wrapping `sys.exit` would miss `raise SystemExit(1)`, and would mistake an exit that the program
catches for a real one. But the interpreter reads `code` from the SystemExit that ends it, with no
Python frame left on the stack, and nothing else does that. So this file turns `SystemExit.code`
into a property that notices such a read. It also changes `sys.exit`, so that there always is an
instance to read `code` from.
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

    # A builtin type's `__dict__` is a read-only proxy. The collector gives away the dict behind it.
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


class _Exit(ModuleType):
    """What `sys.exit` calls from now on.

    It is a module because it becomes the builtin's `self`, and a builtin that is bound to a module
    still pickles by its name.
    """

    def __call__(self, status: object = None, /) -> NoReturn:
        arguments = () if status is None else status if isinstance(status, tuple) else (status,)
        raise SystemExit(*arguments)


def _make_exit_raise_an_instance() -> None:
    """Change `sys.exit`, which sets only a bare value as the exception, with no `code` to read.

    Assigning to `sys.exit` would come too late for `sys.exit(main())`, which has looked the
    function up before `main` runs. So the builtin is changed in place: its C function becomes
    `PyObject_CallObject` and its `self` an `_Exit`, so that `sys.exit(*args)` calls that object.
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
    memoryview(builtin).cast("B")[:] = bytes(fields)  # all fields at once, under the GIL
