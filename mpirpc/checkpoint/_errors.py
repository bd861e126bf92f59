"""The warning of a save or a load."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable

import mpirpc
from mpirpc._public import exported_by

_PACKAGE = os.path.join(os.path.dirname(mpirpc.__file__), "")


@exported_by("mpirpc.checkpoint")
class CheckpointWarning(UserWarning):
    """A save or a load went on, past something that the user should know."""


def warn(messages: Iterable[str]) -> None:
    """Warn at the line that called into mpirpc."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    for message in messages:
        warnings.warn(message, CheckpointWarning, stacklevel=level)
