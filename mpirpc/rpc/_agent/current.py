"""The agent of the last `init_rpc`, which the public functions look up."""

from __future__ import annotations

import os

from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._handles import host
from mpirpc.rpc._threads.lifetime import not_running

last: Agent | None = None


def use(made: Agent) -> None:
    global last
    last, host.last = made, made.caller


def is_running() -> bool:
    return last is not None and not last.lifetime.is_over


def agent() -> Agent:
    if last is None or last.lifetime.is_over:
        raise not_running(last.lifetime if last else None)
    return last


def _close_in_child() -> None:
    if last is not None:
        last.lifetime.is_over = last.shutdown.is_closed = True


os.register_at_fork(after_in_child=_close_in_child)
