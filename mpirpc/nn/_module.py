"""RemoteModule: a module that lives on another worker, and is used like a local one."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn

import torch

from mpirpc import RRef, get_worker_info, rpc_async, rpc_sync
from mpirpc._public import exported_by
from mpirpc._state import remote
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import is_encoding

_SUBTREE = "mpirpc_subtree"  # a child is shown only its own entry of a state dict's metadata


def _refused(name: str) -> Any:
    """In place of an inherited method that would leave the remote module as it is, silently."""

    def refuse(self: RemoteModule, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"Method ``{name}`` not supported for RemoteModule: the module is at "
            f"{self.extra_repr()}. Call it there, through get_module_rref().remote()."
        )

    return refuse


@exported_by("mpirpc.nn")
class RemoteModule(torch.nn.Module):
    """Builds `module_cls(*args, **kwargs)` at `remote_device`: "worker1/cpu" or "rank:1/cuda:0"."""

    to, type, requires_grad_, share_memory = map(
        _refused, ("to", "type", "requires_grad_", "share_memory")
    )
    cpu, cuda, xpu = map(_refused, ("cpu", "cuda", "xpu"))
    half, bfloat16, float, double = map(_refused, ("half", "bfloat16", "float", "double"))

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., torch.nn.Module],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        on, device = _parse(remote_device)
        rref = rpc_sync(on, _build, (module_cls, args or (), kwargs or {}, device))
        self._attach(on, device, rref)

    def _attach(self, on: str | int, device: str, rref: RRef[torch.nn.Module]) -> None:
        torch.nn.Module.__init__(self)
        self.on, self.device, self.module_rref = on, device, rref
        self._own_attributes = {*vars(self), "_own_attributes"}

    @classmethod
    def init_from_module_rref(
        cls, remote_device: str, module_rref: RRef[torch.nn.Module]
    ) -> RemoteModule:
        """A RemoteModule for a module that exists already. It is shared, not copied or moved."""
        on, device = _parse(remote_device)
        if get_worker_info(on).id != module_rref.owner().id:
            raise ValueError(
                f"{remote_device!r} does not name the module's owner, {module_rref.owner_name()}"
            )
        return _attached(cls, on, device, module_rref, True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return rpc_sync(self.on, _forward, (self.module_rref, self.device, args, kwargs))

    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future[Any]:
        return rpc_async(self.on, _forward, (self.module_rref, self.device, args, kwargs))

    def remote_parameters(self, recurse: bool = True) -> list[RRef[torch.nn.Parameter]]:
        """A reference to each parameter, for DistributedOptimizer."""
        return rpc_sync(self.on, _parameter_rrefs, (self.module_rref, recurse))

    def get_module_rref(self) -> RRef[torch.nn.Module]:
        return self.module_rref

    def __remote_parts__(self) -> list[tuple[RRef[torch.nn.Module], list[int]]]:
        """What a checkpoint has the owners save. See `_state/remote.py`."""
        return [(self.get_module_rref(), [])]

    def train(self, mode: bool = True) -> RemoteModule:
        super().train(mode)
        rpc_sync(self.on, _train, (self.module_rref, mode))
        return self

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, *more: Any, **named: Any
    ) -> Iterator[tuple[str, torch.nn.Parameter]]:
        if recurse:  # otherwise a parent, such as DDP, is listing what is local
            raise ValueError(
                f"the parameters of a RemoteModule are on {self.module_rref.owner_name()}: use "
                "remote_parameters() for references to them, or state_dict() for copies"
            )
        return super().named_parameters(prefix, recurse, *more, **named)

    def extra_repr(self) -> str:
        return f"{self.module_rref.owner_name()}/{self.device}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if remote.is_left_out():
            return
        state, metadata = rpc_sync(self.on, _state_of, (self.module_rref,))
        destination.update((prefix + key, value) for key, value in state.items())
        if hasattr(destination, "_metadata"):
            destination._metadata.update(
                (prefix + key, entry) for key, entry in metadata.items() if key
            )
            destination._metadata[prefix[:-1]] = {**metadata.get("", {}), _SUBTREE: metadata}

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if remote.is_left_out():
            return
        state = {key[len(prefix) :]: v for key, v in state_dict.items() if key.startswith(prefix)}
        whole = getattr(state_dict, "_metadata", None)  # only the root module is shown it
        metadata = local_metadata.get(_SUBTREE, whole or {"": local_metadata})
        assign = local_metadata.get("assign_to_params_buffers", False)
        arguments = (self.module_rref, state, metadata, assign and self.device)
        missing, unexpected, error = rpc_sync(self.on, _load, arguments)
        missing_keys += [prefix + key for key in missing]
        unexpected_keys += [prefix + key for key in unexpected]
        if error:
            error_msgs.append(f"in {prefix[:-1] or 'the module'} at {self.extra_repr()}: {error}")

    def __reduce__(self) -> Any:
        if not is_encoding():
            raise MpirpcError(
                "Cannot pickle RemoteModule in python pickler. RemoteModule can only be pickled "
                "when using RPC; to store it, use its state_dict() or mpirpc.checkpoint."
            )
        tensors = [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]
        registered = [name for name, _ in (*self.named_children(), *tensors)]
        if added := sorted([*vars(self).keys() - self._own_attributes, *registered]):
            warnings.warn(
                f"a RemoteModule is sent without the attributes added to it: {', '.join(added)}",
                stacklevel=2,
            )
        return _attached, (type(self), self.on, self.device, self.module_rref, self.training)


def _attached(
    cls: type[RemoteModule], on: str | int, device: str, rref: RRef[torch.nn.Module], training: bool
) -> RemoteModule:
    module = cls.__new__(cls)
    module._attach(on, device, rref)
    module.training = training
    return module


def _parse(remote_device: str) -> tuple[str | int, str]:
    worker, slash, device = str(remote_device).partition("/")
    kind, _, number = worker.partition(":")
    if not worker or "/" in device or (kind == "rank" and number and not number.isdecimal()):
        raise ValueError(
            f"Could not parse remote_device: {remote_device}. The valid format is "
            "'<workername>/<device>' or 'rank:<rank>/<device>'"
        )
    on = int(number) if kind == "rank" and number else worker
    return on, str(torch.device(device if slash else "cpu"))


# What runs on the owner.


def _build(
    module_cls: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    device: str,
) -> RRef[torch.nn.Module]:
    module = module_cls(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"and {module_cls!r} gave {type(module)}"
        )
    return RRef(module.to(device))


def _forward(
    rref: RRef[torch.nn.Module], device: str, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    return rref.local_value()(*_moved(args, device), **_moved(kwargs, device))


def _moved(value: Any, device: str) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.is_cpu and device == "cpu" else value.to(device)
    if type(value) in (tuple, list):
        return type(value)([_moved(item, device) for item in value])
    if type(value) in (dict, OrderedDict):
        return type(value)([(key, _moved(item, device)) for key, item in value.items()])
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return value.to(device)  # type: ignore[arg-type]  # its batch sizes stay on the CPU
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_moved(item, device) for item in value)
    return value


def _parameter_rrefs(rref: RRef[torch.nn.Module], recurse: bool) -> list[RRef[torch.nn.Parameter]]:
    return [RRef(parameter) for parameter in rref.local_value().parameters(recurse)]


def _train(rref: RRef[torch.nn.Module], mode: bool) -> None:
    rref.local_value().train(mode)


def _state_of(rref: RRef[torch.nn.Module]) -> tuple[dict[str, Any], dict[str, Any]]:
    state = rref.local_value().state_dict()
    return dict(state), dict(getattr(state, "_metadata", {}))


def _load(
    rref: RRef[torch.nn.Module], values: Any, metadata: Any, assign_on: str | Literal[False]
) -> tuple[list[str], list[str], str | None]:
    state: Any = OrderedDict(_moved(values, assign_on) if assign_on else values)
    state._metadata = metadata
    try:
        missing, unexpected = rref.local_value().load_state_dict(
            state, strict=False, assign=bool(assign_on)
        )
    except RuntimeError as error:
        return [], [], str(error)
    return missing, unexpected, None
