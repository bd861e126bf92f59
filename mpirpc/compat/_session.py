"""Tells whether the running RPC was started through torch's `init_rpc`, or through mpirpc's.

`mpirpc run` installs compat for every program. But a program that calls `mpirpc.init_rpc` is
written for mpirpc, and must behave as it would without compat.
"""

from __future__ import annotations

from mpirpc.rpc.internal import Runtime, is_running

_started: object = None  # the lifetime of the latest RPC that torch's `init_rpc` started


def note_start() -> None:
    global _started
    _started = Runtime().lifetime


def is_native() -> bool:
    """Return whether RPC is running, and was started by `mpirpc.init_rpc` directly."""
    return is_running() and Runtime().lifetime is not _started
