"""RemoteModule: a module that lives on another worker, and is used like a local one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import mpirpc
from mpirpc import RRef
from mpirpc._public import exported_by
from mpirpc.nn import _served
from mpirpc.nn._proxy import LoadResult, RemoteChild, State, parse_place


@exported_by("mpirpc.nn")
class RemoteModule(RemoteChild):
    """Builds `module_cls(*args, **kwargs)` at `remote_device`: "worker1/cpu" or "rank:1/cuda:0".

    Its forward runs there, under the caller's grad mode, inference mode and autocast.
    """

    _instead = "Call it there, through get_module_rref().remote()."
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
        self._attach(on, device or "cpu", mpirpc.rpc_sync(on, _served.build, arguments))

    def _attach(self, on: str | int, device: str, rref: RRef[torch.nn.Module]) -> None:
        torch.nn.Module.__init__(self)
        self.on, self.device, self.module_rref = on, device, rref
        self._own_attributes = {*vars(self), "_own_attributes"}

    @classmethod
    def init_from_module_rref(
        cls, remote_device: str, module_rref: RRef[torch.nn.Module]
    ) -> RemoteModule:
        """A RemoteModule for a module that exists already. It is shared, not copied or moved."""
        on, device = parse_place(remote_device)
        if mpirpc.get_worker_info(on).id != module_rref.owner().id:
            raise ValueError(
                f"{remote_device!r} does not name the module's owner, {module_rref.owner_name()}"
            )
        return _attached(cls, on, device or "cpu", module_rref, True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return mpirpc.rpc_sync(self.on, _served.forward, self._call(args, kwargs))

    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future[Any]:
        return mpirpc.rpc_async(self.on, _served.forward, self._call(args, kwargs))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        modes = _served.current_modes(self.device) if self._follows_modes else None
        return self.module_rref, self.device, modes, args, kwargs

    def remote_parameters(self, recurse: bool = True) -> list[RRef[torch.nn.Parameter]]:
        """A reference to each parameter, for DistributedOptimizer."""
        return mpirpc.rpc_sync(self.on, _served.parameter_rrefs, (self.module_rref, recurse))

    def get_module_rref(self) -> RRef[torch.nn.Module]:
        return self.module_rref

    def __remote_parts__(self) -> list[RRef[torch.nn.Module]]:
        """What a checkpoint has the owners save. See `_state/remote.py`."""
        return [self.get_module_rref()]

    def train(self, mode: bool = True) -> RemoteModule:
        super().train(mode)
        mpirpc.rpc_sync(self.on, _served.train, (self.module_rref, mode))
        return self

    def extra_repr(self) -> str:
        return self._location()

    def _location(self) -> str:
        return f"{self.module_rref.owner_name()}/{self.device}"

    def _fetch_state(self) -> State:
        return mpirpc.rpc_sync(self.on, _served.state_of, (self.module_rref,))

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
