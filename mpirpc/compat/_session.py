"""Whether the RPC that runs was started through torch's names.

`mpirpc run` installs compat for every program. One that calls `mpirpc.init_rpc` is written for
mpirpc, and must behave as it does without compat.
"""

from __future__ import annotations

from mpirpc.rpc.internal import Runtime, is_running

_started: object = None


def note_start() -> None:
    global _started
    _started = Runtime().lifetime


def is_native() -> bool:
    return is_running() and Runtime().lifetime is not _started
