"""An exception as data, from which a fresh one is raised for each rank and each wait."""

from __future__ import annotations

import builtins
import functools
import operator
import traceback
import types
from collections.abc import Callable
from typing import Any, NoReturn

from mpirpc._process.interrupts import came_from_handler
from mpirpc._text import log
from mpirpc.errors import RemoteError

# A story includes those of the calls below it, so unwinding a deep nest would take quadratic time.
_STORY_CHARACTERS = 32_000


class Failure:
    """`story` tells where and how it was raised; None for an error of the rank's own making."""

    _at_end: Callable[[], object] = int

    def __init__(self, rebuild: Callable[..., Any], recipe: Any, story: str | None) -> None:
        self.rebuild = rebuild
        self.recipe = recipe
        self.story = story

    def __reduce__(self) -> Any:
        return Failure, (self.rebuild, self.recipe, self.story)

    # Unless it warns, it runs no Python code, in which a signal's exception would be lost.
    __del__ = property(operator.attrgetter("_at_end"))

    def warn_unless_seen(self, what: str) -> None:
        text = "%s failed, and nothing waited for it: %s"
        self._at_end = functools.partial(log.warning, text, what, self.summary())

    def mark_seen(self) -> None:
        self._at_end = int

    @classmethod
    def own(cls, kind: type[Exception], message: str) -> Failure:
        return cls(kind, (message,), None)

    @classmethod
    def caught(cls, error: BaseException, where: str) -> Failure:
        story = f"on {where}:\n{''.join(traceback.format_exception(error)).rstrip()}"
        if len(story) > _STORY_CHARACTERS:
            half = _STORY_CHARACTERS // 2
            story = f"{story[:half]}\n...\n{story[-half:]}"
        if not isinstance(error, Exception):  # SystemExit would end the caller without a word
            return cls(RemoteError, (f"{error!r} on {where}",), story)
        try:
            return cls(_rebuild, _recipe(error), story)
        except Exception:
            return cls(RemoteError, (story,), story)

    def summary(self) -> str:
        return self.story or str(self.recipe[0])

    def without(self, is_bad: Callable[[Any], bool]) -> Failure:
        """The same, with text in place of the fields that cannot be sent."""
        if self.rebuild is not _rebuild or is_bad(self.recipe[0]):
            return Failure(RemoteError, (self.summary(),), self.story)
        kind, _, arguments, fields = self.recipe

        def safe(value: Any) -> Any:
            return object.__repr__(value) if is_bad(value) else value

        fields = {name: safe(value) for name, value in fields.items()}
        return Failure(_rebuild, (kind, None, tuple(map(safe, arguments)), fields), self.story)

    def throw(self) -> NoReturn:
        self.mark_seen()
        if self.story is None:
            raise self._exception()
        raise self._exception() from RemoteError(self.story)

    def _exception(self) -> BaseException:
        try:
            return self.rebuild(*self.recipe)
        except Exception as error:
            if came_from_handler(error):
                raise
            return RemoteError(self.summary())


def _builtin_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if getattr(builtins, base.__name__, None) is base)


def _recipe(error: Exception) -> Any:
    kind = type(error)
    base = _builtin_base(kind)
    own = error.__reduce__() if kind.__reduce__ is not base.__reduce__ else None
    _, arguments, *state = base.__reduce__(error)
    fields = dict(*state)
    for ancestor in kind.__mro__[: kind.__mro__.index(base)]:
        for name, slot in vars(ancestor).items():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(error, name):
                fields[name] = getattr(error, name)
    if base is AttributeError:
        fields.pop("obj", None)
    if isinstance(error, AttributeError | NameError):
        fields["name"] = error.name
    return kind, own, arguments, fields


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
    # Not through the class's own constructor, whose parameters need not be the exception's args.
    base = _builtin_base(kind)
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    for name, value in fields.items():
        object.__setattr__(error, name, list(value) if name == "__notes__" else value)
    return error


def error_of(future: Any) -> BaseException | None:
    """The exception of a finished future, without the frames that it gains by being read.

    Those frames hold the future, which holds the exception from C++: a cycle never collected.
    """
    try:
        future.value()
    except BaseException as error:
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        while frames and frames.tb_frame.f_globals.get("__name__") in ("torch.futures", __name__):
            frames = frames.tb_next
        return error.with_traceback(frames)
    return None
