"""RRef: a handle to a value that one worker owns."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch

from mpirpc._protocol import wire
from mpirpc._public import exported_by
from mpirpc.errors import DeadlineError, MpirpcError, WorkerLostError
from mpirpc.rpc._agent import current
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.rref_table import CREATOR_SHIFT, Cell
from mpirpc.rpc._threads.local import local
from mpirpc.rpc._workers import WorkerInfo

if TYPE_CHECKING:
    from mpirpc.rpc._agent.agent import Agent
    from mpirpc.rpc._handles.future import Call

T = TypeVar("T")

UNSET = -1.0  # as a timeout: use the one in Options

# It stands on this layer, so `backward` looks it up when called.
_AUTOGRAD = "mpirpc.autograd"


@exported_by("mpirpc")
class RRef(Generic[T]):
    """A reference to a value on its owner, which keeps it while any rank has a reference.

    `RRef(value)` makes the calling worker the owner; `remote` makes another one the owner.
    """

    _agent: Agent | None = None
    _id: int
    _owner: int
    _cell: Cell | None  # on the owner
    _creation: Call | None = None  # on the handle that `remote` returned
    _is_confirmed = False

    def __init__(self, value: T, type_hint: Any = None) -> None:
        agent = current.agent()
        self._owner = agent.rank
        self._id, self._cell = agent.references.create(agent.rank)
        self._agent = agent
        assert self._cell is not None
        self._cell.value, self._cell.done = value, True

    def __del__(self) -> None:
        if self._agent is not None:
            self._agent.references.dropped.append(self._id)

    def __reduce__(self) -> Any:
        if local.encoder is None:
            raise MpirpcError(
                "Can not pickle rref in python pickler: an RRef can only be pickled when using RPC"
            )
        self._live_agent("fork an UserRRef")
        return local.encoder.carry(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RRef) and (self._agent, self._id) == (other._agent, other._id)

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        creator, number = divmod(self._id, 1 << CREATOR_SHIFT)
        return f"RRef({creator}.{number}, owner={self.owner_name()})"

    def _live_agent(self, action: str) -> Agent:
        if self._agent is None or self._agent.closed:
            raise MpirpcError(f"Cannot call {action} after deletion. {self} died with `shutdown`.")
        return self._agent

    def owner(self) -> WorkerInfo:
        assert self._agent is not None
        return self._agent.workers.all[self._owner]

    def owner_name(self) -> str:
        return self.owner().name

    def is_owner(self) -> bool:
        return self._cell is not None

    def confirmed_by_owner(self) -> bool:
        """Whether the owner knows of this RRef. A rank that did not create it asks the owner."""
        if self._cell is not None or self._is_confirmed:
            return True
        if self._creation is not None:
            return self._creation.done and self._creation.outcome is None
        try:
            agent = self._live_agent("confirmed_by_owner() on it")
            self._is_confirmed = agent.call(self._owner, bool, (self,), None, UNSET, wire.SERVICE)
        except (DeadlineError, WorkerLostError):
            return False
        return self._is_confirmed

    def local_value(self) -> T:
        """The value itself, on its owner. Waits until it has been made."""
        cell = self._cell
        if cell is None:
            raise MpirpcError(
                f"can't call localValue() on user {self._live_agent('it').workers.me}: call "
                f"local_value() on the owner, {self.owner()}, or to_here() for a copy"
            )
        while not cell.done:
            try:
                self._await_value(cell, UNSET)
            except DeadlineError:
                if not cell.is_promised:  # otherwise it is being made, for as long as that takes
                    raise
        if cell.failure is not None:
            self._live_agent("local_value() on it")
            cell.failure.throw()
        return cell.value

    def _await_value(self, cell: Cell, timeout: float) -> None:
        agent = self._live_agent("local_value() on it")
        seconds = agent.seconds(timeout)
        if not agent.scheduler.wait(cell, time.monotonic() + seconds if seconds else None):
            raise DeadlineError(
                f"rank {agent.rank}: RPC ran for more than {seconds:g} s: the value of {self} has "
                "not been made"
            )

    def to_here(self, timeout: float = UNSET) -> T:
        """A copy of the value; on the owner, the value itself."""
        agent = self._live_agent("to_here() on it")
        self._check_creation()
        if self._cell is None:
            return agent.call(self._owner, "to_here", (self,), None, timeout, wire.FETCH)
        if not self._cell.done:
            self._await_value(self._cell, timeout)
        return self.local_value()

    def _check_creation(self) -> None:
        failure = self._creation and self._creation.outcome
        if isinstance(failure, Failure):
            failure.unseen = None
            raise failure.rebuild(f"RRef creation failed: {failure.summary()}")

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run a backward pass from the value, a scalar: a distributed one if given a context."""
        agent = self._live_agent("backward() on it")
        if self._cell is None:
            if dist_autograd_ctx_id == -1:
                raise MpirpcError(
                    "User RRefs require 'dist_autograd_ctx_id' to be specified: only the owner "
                    "can run a local backward pass"
                )
            arguments = (self, dist_autograd_ctx_id, retain_graph)
            agent.call(self._owner, RRef.backward, arguments, None, UNSET)
            return
        value = self.local_value()
        if not isinstance(value, torch.Tensor):
            raise MpirpcError(f"RRef should contain a tensor for .backward(), not {type(value)}")
        if dist_autograd_ctx_id == -1:
            torch.autograd.backward(value, retain_graph=retain_graph)
        else:
            importlib.import_module(_AUTOGRAD).backward(dist_autograd_ctx_id, [value], retain_graph)

    def rpc_sync(self, timeout: float = UNSET) -> Any:
        """A proxy whose methods run on the value, on its owner, and return the result."""
        return _Proxy(self, self._live_agent("rpc_sync() on it").call, timeout)

    def rpc_async(self, timeout: float = UNSET) -> Any:
        """A proxy whose methods return a future."""
        return _Proxy(self, self._live_agent("rpc_async() on it").call_async, timeout)

    def remote(self, timeout: float = UNSET) -> Any:
        """A proxy whose methods return an RRef."""
        return _Proxy(self, self._live_agent("remote() on it").call_remote, timeout)


class Method:
    """A method of an RRef's value, as the target of a call."""

    def __init__(self, rref: RRef[Any], name: str) -> None:
        self.rref = rref
        self.__qualname__ = name

    def __reduce__(self) -> Any:
        return Method, (self.rref, self.__qualname__)

    def resolve(self) -> Callable[..., Any]:
        return getattr(self.rref.local_value(), self.__qualname__)


class _Proxy:
    def __init__(self, rref: RRef[Any], call: Callable[..., Any], timeout: float) -> None:
        self.__target = (rref, call, timeout)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name == "_Proxy__target":  # as `copy` asks of an object that it has not filled yet
            raise AttributeError(name)
        rref, call, timeout = self.__target

        def invoke(*args: Any, **kwargs: Any) -> Any:
            rref._check_creation()
            return call(rref._owner, Method(rref, name), args, kwargs, timeout)

        return invoke
