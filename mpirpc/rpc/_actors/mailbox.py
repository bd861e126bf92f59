"""An actor on its owner: the object, its queue of calls, and the one thread that runs them.

`Callee` puts each call that is addressed to the actor in its mailbox. The thread takes them in
turn, by the rules of `_protocol/turns.py`, and runs each through `Callee.handle`.

The thread runs in one of two ways. For a class without `async def` methods it is a plain loop,
`_serve`, so the methods are free to run an event loop of their own. For a class with any, it runs
an event loop, on which each turn is a callback, `_take_turn`. It also changes from the first way to
the second if a method returns a coroutine or an async generator after all.

An actor that is killed, or whose child process has died for good, is *cut off*: all its calls fail
at once. A thread cannot be stopped, so a method that is running goes on, and nothing waits for it.

`_lock` guards the turns, the requests to close, and how the thread is to be woken.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any

from mpirpc._memory.gpu import streams
from mpirpc._mpi import library
from mpirpc._process import ending
from mpirpc._protocol import wire
from mpirpc._protocol.group_order import MemberOrder
from mpirpc._protocol.pacing import SPIN
from mpirpc._protocol.status import ActorStatus
from mpirpc._protocol.turns import Turns
from mpirpc._text import name_of
from mpirpc.errors import MpirpcError
from mpirpc.rpc._actors.names import Claim, Holder, Names
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._agent.shutdown import unwind_abandoned_threads
from mpirpc.rpc._calls.coroutines import new_loop, run_until_stopped
from mpirpc.rpc._calls.request import DeferredReply, Request
from mpirpc.rpc._handles.future import call_soon_on
from mpirpc.rpc._handles.rref import Address
from mpirpc.rpc._threads.events import Latch, Wakeup
from mpirpc.rpc._threads.lifetime import BackgroundWork
from mpirpc.rpc._threads.thread_state import current_request, local

_now = time.monotonic


class ActorMailbox(BackgroundWork):
    can_be_stopped = False  # whether `_interrupt` ends the method that is running

    def __init__(self, name: str, is_async: bool) -> None:
        self.name = name
        self.instance: object = None  # the user's object, once its constructor has run
        self.plain_streams: set[Any] = set()
        self.order: MemberOrder[Request] | None = None
        self._agent = Agent.current()
        self.is_closing = False
        # An event loop would give each turn the context variables of the thread that scheduled it.
        self._variables = contextvars.Context()
        self._lock = threading.RLock()
        self._turns: Turns[Request] = Turns()
        self._loop = new_loop() if is_async else None
        self._tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly
        self._asleep: Latch | None = None  # not None while the thread waits for a call
        # The calls of `close` to answer; None once it has ended.
        self._closers: list[Request] | None = []
        self._fate: tuple[type[MpirpcError], str] = MpirpcError, "has been closed"
        self._is_left_behind = False  # it is cut off, and its thread may run on
        self._claim: Claim | None = None  # to its name
        self._thread = threading.Thread(target=self._run, name=f"mpirpc-actor-{name}", daemon=True)
        self._thread.start()
        self._agent.endpoint.background_work.add(self)
        if self._agent.lifetime.is_over:
            self.stop()

    def accept(self, request: Request) -> bool:
        with self._lock:
            is_accepted = self._turns.accept(request)
            if request.flags & wire.CLOSES:
                self.is_closing = True
            if self._asleep is not None:
                self._wake()
        return is_accepted

    def _wake(self) -> None:
        asleep, self._asleep = self._asleep, None
        if asleep is None:
            return
        if self._loop is None:
            asleep.set()
        else:
            call_soon_on(self._loop, self._take_turn)

    def resolve(self, function: Any) -> Callable[..., Any]:
        if self._turns.is_closed and function is not close:
            raise self.closed_error()
        if type(function) is str:
            return getattr(self.instance, function.rpartition(".")[2])
        return function

    def closed_error(self) -> MpirpcError:
        kind, fate = self._fate
        return kind(f"the actor {self.name} on {self._agent.endpoint.label} {fate}")

    def build(self, cls: Callable[..., object], args: Any, kwargs: Any, name: str | None) -> None:
        """Build the object. With a name, claim that first, and let `get_actor` find it last."""
        if name is None:
            self._construct(cls, args, kwargs)
            return
        names, address = Names.of(self._agent), current_request().anchor
        self._claim = claim = names.claim(name)
        try:
            self._construct(cls, args, kwargs)
        except BaseException:
            self._free_name()
            raise
        names.update(claim, Holder(is_granted=True, actor=(address, self.name)))

    def _construct(self, cls: Callable[..., object], args: Any, kwargs: Any) -> None:
        self.instance = cls(*args, **kwargs)

    def _drop_instance(self) -> None:
        self.instance = None

    def _interrupt(self) -> None:
        """End the method that is running, if that can be done. Any thread may call this."""

    def _free_name(self) -> None:
        if self._claim is not None and not self._agent.lifetime.is_over:
            Names.of(self._agent).release(self._claim)

    def spawn(self, coroutine: Coroutine[Any, Any, None], is_call: bool) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            with self._lock:
                if is_call:
                    self._turns.unfinished -= 1
                if self._turns.is_closed:
                    self._wake()

        with self._lock:
            self._loop = self._loop or new_loop()
            if is_call:
                self._turns.unfinished += 1
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(forget)

    def close(self, request: Request | None = None) -> bool:
        """Refuse the calls that have not started, and end once the running ones have.

        `request` is answered at that end. Return False, and answer nothing, if the end has passed.
        """
        with self._lock:
            if self._closers is None:
                return False
            if request is not None:
                self._closers.append(request)
            self._turns.is_closed = True
            self._wake()
            return True

    def cut_off(self, kind: type[MpirpcError], fate: str) -> None:
        """Fail every call, and end. `fate` is the rest of the errors' sentence about the actor."""
        callee = self._agent.callee
        with self._lock:
            if self._turns.has_ended:
                return
            queued, self._fate, self.is_closing = [*self._turns.queue], (kind, fate), True
            self._is_left_behind = not self.can_be_stopped
            self._turns.abort()
        self._free_name()
        for request in callee.unanswered.copy().values():
            if request.mailbox is self and not request.flags & wire.CLOSES:
                callee.cut_off(request, self.closed_error())
        self._interrupt()
        with self._lock:
            self._wake()
        for request in queued:  # each may have credit to return, or be a call of `close`
            self._agent.scheduler.submit(callee.handle, request)
        if self._is_left_behind:
            self._answer_closers()

    def _run(self) -> None:
        try:
            streams.begin_thread()
            local.mailbox = self
            self._variables.run(self._serve)
            if self._loop is not None:
                self._loop.call_soon(self._take_turn)
                run_until_stopped(self._loop, lambda: self.has_ended)
            self._variables.run(self._end)
        except SystemExit:  # `shutdown.py` raises this in abandoned handlers as the process exits
            pass
        except BaseException:
            if self._agent.lifetime.failure is None:
                traceback.print_exc()
                library.abort(1, f"the thread of the actor {self.name} failed")

    def _serve(self) -> None:
        """Run calls until the actor ends, or needs an event loop."""
        turns, handle, wakeup, is_busy = self._turns, self._agent.callee.handle, Wakeup(), False
        while self._loop is None:
            with self._lock:
                if turns.start_next() is None:
                    if turns.has_ended:
                        return
                    asleep = self._asleep = Latch()
                    asleep.sleepers = (wakeup,)
            if turns.current is not None:
                handle(turns.current)
                if turns.queue:
                    # Keep the poller asleep, or it would compete with each call for the GIL.
                    self._agent.scheduler.caller_polls()
                continue
            since = _now()
            # While calls come in quick succession, poll for the next one on this thread, as a
            # caller does for its answer. That saves the hand-off from the poller.
            if is_busy:
                asleep.sleepers = ()
                self._agent.scheduler.wait(asleep, None)
            while not asleep.done:
                wakeup.sleep(None)
            is_busy = _now() - since < SPIN

    def _take_turn(self) -> None:
        """On the event loop: run the next call, and schedule the turn after it."""
        turns, loop = self._turns, asyncio.get_running_loop()
        with self._lock:
            if turns.start_next() is None and not turns.has_ended:
                self._asleep = Latch()
                return
        if turns.current is None:
            self._break_off_streams()
            loop.stop()
            return
        try:
            self._variables.run(self._agent.callee.handle, turns.current)
        finally:
            # If the call has made a task, the loop runs that up to its first wait before this.
            loop.call_soon(self._take_turn)

    def _break_off_streams(self) -> None:
        for stream in self.plain_streams.copy():
            stream.break_off(self.closed_error())

    def _end(self) -> None:
        self._break_off_streams()
        self._drop_instance()
        self._free_name()
        self._answer_closers()
        self._agent.scheduler.defer(self._retire, None)

    def _answer_closers(self) -> None:
        with self._lock:
            closers, self._closers = self._closers or [], None
        for request in closers:
            self._agent.callee.answer(request, None)

    def _retire(self, _: None) -> None:
        """On a thread of the pool: wait for the actor's thread to end, and forget the actor."""
        self._thread.join()
        self._agent.endpoint.background_work.discard(self)

    @property
    def has_queue(self) -> bool:
        return bool(self._turns.queue)

    @property
    def has_loop(self) -> bool:
        return self._loop is not None

    @property
    def has_ended(self) -> bool:
        return self._turns.has_ended

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return self._turns.is_idle or self._is_left_behind

    def records(self) -> Iterator[ActorStatus]:
        request, running = self._turns.current, None
        if request is not None and (function := request.function) is not None:
            running = self._agent.status.running(request, function, request.began or _now())
        if (running or self._turns.queue) and not self._is_left_behind:
            yield ActorStatus(self.name, running, len(self._turns.queue))

    def counts(self) -> Mapping[str, int]:
        actors = 0 if self._closers is None else 1
        return {"actors": actors, "queued_actor_calls": len(self._turns.queue)}

    def stop(self) -> None:
        with self._lock:
            if not self._turns.is_idle:
                self._interrupt()
            self._turns.abort()
            self._wake()

    def join(self, seconds: float) -> None:
        if self._is_left_behind and self._turns.current is not None:
            ending.before_finalize(unwind_abandoned_threads)
        elif self._thread is not threading.current_thread():
            self._thread.join(seconds)


class Anchor:
    """The value of an actor's RRef. It closes the actor when no handle and no call is left.

    The mailbox cannot be that value itself, since its own thread keeps it alive.
    """

    def __init__(self, mailbox: ActorMailbox) -> None:
        self.mailbox = mailbox

    def __del__(self) -> None:
        self.mailbox.close()


class Constructor:
    """The target of an actor's first call, which builds the object on the actor's own thread."""

    def __init__(self, cls: Callable[..., object], name: str | None) -> None:
        self.cls, self._name, self.__qualname__ = cls, name, name_of(cls)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        _own_mailbox().build(self.cls, args, kwargs, self._name)


def kill(address: Address) -> None:
    """On the owner, beside the actor's queue."""
    address.local_value().mailbox.cut_off(MpirpcError, "has been killed")


def close() -> DeferredReply | None:
    """The target of the call that `Actor.close` sends. It is answered once the actor has ended."""
    return DeferredReply() if _own_mailbox().close(current_request()) else None


def _own_mailbox() -> ActorMailbox:
    mailbox = current_request().mailbox
    assert isinstance(mailbox, ActorMailbox)
    return mailbox
