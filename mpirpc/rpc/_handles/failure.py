"""An exception as data, from which a new exception is built each time that it is raised.

Pickling the exception itself fails in several ways. Pickle rebuilds it by calling its class with
`args`, which breaks for a class whose constructor takes other parameters. One unpicklable field
loses the whole error. And raising one object again and again makes its traceback grow, and keeps
the frames of every waiter alive.

So a `Failure` holds a *recipe*: the exception's class, its own `__reduce__` if it has one, its
arguments and its fields. Exceptions among those become recipes too. The traceback travels as text,
and is chained to the new exception as its cause.
"""

from __future__ import annotations

import builtins
import functools
import traceback
import types
from collections.abc import Callable
from typing import Any, NoReturn

from mpirpc._process.interrupts import came_from_handler
from mpirpc._text import log
from mpirpc.errors import RemoteError
from mpirpc.rpc._handles.finalizers import do_nothing, finalizer_in

# A remote traceback includes those of the calls nested below it. Without a cap, passing an error up
# through a deep nest of calls would take quadratic time.
_TRACEBACK_CHARACTERS = 32_000
_DEEPEST = 20  # levels of exceptions inside exceptions; deeper ones become text
_Group: Any = getattr(builtins, "BaseExceptionGroup", ())  # Python 3.10 has none


class Failure:
    """An exception that can be pickled, and raised any number of times.

    `rebuild(*recipe)` makes the exception. `remote_traceback` and `rank` say where it was first
    raised. Both are None for an error that this rank's RPC has made itself, such as a timeout.
    """

    _at_end: Callable[[], object] = do_nothing  # or else warns that nobody has seen this failure
    __del__ = finalizer_in("_at_end")

    def __init__(
        self,
        rebuild: Callable[..., Any],
        recipe: Any,
        remote_traceback: str | None = None,
        rank: int | None = None,
    ) -> None:
        self.rebuild = rebuild
        self.recipe = recipe
        self.remote_traceback = remote_traceback
        self.rank = rank

    def __reduce__(self) -> Any:
        return Failure, (self.rebuild, self.recipe, self.remote_traceback, self.rank)

    def warn_unless_seen(self, what: str) -> None:
        """Log a warning when this object dies, unless it has been raised or marked as seen."""
        text = "%s failed, and nothing waited for it: %s"
        self._at_end = functools.partial(log.warning, text, what, self.summary())

    def mark_seen(self) -> None:
        self._at_end = do_nothing

    @classmethod
    def own(cls, kind: type[Exception], message: str) -> Failure:
        """Return a failure of RPC's own making, which has no traceback."""
        return cls(kind, (message,))

    @classmethod
    def caught(cls, error: BaseException, where: str, rank: int) -> Failure:
        """Return the failure for an exception caught on the worker `rank`, whose label is
        `where`."""
        text = f"on {where}:\n{''.join(traceback.format_exception(error)).rstrip()}"
        if len(text) > _TRACEBACK_CHARACTERS:
            half = _TRACEBACK_CHARACTERS // 2
            text = f"{text[:half]}\n...\n{text[-half:]}"
        if not isinstance(error, Exception):  # a SystemExit would end the caller in silence
            return cls(RemoteError, (f"{error!r} on {where}",), text, rank)
        try:
            return cls(_rebuild, _recipe(error), text, rank)
        except Exception:
            return cls(RemoteError, (text,), text, rank)

    def summary(self) -> str:
        return self.remote_traceback or str(self.recipe[0])

    def without(self, is_bad: Callable[[Any], bool]) -> Failure:
        """Return the same failure, with text in place of each part that `is_bad`."""
        if self.rebuild is not _rebuild or is_bad(self.recipe[0]):
            return Failure(RemoteError, (self.summary(),), self.remote_traceback, self.rank)
        return Failure(_rebuild, _without(self.recipe, is_bad), self.remote_traceback, self.rank)

    def throw(self) -> NoReturn:
        self.mark_seen()
        if self.remote_traceback is None:
            raise self._exception()
        cause: Any = RemoteError(self.remote_traceback)
        cause._rank = self.rank
        raise self._exception() from cause

    def _exception(self) -> BaseException:
        try:
            return self.rebuild(*self.recipe)
        except Exception as error:
            if came_from_handler(error):
                raise
            return RemoteError(self.summary())


def _builtin_base(kind: type) -> Any:
    """Return the nearest base of an exception's class that is one of Python's own."""
    return next(base for base in kind.__mro__ if getattr(builtins, base.__name__, None) is base)


class _NestedException:
    """An exception among another's arguments or fields, such as a member of a group."""

    def __init__(self, recipe: Any, text: str) -> None:
        self.recipe, self.text = recipe, text


def _each(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a value of this kind, or to such values in a plain list, tuple or dict."""
    if type(value) in (list, tuple) and any(isinstance(it, kind) for it in value):
        return type(value)(change(it) if isinstance(it, kind) else it for it in value)
    if type(value) is dict and any(isinstance(it, kind) for it in value.values()):
        return {key: change(it) if isinstance(it, kind) else it for key, it in value.items()}
    return change(value) if isinstance(value, kind) else value


def _each_part(arguments: Any, fields: dict[str, Any], change: Callable[[Any], Any]) -> Any:
    return tuple(map(change, arguments)), {name: change(it) for name, it in fields.items()}


def _without(recipe: Any, is_bad: Callable[[Any], bool]) -> Any:
    """Return a recipe in which each argument or field that `is_bad` is replaced by text."""

    def safe_inner(inner: _NestedException) -> _NestedException:
        if is_bad(inner.recipe[0]):
            return _NestedException((RemoteError, None, (inner.text,), {}), inner.text)
        return (
            _NestedException(_without(inner.recipe, is_bad), inner.text) if is_bad(inner) else inner
        )

    def safe(value: Any) -> Any:
        value = _each(value, _NestedException, safe_inner)
        return object.__repr__(value) if is_bad(value) else value

    kind, _, arguments, fields = recipe
    return kind, None, *_each_part(arguments, fields, safe)


def _recipe(error: BaseException, outer: tuple[int, ...] = ()) -> Any:
    """Return (class, its own reduction or None, arguments, fields) for an exception.

    `outer` holds the ids of the exceptions that contain this one, to break cycles.
    """

    def inner(it: BaseException) -> _NestedException:
        text = f"{type(it).__qualname__}: {it}"
        if id(it) in (*outer, id(error)) or len(outer) >= _DEEPEST:
            return _NestedException((RemoteError, None, (text,), {}), text)
        return _NestedException(_recipe(it, (*outer, id(error))), text)

    kind = type(error)
    base = _builtin_base(kind)
    own = error.__reduce__() if kind.__reduce__ is not base.__reduce__ else None
    _, arguments, *state = base.__reduce__(error)
    fields = dict(*state)
    # The built-in `__reduce__` gives the fields in `__dict__`, but not those in `__slots__`.
    for ancestor in kind.__mro__[: kind.__mro__.index(base)]:
        for name, slot in vars(ancestor).items():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(error, name):
                fields[name] = getattr(error, name)
    if base is AttributeError:
        fields.pop("obj", None)  # the object that lacked the attribute, which may be anything
    if isinstance(error, AttributeError | NameError):
        fields["name"] = error.name
    # A group is rebuilt by the built-in constructor, and a subclass's `args` may not suit that.
    if isinstance(error, _Group):
        arguments = (error.message, list(error.exceptions))
    return kind, own, *_each_part(arguments, fields, lambda it: _each(it, BaseException, inner))


def _rebuild(kind: type, own: Any, arguments: tuple[Any, ...], fields: dict[str, Any]) -> Any:
    if own is not None:
        # An inherited `__reduce__` may not suit a subclass's constructor.
        try:
            error = own[0](*own[1])
            if len(own) > 2 and own[2] is not None:
                error.__setstate__(own[2])
            return error
        except Exception as problem:
            if came_from_handler(problem):
                raise
    # Bypass the class's own constructor, whose parameters need not be the exception's `args`.
    base = _builtin_base(kind)
    arguments, fields = _each_part(
        arguments,
        fields,
        lambda it: _each(it, _NestedException, lambda inner: _rebuild(*inner.recipe)),
    )
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    for name, value in fields.items():
        object.__setattr__(error, name, list(value) if name == "__notes__" else value)
    return error


def error_of(future: Any) -> BaseException | None:
    """Return the exception of a finished future, or None if it has a value.

    The only way to read the exception is to have it raised, which adds the reading frames to its
    traceback. Those frames hold the future, which holds the exception from C++, in a cycle that the
    garbage collector cannot see. So they are cut off again.
    """
    try:
        future.value()
    except BaseException as error:
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        while frames and frames.tb_frame.f_globals.get("__name__") in ("torch.futures", __name__):
            frames = frames.tb_next
        return error.with_traceback(frames)
    return None


def rank_that_raised(error: BaseException) -> int | None:
    """Return the worker from which an exception came by RPC, or None if it was raised here."""
    return getattr(error.__cause__, "_rank", None)
