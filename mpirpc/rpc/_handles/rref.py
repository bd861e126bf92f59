"""`RRef`, a handle to a value that one worker owns.

An RRef object is one handle, and is counted in its rank's `RRefTable` from its creation until its
finalizer runs. `_protocol/ownership.py` explains how those counts keep the value alive.

An RRef makes calls, but the code that sends calls is in a higher layer, and makes RRefs itself. So
an RRef reaches that code through the `Host` protocol.
"""

from __future__ import annotations

import asyncio
import functools
import importlib
import time
from collections.abc import Callable, Generator
from typing import Any, Generic, Protocol, TypeVar

import torch

from mpirpc._memory.gpu.streams import Fence
from mpirpc._memory.gpu.streams import is_started as uses_gpu
from mpirpc._process.interrupts import uninterruptible
from mpirpc._protocol import wire
from mpirpc._public import exported_by
from mpirpc.errors import DeadlineError, MpirpcError, WorkerLostError
from mpirpc.rpc._grad.call_graphs import stranded_copy
from mpirpc.rpc._grad.constants import Detached, stays_trainable
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.finalizers import do_nothing, finalizer_in
from mpirpc.rpc._handles.future import UNSET, Args, Call, Future, Kwargs, refuse_own_turn
from mpirpc.rpc._handles.rref_table import CREATOR_SHIFT, FROM_PUT, OwnedValue, RRefTable
from mpirpc.rpc._serialization.encoder import pickling
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.lifetime import Lifetime, not_running
from mpirpc.rpc._workers import Directory, WorkerInfo

T = TypeVar("T")

# That package imports this one, so `RRef.backward` imports it only when it is called.
_AUTOGRAD = "mpirpc.autograd"

AWAIT_VALUE = "wait"  # as the function of a FETCH, this asks for an answer without the value


class Reader(Protocol):
    """Reads the values that `put` has made. `SharedValues` is the implementation."""

    def read(self, rref: RRef[Any], timeout: float) -> Any: ...

    async def read_async(self, rref: RRef[Any]) -> Any: ...


class Host(Protocol):
    """What an RRef needs of the RPC that it belongs to. `Caller` is the implementation."""

    rank: int
    workers: Directory
    lifetime: Lifetime
    rrefs: RRefTable
    shared: Reader
    wait: Callable[[Latch, float | None], bool]

    def seconds(self, timeout: float | None) -> float: ...

    def call(
        self,
        to: int,
        function: object,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        kind: int = wire.CALL,
    ) -> Any: ...

    def call_async(
        self,
        to: int,
        function: object,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        copy: bool = True,
        kind: int = wire.CALL,
    ) -> Future[Any]: ...

    def call_remote(
        self, to: int, function: object, args: Args, kwargs: Kwargs, timeout: float
    ) -> object: ...


last_host: Host | None = None  # of the latest `init_rpc`, even if that has ended


def current_host() -> Host:
    """Return the host of the RPC that is running, or raise an error that says why there is none."""
    if last_host is None or last_host.lifetime.is_over:
        raise not_running(last_host.lifetime if last_host else None)
    return last_host


@exported_by("mpirpc")
class RRef(Generic[T]):
    """A reference to a value on its owner, which keeps it while any worker has a reference.

    `RRef(value)` makes the calling worker the owner; `remote` makes another one the owner. Two are
    equal if they come from the same `RRef(...)` or `remote(...)`. Only RPC can pickle one, and
    `await rref` is `to_here()` for asyncio.

    Args:
        value: Any object. It is not copied.
        type_hint: Ignored. It is accepted for torch's sake.

    Raises:
        MpirpcError: RPC is not running.
    """

    _host: Host
    _id: int
    _owner: int
    _owned: OwnedValue | None  # None except on the owner
    _creation: Call | None = None  # only on the handle that `remote` returned: that call
    _is_confirmed = False
    _is_constant = False  # it came in a result that was asked for with gradients off
    _original: RRef[Any] | None = None  # see `_as_constant`
    _release: Callable[[], object] = do_nothing  # after `_bind`, reports this handle as dropped
    __del__ = finalizer_in("_release")

    @uninterruptible
    def __init__(self, value: T, type_hint: Any = None) -> None:
        host = current_host()
        rref_id, owned = host.rrefs.create(host.rank)
        self._bind(host, rref_id, host.rank, owned)
        assert owned is not None
        if uses_gpu():
            owned.fence = Fence()
        owned.value, owned.done = value, True

    def _bind(self, host: Host, rref_id: int, owner: int, owned: OwnedValue | None) -> None:
        self._host, self._id, self._owner, self._owned = host, rref_id, owner, owned
        self._release = functools.partial(host.rrefs.dropped.append, owned or rref_id)

    def _may_have_graph(self) -> bool:
        """Return False if this rank can see that marking the handle would change nothing."""
        owned = self._owned
        return owned is None or not (owned.done and stays_trainable(owned.value))

    def _as_constant(self) -> RRef[T]:
        """Return a marked handle. It is not counted, but keeps this one alive."""
        made: RRef[T] = object.__new__(RRef)
        vars(made).update(vars(self), _release=do_nothing, _original=self, _is_constant=True)
        return made

    def __reduce__(self) -> Any:
        if pickling.encoder is None:
            raise MpirpcError(
                "Can not pickle rref in python pickler: an RRef can only be pickled when using RPC"
            )
        self._live_host("fork an UserRRef")
        return pickling.encoder.carry(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RRef) and (self._host, self._id) == (other._host, other._id)

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        creator, number = divmod(self._id & ~FROM_PUT, 1 << CREATOR_SHIFT)
        return f"RRef({creator}.{number}, owner={self.owner_name()})"

    def _live_host(self, action: str) -> Host:
        """Return the host, or raise if its RPC has ended. Programs match torch's wording here."""
        if self._host.lifetime.failure is not None:
            raise self._host.lifetime.error()
        if self._host.lifetime.is_over:
            raise MpirpcError(f"Cannot call {action} after deletion. {self} died with `shutdown`.")
        return self._host

    def owner(self) -> WorkerInfo:
        """Return the name and id of the worker that owns the value."""
        return self._host.workers.all[self._owner]

    def owner_name(self) -> str:
        """Return the name of the worker that owns the value."""
        return self.owner().name

    def is_owner(self) -> bool:
        """Return whether this worker owns the value."""
        return self._owned is not None

    def confirmed_by_owner(self) -> bool:
        """Return whether the owner knows of this RRef.

        A worker that did not create the RRef asks the owner, and gets False if no answer comes. The
        worker that created it gets False until its `remote` call has been answered, and for good if
        that call has timed out or lost its worker.

        Raises:
            MpirpcError: The owner has to be asked, and RPC has ended.
        """
        if self._owned is not None or self._is_confirmed:
            return True
        if self._creation is not None:
            return self._creation.done and self._creation.outcome is None
        try:
            host = self._live_host("confirmed_by_owner() on it")
            # `bool(rref)` is True, so any answer shows that the owner has received a copy.
            self._is_confirmed = host.call(self._owner, bool, (self,), None, UNSET, wire.SERVICE)
        except (DeadlineError, WorkerLostError):
            return False
        return self._is_confirmed

    def local_value(self) -> T:
        """Return the value itself, once it has been made. Only the owner can call this.

        For an RRef from `put`, this is the same as `to_here`.

        Raises:
            MpirpcError: This worker is not the owner.
            DeadlineError: The call that makes the value did not arrive within `rpc_timeout`.
            Exception: Whatever that call raised.
        """
        owned = self._owned
        if owned is None:
            raise MpirpcError(
                f"can't call localValue() on user {self._live_host('it').workers.me}: call "
                f"local_value() on the owner, {self.owner()}, or to_here() for a copy"
            )
        if self._id & FROM_PUT:
            return self.to_here()
        while not owned.done:
            try:
                self._await_value(owned, UNSET)
            except DeadlineError:
                # Once the `remote` call has arrived, wait for as long as its function takes.
                if not owned.is_promised:
                    raise
        if owned.failure is not None:
            self._live_host("local_value() on it")
            owned.failure.throw()
        if uses_gpu():
            owned.admit()
        if self._is_constant and isinstance(owned.value, torch.Tensor | tuple):
            return Detached(owned.value).value
        return owned.value

    def _await_value(self, owned: OwnedValue, timeout: float) -> None:
        host = self._live_host("local_value() on it")
        seconds = host.seconds(timeout)
        if self._creation is not None:
            refuse_own_turn(self._creation.address, self._creation.function)
        if not host.wait(owned, time.monotonic() + seconds if seconds else None):
            raise self._not_made(seconds)

    def to_here(self, timeout: float = UNSET) -> T:
        """Fetch the value, once it has been made.

        Args:
            timeout: Seconds; -1 for `Options.rpc_timeout`, and 0 for no limit.

        Returns:
            A copy of the value; on the owner, the value itself. But if that holds tensors with a
            graph, and must be a constant, the owner gets a copy too. So it does if the value
            is from `put`.

        Raises:
            Exception: The error of the `remote` that was to make the value, or that of the fetch,
                as in `rpc_sync`.
        """
        host = self._live_host("to_here() on it")
        if self._id & FROM_PUT:
            return host.shared.read(self, timeout)
        self._check_creation()
        if self._owned is None:
            return host.call(self._owner, "to_here", (self,), None, timeout, wire.FETCH)
        if not self._owned.done:
            self._await_value(self._owned, timeout)
        value = self.local_value()
        is_constant = self._is_constant or self._owned.is_constant
        if is_constant or not torch.is_grad_enabled():
            # A list of RRefs that the owner has long had may be one that it wants to append to.
            marks_rrefs = isinstance(value, RRef | tuple) or self._is_constant
            return Detached(value, copies_objects=True, marks_rrefs=marks_rrefs).value
        return stranded_copy(value) if self._owned.is_stranded else value

    def __await__(self) -> Generator[Any, None, T]:
        """`to_here`, for asyncio."""
        return self._fetch().__await__()

    async def _fetch(self) -> T:
        host = self._live_host("to_here() on it")
        if self._id & FROM_PUT:
            return await host.shared.read_async(self)
        self._check_creation()
        if self._owned is None:
            future = host.call_async(self._owner, "to_here", (self,), None, UNSET, kind=wire.FETCH)
            future.may_cancel = False
            return await future
        if not self._owned.done:
            made: Future[None] = Future()
            host.rrefs.when_filled(self._owned, lambda: made.set_result(None))
            seconds = host.seconds(UNSET)
            if not (await asyncio.wait([made], timeout=seconds or None))[0]:  # type: ignore[type-var]
                raise self._not_made(seconds)
        return self.to_here()

    def _not_made(self, seconds: float) -> DeadlineError:
        return DeadlineError(
            f"rank {self._host.rank}: RPC ran for more than {seconds:g} s: the value of {self} has "
            "not been made"
        )

    def _check_creation(self) -> None:
        """Raise if the `remote` call that made this handle has timed out or lost its worker."""
        failure = self._creation and self._creation.outcome
        if isinstance(failure, Failure):
            failure.mark_seen()
            raise failure.rebuild(f"RRef creation failed: {failure.summary()}")

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run a backward pass from the value, a scalar tensor.

        Args:
            dist_autograd_ctx_id: The context of a distributed pass; -1 for a local pass, which only
                the owner can run.
            retain_graph: Keep the graph for another pass.

        Raises:
            MpirpcError: The value is not a tensor, or another worker asks for a local pass.
            Exception: Any error of the pass, as in `mpirpc.autograd.backward`.
        """
        host = self._live_host("backward() on it")
        if self._owned is None:
            if dist_autograd_ctx_id == -1:
                raise MpirpcError(
                    "User RRefs require 'dist_autograd_ctx_id' to be specified: only the owner "
                    "can run a local backward pass"
                )
            arguments = (self, dist_autograd_ctx_id, retain_graph)
            host.call(self._owner, RRef.backward, arguments, None, UNSET)
            return
        value = self.local_value()
        if not isinstance(value, torch.Tensor):
            raise MpirpcError(f"RRef should contain a tensor for .backward(), not {type(value)}")
        if dist_autograd_ctx_id == -1:
            torch.autograd.backward(value, retain_graph=retain_graph)
        else:
            importlib.import_module(_AUTOGRAD).backward(dist_autograd_ctx_id, [value], retain_graph)

    def rpc_sync(self, timeout: float = UNSET) -> Any:
        """Call methods of the value, on its owner, as `mpirpc.rpc_sync` does.

        Args:
            timeout: Seconds for each call; -1 for `Options.rpc_timeout`, and 0 for no limit.

        Returns:
            A proxy whose methods return the result.

        Raises:
            MpirpcError: RPC has ended.
        """
        return _RRefProxy(self, self._live_host("rpc_sync() on it").call, timeout)

    def rpc_async(self, timeout: float = UNSET) -> Any:
        """Call methods of the value, on its owner, as `mpirpc.rpc_async` does.

        Args:
            timeout: As in `rpc_sync`.

        Returns:
            A proxy whose methods return a future.

        Raises:
            MpirpcError: RPC has ended.
        """
        return _RRefProxy(self, self._live_host("rpc_async() on it").call_async, timeout)

    def remote(self, timeout: float = UNSET) -> Any:
        """Call methods of the value, on its owner, as `mpirpc.remote` does.

        Args:
            timeout: As in `rpc_sync`.

        Returns:
            A proxy whose methods return an RRef.

        Raises:
            MpirpcError: RPC has ended.
        """
        return _RRefProxy(self, self._live_host("remote() on it").call_remote, timeout)


Address = RRef[Any]  # names an actor: the RRef's value has the actor's `mailbox`


def make_handle(host: Host, rref_id: int, owner: int, owned: OwnedValue | None) -> RRef[Any]:
    """Return the RRef object for a handle that the table has counted already."""
    made: RRef[Any] = object.__new__(RRef)
    made._bind(host, rref_id, owner, owned)
    return made


@uninterruptible
def own(host: Host, value: object, mark: int = 0) -> RRef[Any]:
    """Like `RRef(value)`, for a value of mpirpc's own. `mark` is added to the RRef's id."""
    rref_id, owned = host.rrefs.create(host.rank, mark)
    made = make_handle(host, rref_id, host.rank, owned)
    assert owned is not None
    owned.value, owned.done = value, True
    return made


class Method:
    """A method of an RRef's value, as the target of a call. The owner looks it up by name."""

    def __init__(self, rref: RRef[Any], name: str) -> None:
        self.rref = rref
        self.__qualname__ = name

    def __reduce__(self) -> Any:
        return Method, (self.rref, self.__qualname__)

    def resolve(self) -> Callable[..., Any]:
        return getattr(self.rref.local_value(), self.__qualname__)


class _RRefProxy:
    """What `rref.rpc_sync()` and its like return. Each attribute is a remote method."""

    def __init__(self, rref: RRef[Any], call: Callable[..., Any], timeout: float) -> None:
        self.__target = (rref, call, timeout)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        # `copy` and pickle ask an empty instance for attributes, which would recurse for ever.
        if name == "_RRefProxy__target":
            raise AttributeError(name)
        rref, call, timeout = self.__target

        def invoke(*args: Any, **kwargs: Any) -> Any:
            rref._check_creation()
            return call(rref._owner, Method(rref, name), args, kwargs, timeout)

        return invoke
