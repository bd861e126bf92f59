"""RemoteModule: a module that lives on another worker, and is used like a local one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

import mpirpc
from mpirpc import RRef
from mpirpc._parameters import pauses
from mpirpc._public import exported_by
from mpirpc._stand_ins import optimizers
from mpirpc._state.modules import modules_in, tensors_in
from mpirpc.autograd.internal import current_context
from mpirpc.nn import _random, _served
from mpirpc.nn._calling import Route
from mpirpc.nn._mirror import Mirror
from mpirpc.nn._proxy import LoadResult, RemoteChild, State, is_read_by_program, parse_place
from mpirpc.nn._torch_private import CHILDREN, hook_tables


@exported_by("mpirpc.nn")
class RemoteModule(RemoteChild):
    """A module that is built on a worker and used like a local one. It can be sent over RPC.

    `parameters()` gives a `RemoteTensor` for each remote parameter, so torch's ordinary training
    loop works on it and on its parent. `state_dict`, `train`, `to(dtype)` and `apply` reach the
    remote module too. The module is built with this rank's random state, as it would have been
    here.

    Args:
        remote_device: "worker1/cpu" or "rank:1/cuda:0". Without a device it means the CPU.
        module_cls: Any callable that returns a `torch.nn.Module`.
        args: Its positional arguments.
        kwargs: Its keyword arguments.

    Raises:
        ValueError: `remote_device` is malformed, or `module_cls` gave something else.
        Exception: What `module_cls` raised, or any error of `rpc_sync`.
    """

    _route_class = Route
    _layer_class: type | None = None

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
            rref = _build(on, arguments, is_seeded=self._has_stand_ins)
        except TypeError as error:
            if not isinstance(module_cls, torch.nn.Module):
                raise
            raise TypeError(
                "RemoteModule builds its module on the worker: give it "
                f"{type(module_cls).__name__} and the arguments, not an instance. "
                "RemoteModule.from_module sends one that exists."
            ) from error
        self._attach(on, device or "cpu", rref)
        if isinstance(module_cls, type) and self._has_stand_ins:
            self._layer_class = module_cls

    def _attach(self, on: str | int, device: str, rref: RRef[torch.nn.Module]) -> None:
        torch.nn.Module.__init__(self)
        self.on, self.device, self.module_rref = on, device, rref
        if self._has_stand_ins:
            self._route = self._route_class(on, device)
            self._mirror = Mirror(rref, device, self._route, hook_tables(self))
            self._layer_class, self._replaces_local = None, type(self)._replaces_local
        self._own_attributes = {*vars(self), "_own_attributes"}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make `isinstance(layer, nn.BatchNorm2d)` true of a remote one, in the program's code.

        Training code picks layers so, and would otherwise pass over a remote one in silence.
        """
        own = vars(self)
        root = own["_mirror"].root if "_mirror" in own else None
        kind = own.get("_layer_class") if root is None else type(root)
        if kind is None or sys._getframe(1).f_globals.get("__package__") == __package__:
            return type(self)
        return kind if is_read_by_program() else type(self)

    def _get_name(self) -> str:
        return type(self).__name__

    def _send_changes(self) -> None:
        if "_mirror" in vars(self):  # a module without stand-ins has none
            self._mirror.send_changes()

    @classmethod
    def from_module(cls, remote_device: str, module: torch.nn.Module) -> RemoteModule:
        """Send a module that exists to a worker. The result keeps none of its data here.

        Args:
            remote_device: As for the constructor.
            module: It is copied, with its mode, and itself stays as it is.

        Returns:
            A RemoteModule for the copy. It takes the module's place in a program, so a write to an
            entry of its `state_dict()` changes it, as in torch.

        Raises:
            TypeError: `module` is no `torch.nn.Module`.
            ValueError: `remote_device` is malformed.
        """
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"from_module takes a torch.nn.Module, not {type(module).__name__}")
        on, device = parse_place(remote_device)
        with torch.no_grad():
            rref, ids = mpirpc.rpc_sync(on, _served.adopt, (module, device or "cpu"))
        for tensor, identity in zip(tensors_in(module), ids, strict=False):
            optimizers.note_copy(tensor, module, rref, identity)
        made = _attached(cls, on, device or "cpu", rref, module.training, True)
        if made._has_stand_ins:
            made._layer_class = type(module)
        return made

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
            Its result. Changes that it makes to its arguments are made here too.

        Raises:
            Exception: What the module raised, or any error of `rpc_sync`.
        """
        if not self._has_stand_ins:
            return mpirpc.rpc_sync(self.on, _served.forward, self._bare_call(args, kwargs))
        if torch.compiler.is_compiling():  # the compiler must not trace the making of a call
            return torch.compiler.disable(self.forward)(*args, **kwargs)
        if self._mirror.root is None and torch.is_grad_enabled() and current_context() is None:
            self._make_stand_ins()
        return self._route(self._mirror, self.module_rref, args, kwargs)

    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future[Any]:
        """Start `forward`, and do not wait for it.

        Args:
            *args: As for `forward`.
            **kwargs: As for `forward`.

        Returns:
            A future for the module's result or error. It is an error to change an argument.

        Raises:
            SerializationError: An argument cannot be sent.
            ValueError: A layer inside the module has been given a hook here.
        """
        if self._has_stand_ins:
            if self._mirror.root is None and torch.is_grad_enabled() and current_context() is None:
                self._make_stand_ins()
            self._mirror.send_changes()
            if self._mirror.hooked:
                raise ValueError("forward_async cannot run the hooks of layers inside the module")
        return mpirpc.rpc_async(self.on, _served.forward, self._bare_call(args, kwargs))

    def _bare_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Return the arguments for a `_served.forward` that answers with just the result."""
        modes = can_send_back = None  # without stand-ins it is as in torch, which ignores both
        if self._has_stand_ins:
            modes, can_send_back = _served.current_modes(self.device), False
        call = self.module_rref, self.device, modes, can_send_back
        return *call, False, None, None, kwargs or None, *args

    def _make_stand_ins(self) -> None:
        """A call's node needs edges to these, even if the program lists them only later."""
        for layer in modules_in(self._mirror.current()):
            if isinstance(layer, RemoteModule):
                layer._make_stand_ins()
            elif isinstance(layer, RemoteChild):
                layer._shadow()

    def _shadow(self) -> torch.nn.Module:
        root, self._mirror.is_shown = self._mirror.current(), True
        return root

    def _set_remote_attribute(self, name: str, value: Any) -> None:
        setattr(self._shadow(), name, value)
        self._mirror.send_changes()

    def _convert(self, dtypes: dict[torch.dtype, torch.dtype]) -> None:
        self._send_changes()
        mpirpc.rpc_sync(self.on, _served.convert_dtypes, (self.module_rref, dtypes))
        if self._mirror.root is not None:
            self._make_stand_ins()

    def named_children(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """Yield the remote module's children, as objects of their own classes with stand-ins.

        Yields:
            Each name and child.
        """
        yield from super().named_children()
        if self._shows_stand_ins():
            yield from self._shadow().named_children()

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.nn.Module]]:
        """Yield this object, and then the layers in it, as `named_children` gives them.

        Args:
            memo, prefix, remove_duplicate: As for any module.

        Yields:
            Each name and layer.
        """
        memo = set() if memo is None else memo
        is_new = self not in memo
        shadow = self._shadow() if is_new and self._shows_stand_ins() else None
        yield from super().named_modules(memo, prefix, remove_duplicate)
        if shadow is not None:
            layers = shadow.named_modules(memo, prefix, remove_duplicate)
            yield from ((name, layer) for name, layer in layers if layer is not shadow)

    def apply(self, fn: Callable[[torch.nn.Module], None]) -> RemoteModule:
        """Call a function here on each remote layer, as `named_children` gives it.

        Args:
            fn: What it does to a layer's weights and simple attributes reaches the owner.

        Returns:
            This object.
        """
        self._shadow().apply(fn)
        self._mirror.send_changes()
        return self

    def remote_parameters(self, recurse: bool = True) -> list[RRef[torch.nn.Parameter]]:
        """Ask the owner for references to the parameters, for a DistributedOptimizer.

        Args:
            recurse: Include those of the module's children.

        Returns:
            An RRef to each parameter on that owner. A shared one appears once. Those of remote
            modules inside this one are left out, whereas `parameters()` has all.
        """
        self._send_changes()
        return mpirpc.rpc_sync(self.on, _served.parameter_rrefs, (self.module_rref, recurse))

    def get_module_rref(self) -> RRef[torch.nn.Module]:
        """Return an RRef to the module itself, through which its other methods can be called."""
        self._send_changes()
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
        if not isinstance(mode, bool):
            raise ValueError("training mode is expected to be boolean")
        self._send_changes()
        self.training = mode
        for child in vars(self)[CHILDREN].values():
            child.train(mode)
        mpirpc.rpc_sync(self.on, _served.train, (self.module_rref, mode))
        if self._mirror.is_shown:  # or a shadow's old mode would hide a later change to it
            self._mirror.current()
        return self

    def extra_repr(self) -> str:
        """Return the module's worker and device, for `repr`."""
        return self._location()

    def _location(self) -> str:
        return f"{self.module_rref.owner_name()}/{self.device}"

    def _fetch_state(self) -> State:
        self._send_changes()
        arguments = (self.module_rref, pauses.current_operation())
        return mpirpc.rpc_sync(self.on, _served.state_of, arguments)

    def _send_state(self, state: State, assign: bool) -> LoadResult:
        self._send_changes()
        arguments = (self.module_rref, *state, self.device if assign else None)
        return mpirpc.rpc_sync(self.on, _served.load, arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> RemoteModule:
        """Copy the module on its owner."""
        if not self._has_stand_ins:
            self._check_sendable()  # which refuses, as torch does
        rref = mpirpc.rpc_sync(self.on, _served.duplicate, (self.get_module_rref(),))
        made = _attached(type(self), self.on, self.device, rref, self.training, True)
        made._layer_class = self._layer_class
        return made

    def __reduce__(self) -> Any:
        self._check_sendable()
        facts = self.on, self.device, self.get_module_rref(), self.training, self._replaces_local
        return _attached, (type(self), *facts)


def _build(on: str | int, arguments: tuple[Any, ...], is_seeded: bool) -> RRef[torch.nn.Module]:
    if not is_seeded:
        return mpirpc.rpc_sync(on, _served.build, (*arguments, None))[0]
    with _random.lent() as loan:
        rref, loan.state = mpirpc.rpc_sync(on, _served.build, (*arguments, loan.state))
    return rref


def _attached(
    cls: type[RemoteModule],
    on: str | int,
    device: str,
    rref: RRef[torch.nn.Module],
    training: bool,
    replaces_local: bool = False,
) -> RemoteModule:
    module = cls.__new__(cls)
    module._attach(on, device, rref)
    module.training = training
    if replaces_local and module._has_stand_ins:
        module._replaces_local = True
    return module
