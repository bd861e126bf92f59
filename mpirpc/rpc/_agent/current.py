"""The agent of the last `init_rpc`, which the public functions look up."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from mpirpc._process import ending
from mpirpc.errors import MpirpcError

if TYPE_CHECKING:
    from mpirpc.rpc._agent.agent import Agent

last: Agent | None = None


def is_running() -> bool:
    return last is not None and not last.closed


def agent() -> Agent:
    if last is None or last.closed:
        state = "call mpirpc.init_rpc() first" if last is None else "it has been shut down"
        if ending.is_forked():
            state = "a forked child, such as a DataLoader worker, cannot make calls"
        raise MpirpcError(f"RPC has not been initialized: {state}")
    return last


def _close_in_child() -> None:
    if last is not None:
        last.closed = last.shutdown.has_begun = True


os.register_at_fork(after_in_child=_close_in_child)
