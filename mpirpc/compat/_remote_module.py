"""RemoteModule as torch has it, built on `mpirpc.nn.RemoteModule`.

It differs in two ways. Most methods of `Module` raise, as programs and torch's tests expect. And a
module that is given an interface can be part of a scripted model: TorchScript is then shown a
stand-in, whose methods go back to Python to make the call.
"""

from __future__ import annotations

import inspect
import itertools
import linecache
import typing
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from mpirpc import nn, rpc_sync
from mpirpc.autograd.internal import current_context
from mpirpc.errors import MpirpcError

_REFUSED = (
    "add_module apply bfloat16 buffers children cpu cuda double extra_repr float half ipu "
    "load_state_dict modules named_buffers named_children named_modules named_parameters "
    "parameters register_backward_hook register_buffer register_forward_hook "
    "register_forward_pre_hook register_parameter requires_grad_ share_memory state_dict to type "
    "xpu zero_grad"
)

# The stand-in is generated from this text, because TorchScript compiles only from source, and only
# functions whose parameters are spelled out. After waiting for a fork, TorchScript carries on on
# another thread, where the autograd context would be lost. So inside a context, `forward_async`
# finishes the call before it returns.
_STAND_IN = """
class RemoteModule(StandIn):
    def forward(self, {parameters}) -> Result:
        return call({names})

    @export
    def forward_async(self, {parameters}) -> Future[Result]:
        if not is_scripting():
            return call_async({names})
        if in_context():
            return call_to_the_end({names})
        return fork(self.forward, {names})

@ignore
def in_context() -> bool:
    return current_context() is not None

@ignore
def call({parameters}) -> Result:
    return remote.forward({names})

@ignore
def call_async({parameters}) -> Future[Result]:
    return remote.forward_async({names})

@ignore
def call_to_the_end({parameters}) -> Future[Result]:
    return fork(remote.forward, {names})  # from Python, this does not return until it is done
"""

_serial_numbers = itertools.count()


class RemoteModule(nn.RemoteModule):
    _interface: Any = None
    # As in torch, a parent does not see its parameters, and the owner takes on neither the caller's
    # modes nor its random state.
    _has_stand_ins = False

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., torch.nn.Module],
        args: Any = None,
        kwargs: Any = None,
        _module_interface_cls: Any = None,
    ) -> None:
        if _module_interface_cls is None:
            super().__init__(remote_device, module_cls, args, kwargs)
        else:
            super().__init__(remote_device, _build_scripted, (module_cls, args or (), kwargs or {}))
        _with_interface(self, _module_interface_cls)

    @classmethod
    def init_from_module_rref(
        cls, remote_device: str, module_rref: Any, _module_interface_cls: Any = None
    ) -> RemoteModule:
        # torch takes the device from `remote_device`, and ignores the worker that it names.
        device = remote_device.partition("/")[2] or "cpu"
        module = super().init_from_module_rref(f"{module_rref.owner_name()}/{device}", module_rref)
        return _with_interface(module, _module_interface_cls)

    @property
    def is_scriptable(self) -> bool:
        return self._interface is not None

    def train(self, mode: bool = True) -> RemoteModule:
        self.training = mode
        rpc_sync(self.on, _train, (self.module_rref, mode))
        return self

    def __reduce__(self) -> Any:
        plain = nn.RemoteModule.__new__(nn.RemoteModule)  # a twin whose methods are not refused
        vars(plain).update(vars(self))
        rebuild, (_, *arguments) = plain.__reduce__()
        return _rebuild, (rebuild, (type(self), *arguments), self._interface)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        if self._interface is None:
            raise MpirpcError(
                "TorchScript needs the types of a RemoteModule's forward: make it with "
                "_module_interface_cls set to a class marked @torch.jit.interface"
            )
        return _stand_in(self)


def _refuse(name: str) -> Callable[..., NoReturn]:
    advice = " Please use ``remote_parameters`` instead." if name == "parameters" else ""

    def method(*_: Any, **__: Any) -> NoReturn:
        raise ValueError(f"Method ``{name}`` not supported for RemoteModule.{advice}")

    return method


for _name in _REFUSED.split():
    setattr(RemoteModule, _name, _refuse(_name))


def _with_interface(module: Any, interface: Any) -> RemoteModule:
    module._interface = interface
    module._own_attributes.add("_interface")
    return module


def _rebuild(rebuild: Callable[..., Any], arguments: Any, interface: Any) -> RemoteModule:
    return _with_interface(rebuild(*arguments), interface)


def _train(rref: Any, mode: bool) -> None:
    rref.local_value().train(mode)


def _build_scripted(module_cls: Any, args: Any, kwargs: Any) -> Any:
    module = module_cls(*args, **kwargs)
    return torch.jit.script(module) if isinstance(module, torch.nn.Module) else module


class _ScriptableStandIn(torch.nn.Module):
    """The base of the generated stand-ins.

    Scripting puts the stand-in in the RemoteModule's place even in the original, unscripted parent.
    So it must pass on what programs use of a RemoteModule.
    """

    def __getattr__(self, name: str) -> Any:
        if name in ("on", "device", "module_rref", "get_module_rref", "remote_parameters"):
            return getattr(self._remote(), name)
        return super().__getattr__(name)

    def train(self, mode: bool = True) -> _ScriptableStandIn:
        self._remote().train(mode)
        return super().train(mode)

    _remote: Callable[[], RemoteModule]


def _stand_in(remote: RemoteModule) -> torch.nn.Module:
    """Generate a scriptable module with the signature of the remote module's interface."""
    forward = remote._interface.forward
    signature, hints = inspect.signature(forward), typing.get_type_hints(forward)
    number = next(_serial_numbers)
    namespace = {
        "__name__": f"{__name__}_{number}",
        "StandIn": _ScriptableStandIn,
        "Result": hints.get("return", torch.Tensor),
        "Future": torch.futures.Future,
        "export": torch.jit.export,
        "ignore": torch.jit.ignore,
        "fork": torch.jit.fork,
        "is_scripting": torch.jit.is_scripting,
        "current_context": current_context,
        "remote": remote,
    }
    names, parameters = [], []
    for at, parameter in enumerate(list(signature.parameters.values())[1:]):
        namespace[f"Type{at}"] = hints.get(parameter.name, torch.Tensor)
        namespace[f"default{at}"] = parameter.default
        default = "" if parameter.default is parameter.empty else f" = default{at}"
        names.append(parameter.name)
        parameters.append(f"{parameter.name}: Type{at}{default}")
    source = _STAND_IN.format(parameters=", ".join(parameters), names=", ".join(names))
    path = f"<RemoteModule {number}>"
    # TorchScript reads the source through `inspect`, which finds it here.
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec", dont_inherit=True), namespace)
    cls = namespace["RemoteModule"]
    cls._remote = staticmethod(lambda: remote)
    return cls()
