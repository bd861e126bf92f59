"""Learns why the program is ending, which Python tells no exit handler.

Wrapping `sys.exit` would miss `raise SystemExit(1)`, and mistake a caught exit for a real one. But
the interpreter reads `code` from the SystemExit that ends it, with no Python frame left on the
stack, and nothing else does that. An uncaught exception is left in `sys.last_traceback`, whichever
`sys.excepthook` printed it.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import sys
import threading
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import NoReturn

_METH_VARARGS = 1

_requested = 0
_entry_point: CodeType | None = None


@functools.cache
def observe() -> None:
    """Start to look out for the end of the program."""
    global _entry_point
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        _entry_point, frame = frame.f_code, frame.f_back

    member = SystemExit.__dict__["code"]

    def read_code(error: SystemExit) -> object:
        global _requested
        code = member.__get__(error)
        if sys._getframe().f_back is None:
            _requested = 0 if code is None else code & 0xFF if isinstance(code, int) else 1
        return code

    (attributes,) = gc.get_referents(SystemExit.__dict__)
    attributes["code"] = property(read_code, member.__set__, member.__delete__, member.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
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
    """Before Python 3.12, `sys.exit` raises a bare value, which has no `code` to read.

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


def uncaught() -> BaseException | None:
    """The exception that ended the program, if one did."""
    # Debuggers and pytest also set these, for exceptions that never reached the outermost frame.
    traceback = getattr(sys, "last_traceback", None)
    if traceback is not None and traceback.tb_frame.f_code is _entry_point:
        return sys.last_value
    return None


def current() -> int:
    """The status that the process is about to exit with."""
    error = uncaught()
    if error is None:
        return _requested
    return 130 if isinstance(error, KeyboardInterrupt) else 1
