"""RemoteModule: a module that lives on another worker, and is used like a local one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import mpirpc
from mpirpc import RRef
from mpirpc._parameters import pauses
from mpirpc._public import exported_by
from mpirpc.nn import _served
from mpirpc.nn._proxy import LoadResult, RemoteChild, State, parse_place


@exported_by("mpirpc.nn")
class RemoteModule(RemoteChild):
    """A module that is built on a worker and used like a local one. It can be sent over RPC.

    `state_dict`, `load_state_dict`, `train` and `eval` act on the remote module.

    Args:
        remote_device: "worker1/cpu" or "rank:1/cuda:0". Without a device it means the CPU.
        module_cls: Any callable that returns a `torch.nn.Module`.
        args: Its positional arguments.
        kwargs: Its keyword arguments.

    Raises:
        ValueError: `remote_device` is malformed, or `module_cls` gave something else.
        Exception: What `module_cls` raised, or any error of `rpc_sync`.
    """

    _instead = "Call it there, in a function that you give to rpc_sync with get_module_rref()."
    _follows_modes = True

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., torch.nn.Module],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        on, device = parse_place(remote_device)
        arguments = (module_cls, args or (), kwargs or {}, device or "cpu")
        try:
            rref = mpirpc.rpc_sync(on, _served.build, arguments)
        except TypeError as error:
            if not isinstance(module_cls, torch.nn.Module):
                raise
            raise TypeError(
                "RemoteModule builds its module on the worker: give it "
                f"{type(module_cls).__name__} and the arguments, not an instance"
            ) from error
        self._attach(on, device or "cpu", rref)

    def _attach(self, on: str | int, device: str, rref: RRef[torch.nn.Module]) -> None:
        torch.nn.Module.__init__(self)
        self.on, self.device, self.module_rref = on, device, rref
        self._own_attributes = {*vars(self), "_own_attributes"}

    @classmethod
    def init_from_module_rref(
        cls, remote_device: str, module_rref: RRef[torch.nn.Module]
    ) -> RemoteModule:
        """Share a module that exists already. It is neither copied nor moved.

        Args:
            remote_device: Its owner, and the device that its inputs are moved to.
            module_rref: A reference to it.

        Returns:
            A RemoteModule for it.

        Raises:
            ValueError: `remote_device` is malformed, or names another worker than the owner.
        """
        on, device = parse_place(remote_device)
        if mpirpc.get_worker_info(on).id != module_rref.owner().id:
            raise ValueError(
                f"{remote_device!r} does not name the module's owner, {module_rref.owner_name()}"
            )
        return _attached(cls, on, device or "cpu", module_rref, True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module, under this thread's grad mode, inference mode and autocast.

        Args:
            *args: Its arguments. Tensors move to its device, also inside tuples, lists and dicts.
            **kwargs: Its keyword arguments, likewise.

        Returns:
            Its result.

        Raises:
            Exception: What the module raised, or any error of `rpc_sync`.
        """
        return mpirpc.rpc_sync(self.on, _served.forward, self._call(args, kwargs))

    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future[Any]:
        """Start `forward`, and do not wait for it.

        Args:
            *args: As for `forward`.
            **kwargs: As for `forward`.

        Returns:
            A future for the module's result or error.

        Raises:
            SerializationError: An argument cannot be sent.
        """
        return mpirpc.rpc_async(self.on, _served.forward, self._call(args, kwargs))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        modes = _served.current_modes(self.device) if self._follows_modes else None
        return self.module_rref, self.device, modes, args, kwargs

    def remote_parameters(self, recurse: bool = True) -> list[RRef[torch.nn.Parameter]]:
        """Ask the owner for references to the parameters, for a DistributedOptimizer.

        Args:
            recurse: Include those of the module's children.

        Returns:
            An RRef to each parameter. A shared one appears once.
        """
        return mpirpc.rpc_sync(self.on, _served.parameter_rrefs, (self.module_rref, recurse))

    def get_module_rref(self) -> RRef[torch.nn.Module]:
        """Return an RRef to the module itself, through which its other methods can be called."""
        return self.module_rref

    def __remote_parts__(self) -> list[RRef[torch.nn.Module]]:
        """Return what the owner must save for a checkpoint. See `_state/remote.py`."""
        return [self.get_module_rref()]

    def train(self, mode: bool = True) -> RemoteModule:
        """Set the remote module's mode, and wait for that.

        Args:
            mode: True for training, and False for evaluation.

        Returns:
            This object.
        """
        super().train(mode)
        mpirpc.rpc_sync(self.on, _served.train, (self.module_rref, mode))
        return self

    def extra_repr(self) -> str:
        """Return the module's worker and device, for `repr`."""
        return self._location()

    def _location(self) -> str:
        return f"{self.module_rref.owner_name()}/{self.device}"

    def _fetch_state(self) -> State:
        arguments = (self.module_rref, pauses.current_operation())
        return mpirpc.rpc_sync(self.on, _served.state_of, arguments)

    def _send_state(self, state: State, assign: bool) -> LoadResult:
        arguments = (self.module_rref, *state, self.device if assign else None)
        return mpirpc.rpc_sync(self.on, _served.load, arguments)

    def __reduce__(self) -> Any:
        self._check_sendable()
        return _attached, (type(self), self.on, self.device, self.module_rref, self.training)


def _attached(
    cls: type[RemoteModule], on: str | int, device: str, rref: RRef[torch.nn.Module], training: bool
) -> RemoteModule:
    module = cls.__new__(cls)
    module._attach(on, device, rref)
    module.training = training
    return module
