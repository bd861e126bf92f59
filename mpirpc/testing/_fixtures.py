"""The `rpc` fixture, which starts RPC for one test and then checks that nothing was left behind."""

from __future__ import annotations

import gc
import threading
from collections.abc import Generator, Iterator
from types import ModuleType
from typing import Any

import pytest

import mpirpc

_MUST_BE_ZERO = (
    "pending_calls",
    "deadlines",
    "owned_rrefs",
    "held_rrefs",
    "leaked_rrefs",
    "autograd_contexts",
    "running_handlers",
    "queued_handlers",
)
_has_raised = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, Any]:
    if call.excinfo is not None:
        item.stash[_has_raised] = True
    return (yield)


@pytest.fixture
def rpc(request: pytest.FixtureRequest) -> Iterator[ModuleType]:
    """RPC, running on every rank for one test, which fails if it leaves anything behind.

    The value is the module `mpirpc`. `@pytest.mark.rpc_options(...)` gives its `Options`.
    """
    options = None
    if marker := request.node.get_closest_marker("rpc_options"):
        options = marker.args[0] if marker.args else mpirpc.Options(**marker.kwargs)
    threads_before = set(threading.enumerate())
    mpirpc.init_rpc(rpc_backend_options=options)
    # The collection after the test would spend a tenth of a second on torch's objects, so they are
    # frozen. If the program has frozen its own, we leave that alone. Python 3.12 freezes some
    # hundreds by itself.
    is_ours_to_freeze = gc.get_freeze_count() < 10_000
    if is_ours_to_freeze:
        gc.freeze()
    try:
        yield mpirpc
        # Wait until every rank is through the test, since handlers may make more garbage here.
        if ranks := request.config.pluginmanager.get_plugin("mpirpc-ranks"):
            ranks.link.exchange(f"the teardown of {request.node.nodeid}", is_last=False)
        gc.collect()
    finally:
        if is_ours_to_freeze:
            gc.unfreeze()
    mpirpc.shutdown()

    # After an exception there is no point in checking: its traceback keeps the test's variables
    # alive.
    if not request.node.stash.get(_has_raised, False):
        stats = mpirpc.stats()
        leaks = [f"{name}={stats[name]}" for name in _MUST_BE_ZERO if stats[name]]
        leaks += [
            f"thread {thread.name}"
            for thread in threading.enumerate()
            if thread.name.startswith("mpirpc") and thread not in threads_before
        ]
        if leaks:
            pytest.fail(f"the test left behind: {', '.join(leaks)}", pytrace=False)
