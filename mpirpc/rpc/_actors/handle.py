"""`Actor`, the handle through which a program calls an actor, and calls to several actors at once.

A handle holds the actor's *address*: an RRef whose value leads to the mailbox on the owner (see
`mailbox.py`). Each call carries that RRef. So the callee finds the mailbox without unpickling
anything, and the actor lives as long as any handle or call refers to it.

The functions at the end serve `ActorGroup`, and `Actor` as a group of one. When a member of a group
raises, the others may wait for it in a collective until they time out. So the first real error is
logged at once, and is the one that the caller gets, in place of those timeouts.

Handles do not change once they are made, so there is no lock.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from mpirpc._process.interrupts import came_from_handler, uninterruptible
from mpirpc._protocol import wire
from mpirpc._public import exported_by
from mpirpc._text import log, name_of
from mpirpc.errors import MpirpcError, WorkerLostError
from mpirpc.rpc._actors import mailbox
from mpirpc.rpc._actors.isolated import IsolatedMailbox
from mpirpc.rpc._actors.names import Names
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._api import check_call
from mpirpc.rpc._calls.caller import SharedEncodings, seal
from mpirpc.rpc._calls.group_caller import GroupHistory
from mpirpc.rpc._handles.failure import error_of
from mpirpc.rpc._handles.future import (
    UNSET,
    Args,
    Future,
    Kwargs,
    gather,
    refuse_own_turn,
    wait_for_all,
    wait_until_done,
)
from mpirpc.rpc._handles.rref import Address, RRef
from mpirpc.rpc._serialization.encoder import pickling
from mpirpc.rpc._streams.consumer import AHEAD, check_ahead, open_stream
from mpirpc.rpc._threads.thread_state import local
from mpirpc.rpc._torch_private import AnyFuture
from mpirpc.rpc._workers import Worker, WorkerInfo


class ActorProxy:
    """What `actor.rpc_sync()` and its like return. Each attribute is a remote method.

    Calling one calls `invoke("Class.method", args, kwargs, timeout)`. The class's name is only for
    errors and traces.
    """

    def __init__(self, invoke: Callable[..., Any], name: str, timeout: float) -> None:
        self.__target = (invoke, name, timeout)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        # `copy` and pickle ask an empty instance for attributes, which would recurse for ever.
        if method == "_ActorProxy__target":
            raise AttributeError(method)
        invoke, name, timeout = self.__target
        return lambda *args, **kwargs: invoke(f"{name}.{method}", args, kwargs, timeout)


@exported_by("mpirpc")
class Actor:
    """Builds `cls(*args, **kwargs)` on a worker, on a thread of its own, and waits for that.

    The thread runs the object's methods one at a time, and each worker's calls in the order sent. A
    handle can be passed in calls. The object lives until `close` or `kill`, or, if it has no name,
    until no handle is left.

    Args:
        to: The worker's name, id or `WorkerInfo`.
        cls: A class, or any callable that returns the object.
        args, kwargs: Its arguments.
        timeout: Seconds to wait for it; -1 for `Options.rpc_timeout`, and 0 for no limit.
        name: A name by which `get_actor` finds it, on any worker.
        isolate: Keep the object in a child process of the worker, so that a crash ends only the
            actor. That process cannot use mpirpc, except to read values of `put`.
        max_restarts: How often to build an isolated object again after a crash; -1 for no limit.

    Raises:
        ValueError: Another actor has the name, or `max_restarts` is given without `isolate`.
        WorkerLostError: The child process died while it built the object.
        Exception: Whatever `cls` raised, or an error of the call, as in `mpirpc.rpc_sync`.
    """

    def __init__(
        self,
        to: Worker,
        cls: Callable[..., object],
        args: Args = None,
        kwargs: Kwargs = None,
        timeout: float = UNSET,
        *,
        name: str | None = None,
        isolate: bool = False,
        max_restarts: int = 0,
    ) -> None:
        if name is not None:
            _check_name(name)
        constructor = mailbox.Constructor(cls, name)
        isolation = Isolation(isolate, max_restarts)
        (address,), _ = build([to], constructor, args, kwargs, timeout, isolation=isolation)
        self._bind(address, name_of(cls))

    def _bind(self, address: Address, name: str) -> None:
        self._address, self._name, self._agent = address, name, Agent.current()

    def __reduce__(self) -> Any:
        if pickling.encoder is None:
            raise MpirpcError(f"{self} can be pickled only as part of a call or a result")
        return make_handle, (self._address, self._name)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"an Actor has no attribute {name!r}. To call a method of its object, write "
            f"actor.rpc_sync().{name}(...), or use rpc_async() for a future."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Actor) and self._address == other._address

    def __hash__(self) -> int:
        return hash(self._address)

    def __repr__(self) -> str:
        return f"Actor({self._name}, owner={self.owner().name})"

    def owner(self) -> WorkerInfo:
        """Return the name and id of the worker on which the object lives."""
        return self._address.owner()

    def rpc_sync(self, timeout: float = UNSET) -> Any:
        """Call the object's methods, as `mpirpc.rpc_sync` does.

        Args:
            timeout: Seconds for each call, with its time in the queue; -1 for
                `Options.rpc_timeout`, and 0 for no limit.

        Returns:
            A proxy whose methods return the result. They raise `MpirpcError` if the actor is
            closed, or would wait for itself.
        """
        return ActorProxy(self._call, self._name, timeout)

    def rpc_async(self, timeout: float = UNSET) -> Any:
        """Call the object's methods, as `mpirpc.rpc_async` does.

        Args:
            timeout: As in `rpc_sync`.

        Returns:
            A proxy whose methods return a future.
        """
        return ActorProxy(self._call_async, self._name, timeout)

    def remote(self, timeout: float = UNSET) -> Any:
        """Call the object's methods, as `mpirpc.remote` does.

        Args:
            timeout: As in `rpc_sync`.

        Returns:
            A proxy whose methods return an RRef to the result itself, which is not copied.
        """
        return ActorProxy(self._call_remote, self._name, timeout)

    def rpc_stream(self, timeout: float = UNSET, *, ahead: int = AHEAD) -> Any:
        """Call the object's generator methods, as `mpirpc.rpc_stream` does.

        Args:
            timeout, ahead: As there.

        Returns:
            A proxy whose methods return an iterator of the items.

        Raises:
            ValueError: `ahead` is not a whole number of at least 1.
        """
        invoke = functools.partial(open_stream, self._address, ahead=check_ahead(ahead))
        return ActorProxy(invoke, self._name, timeout)

    def close(self) -> None:
        """Wait for the earlier calls, end the actor's streams and tasks, and drop the object.

        Later calls raise `MpirpcError`. An actor that closes itself does not wait.

        Raises:
            DeadlineError: That took longer than `Options.rpc_timeout`.
        """
        close_all(Members([self._address], None))

    def kill(self) -> None:
        """End the actor now. Its running, waiting and later calls raise `MpirpcError`.

        An isolated actor's process is killed, is gone when this returns, and does not restart. In
        any other actor, a plain method that is running goes on, and sees `mpirpc.cancelled()`.

        Raises:
            DeadlineError: The actor's worker did not answer within `Options.rpc_timeout`.
        """
        address, caller = self._address, self._agent.caller
        if not address._host.lifetime.is_over:
            with contextlib.suppress(WorkerLostError):
                caller.call(address._owner, mailbox.kill, (address,), None, UNSET, wire.SERVICE)
            self.close()

    def _call(self, method: str, args: Args, kwargs: Kwargs, timeout: float) -> Any:
        address, caller = self._address, self._agent.caller
        address._live_host("an actor")
        if local.mailbox is not None:
            refuse_own_turn(address, method)
        return caller.call(address._owner, method, args, kwargs, timeout, wire.CALL, address)

    def _call_async(
        self, method: object, args: Args, kwargs: Kwargs, timeout: float
    ) -> Future[Any]:
        address, caller = self._address, self._agent.caller
        address._live_host("an actor")
        return caller.call_async(address._owner, method, args, kwargs, timeout, address=address)

    def _call_remote(self, method: str, args: Args, kwargs: Kwargs, timeout: float) -> RRef[Any]:
        address, caller = self._address, self._agent.caller
        address._live_host("an actor")
        return caller.call_remote(address._owner, method, args, kwargs, timeout, address=address)


def make_handle(address: Address, name: str) -> Actor:
    made = object.__new__(Actor)
    made._bind(address, name)
    return made


def get_actor(name: str, timeout: float = UNSET) -> Actor:
    """Wait until an actor of this name has been built, on any worker.

    Args:
        name: What was given to `Actor` as its `name`.
        timeout: Seconds; -1 for `Options.rpc_timeout`, and 0 for no limit.

    Returns:
        A handle. This worker need not have the actor's class.

    Raises:
        DeadlineError: No actor had the name within the timeout.
        MpirpcError: RPC is not running.
        TypeError, ValueError: The name is not a string, or is empty.
    """
    _check_name(name)
    return make_handle(*Names.of(Agent.current()).find(name, timeout))


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"an actor's name is a string, not {name!r}")
    if not name:
        raise ValueError("an actor's name must not be empty")


class Isolation(NamedTuple):
    isolate: bool
    max_restarts: int

    def check(self) -> None:
        if not (isinstance(self.max_restarts, int) and self.max_restarts >= -1):
            raise ValueError(
                f"max_restarts must be a whole number, -1 for no limit; not {self.max_restarts!r}"
            )
        if self.max_restarts and not self.isolate:
            raise ValueError(
                "max_restarts needs isolate=True: any other actor can crash only with its worker"
            )


class Members(NamedTuple):
    """The actors that one call goes to."""

    addresses: Sequence[Address]
    history: GroupHistory | None  # that of their group, which a lone actor does not need


def build(
    workers: Iterable[Worker],
    constructor: mailbox.Constructor,
    args: Args,
    kwargs: Kwargs,
    timeout: float,
    *,
    isolation: Isolation,
) -> Members:
    """Make an actor on each worker.

    The constructors may meet in a collective, so they must reach all workers or none. So all
    mailboxes are opened first, and the constructor then goes to them as one group call.
    """
    agent = Agent.current()
    check_call(cls := constructor.cls, args)
    isolation.check()
    ranks = [*map(agent.workers.rank_of, workers)]
    # A SERVICE needs no free slot on its callee.
    open_on = functools.partial(
        agent.caller.call_async,
        function=open_mailbox,
        args=(
            name_of(cls),
            _has_async_methods(cls),
            bool(isolation.isolate),
            isolation.max_restarts,
        ),
        kwargs=None,
        timeout=timeout,
        kind=wire.SERVICE,
    )
    addresses = wait_for_all([open_on(rank) for rank in ranks])
    members = Members(addresses, agent.group_caller.new_history())
    try:
        call_group(members, constructor, args, kwargs, timeout, is_first=True)
    except BaseException:
        addresses.clear()  # or the traceback would keep the actors alive
        raise
    return members


def open_mailbox(name: str, is_async: bool, isolate: bool, max_restarts: int) -> Address:
    """On the owner: start an actor's thread, as yet without an object, and return its address."""
    if isolate:
        return RRef(mailbox.Anchor(IsolatedMailbox(name, is_async, max_restarts)))
    return RRef(mailbox.Anchor(mailbox.ActorMailbox(name, is_async)))


def _has_async_methods(cls: object) -> bool:
    while isinstance(cls, functools.partial):
        cls = cls.func
    return any(
        inspect.iscoroutinefunction(it) or inspect.isasyncgenfunction(it)
        for base in getattr(cls, "__mro__", ())
        for it in vars(base).values()
    )


def close_all(members: Members) -> None:
    """Close actors at the same time, and wait for all but the one whose thread this is.

    This is a group call like any other, so another worker's call runs on all members or on none.
    """
    addresses = members.addresses
    if not addresses or addresses[0]._host.lifetime.is_over:
        return
    closings = Agent.current().group_caller.call(
        members.history, addresses, mailbox.close, None, None, UNSET, closes=True
    )
    for address, closing in zip(addresses, closings, strict=True):
        if not (address.is_owner() and address.local_value().mailbox is local.mailbox):
            with contextlib.suppress(WorkerLostError):
                closing.wait()


class _FirstFailure:
    """Finds which of a group's calls is the first to fail, other than by a timeout.

    It must not hold the futures. They hold it through their callbacks, from C++, where the garbage
    collector could not see the cycle.
    """

    @uninterruptible  # torch swallows what is raised in a callback that it runs at once
    def __init__(self, futures: Sequence[Future[Any]], owners: list[str], function: str) -> None:
        self.index: int | None = None  # that call's position in the group
        self._owners, self._function = owners, function
        self._unfinished = {id(future): at for at, future in enumerate(futures)}
        for future in futures:
            AnyFuture.add_done_callback(future, self._note(id(future)))

    def _note(self, key: int) -> Callable[[Any], None]:
        @uninterruptible
        def note(future: Any) -> None:
            at, error = self._unfinished.pop(key), error_of(future)
            if error is None or isinstance(error, TimeoutError) or self.index is not None:
                return
            self.index = at
            if others := len(self._unfinished):
                text = "%s failed on %s, and its caller waits for %d more of the group: %s"
                log.error(text, self._function, self._owners[at], others, error.__cause__ or error)

        return note


def _owners(addresses: Sequence[Address]) -> list[str]:
    return [address.owner_name() for address in addresses]


def call_group(
    members: Members,
    function: object,
    args: Args,
    kwargs: Kwargs,
    timeout: float,
    is_first: bool = False,
) -> list[Any]:
    """Call every actor, wait for all of them, and return their results.

    Unlike `rpc_sync`, this copies large arguments. After a timeout or Ctrl-C the program may change
    them, and a member that is still receiving them could then not run the call. That does no harm
    if there is only one member, or if the call `is_first`, since the actors are then dropped.
    """
    group_caller, (addresses, history) = Agent.current().group_caller, members
    for address in addresses:
        address._live_host("an actor")
        refuse_own_turn(address, function)
    shared: SharedEncodings = {}
    borrowed = shared if is_first or len(addresses) == 1 else None
    try:
        futures = group_caller.call(
            history, addresses, function, args, kwargs, timeout, borrowed=borrowed
        )
        first_failure = _FirstFailure(futures, _owners(addresses), name_of(function))
        wait_until_done(futures)
        if first_failure.index is not None:
            futures[first_failure.index].wait()
        return [future.wait() for future in futures]
    except BaseException as error:
        if came_from_handler(error):
            seal(shared)
        raise


def call_group_async(
    members: Members, method: str, args: Args, kwargs: Kwargs, timeout: float
) -> Future[list[Any]]:
    group_caller, (addresses, history) = Agent.current().group_caller, members
    for address in addresses:
        address._live_host("an actor")
    futures = group_caller.call(history, addresses, method, args, kwargs, timeout)
    first_failure = _FirstFailure(futures, _owners(addresses), method)
    future = gather(
        futures, lambda: None if first_failure.index is None else futures[first_failure.index]
    )
    # A cancellation could come too late for some members. Their collectives would then meet those
    # of the others' next call.
    future.may_cancel = False
    return future


def call_group_remote(
    members: Members, method: str, args: Args, kwargs: Kwargs, timeout: float
) -> list[RRef[Any]]:
    group_caller, (addresses, history) = Agent.current().group_caller, members
    for address in addresses:
        address._live_host("an actor")
    return group_caller.call(history, addresses, method, args, kwargs, timeout, creates=True)
