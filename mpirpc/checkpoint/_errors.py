"""The warning of a save or a load, and how a malformed file becomes an error."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator

import mpirpc
from mpirpc.errors import DamagedCheckpointError
from mpirpc.errors import StateMismatchError as StateMismatchError  # older pickles look here

_PACKAGE = os.path.join(os.path.dirname(mpirpc.__file__), "")


class CheckpointWarning(UserWarning):
    """A save or a load went on, past something that the user should know."""


def warn(messages: Iterable[str]) -> None:
    """Warn at the line that called into mpirpc."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    for message in messages:
        warnings.warn(message, CheckpointWarning, stacklevel=level)


@contextlib.contextmanager
def parsing(what: str) -> Iterator[None]:
    """Report whatever is wrong with the contents of a file as damage to it."""
    try:
        yield
    except RecursionError:
        raise DamagedCheckpointError(f"{what} is nested too deeply") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(f"{what} is malformed: {error!r:.300}") from error
