"""What all modules with remote parameters share: state dicts, refusals and pickling.

torch builds a parent's state dict by visiting its children one by one, and shows each child only
its own entry of the metadata. Neither suits a remote child: trainers could step between two visits,
and the layers inside it would not learn the versions under which they were saved. torch has no hook
that a child can set on its ancestors. So once a remote module exists, `Module.state_dict` and
`Module.load_state_dict` are wrapped, and the outermost call prepares what the children need.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import torch

from mpirpc._parameters import pauses
from mpirpc._state import modules, remote
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import is_encoding

State = tuple[dict[str, Any], dict[str, Any]]  # a state dict, and its metadata


class LoadResult(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    errors: list[str]


# Inside a `state_dict`: the states of the remote modules, by their ids.
_fetched: ContextVar[dict[int, State] | None] = ContextVar("mpirpc.fetched", default=None)
# Inside a `load_state_dict`: the metadata of the whole state dict.
_metadata: ContextVar[Any] = ContextVar("mpirpc.metadata", default=None)
# Inside `loads_put_off`: the loads of the remote modules, which are yet to be sent.
_put_off: ContextVar[list[Callable[[], list[str]]] | None] = ContextVar(
    "mpirpc.loads", default=None
)


def _refused(name: str) -> Any:
    """Return a replacement for an inherited method that would silently skip the remote module."""

    def refuse(self: RemoteChild, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse, since this would not reach the remote parameters.

        Raises:
            ValueError: Always.
        """
        raise ValueError(
            f"Method ``{name}`` not supported for {type(self).__name__}: the module is at "
            f"{self._location()}. {self._instead}"
        )

    return refuse


class RemoteChild(torch.nn.Module):
    to, type, requires_grad_, share_memory = map(
        _refused, ("to", "type", "requires_grad_", "share_memory")
    )
    cpu, cuda, xpu = map(_refused, ("cpu", "cuda", "xpu"))
    half, bfloat16, float, double = map(_refused, ("half", "bfloat16", "float", "double"))

    _instead: str  # what to do in place of those
    _own_attributes: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _wrap_module_methods()
        return super().__new__(cls)

    def _location(self) -> str:
        raise NotImplementedError

    def _fetch_state(self) -> State:
        raise NotImplementedError

    def _send_state(self, state: State, assign: bool) -> LoadResult:
        raise NotImplementedError

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, *more: Any, **named: Any
    ) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """Refuse to list the remote parameters, which `remote_parameters` refers to.

        Args:
            prefix: As for any module.
            recurse: It must be False, as when a parent lists what is local.
            *more: As for any module.
            **named: As for any module.

        Returns:
            The parameters that were added to this object itself, with their names.

        Raises:
            ValueError: `recurse` is true.
        """
        if recurse:  # otherwise a parent, such as DDP, is listing what is local
            raise ValueError(
                f"the parameters of a {type(self).__name__} are on {self._location()}: use "
                "remote_parameters() for references to them, or state_dict() for copies"
            )
        return super().named_parameters(prefix, recurse, *more, **named)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if remote.is_left_out():
            return
        state, metadata = (_fetched.get() or {}).get(id(self)) or self._fetch_state()
        destination.update((prefix + key, value) for key, value in state.items())
        if (whole := modules.metadata_of(destination)) is not None:
            whole.update(((prefix + name).removesuffix("."), it) for name, it in metadata.items())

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
        whole = (_metadata.get() or {}).items()
        metadata = {name[len(prefix) :]: it for name, it in whole if name.startswith(prefix)}
        metadata[""] = local_metadata
        assign = local_metadata.get("assign_to_params_buffers", False)

        def load() -> list[str]:
            missing, unexpected, errors = self._send_state((state, metadata), assign)
            missing_keys.extend(prefix + key for key in missing)
            unexpected_keys.extend(prefix + key for key in unexpected)
            return [f"in {prefix[:-1] or 'the module'} at {self._location()}: {e}" for e in errors]

        if (loads := _put_off.get()) is None:
            error_msgs += load()
        else:
            loads.append(load)

    def _check_sendable(self) -> None:
        kind = type(self).__name__
        if not is_encoding():
            raise MpirpcError(
                f"Cannot pickle {kind} in python pickler. {kind} can only be pickled when using "
                "RPC; to store it, use its state_dict() or mpirpc.checkpoint."
            )
        tensors = [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]
        registered = [name for name, _ in (*self.named_children(), *tensors)]
        if added := sorted([*vars(self).keys() - self._own_attributes, *registered]):
            warnings.warn(
                f"a {kind} is sent without the attributes added to it: {', '.join(added)}",
                stacklevel=3,
            )


@functools.cache
def _wrap_module_methods() -> None:
    state_dict, load_state_dict = torch.nn.Module.state_dict, torch.nn.Module.load_state_dict

    @functools.wraps(state_dict)
    def at_one_step(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _fetched.get() is not None or remote.is_left_out():
            return state_dict(self, *args, **kwargs)
        with states_fetched(self) as changing:
            state = state_dict(self, *args, **kwargs)
            if changing and not kwargs.get("keep_vars"):
                _replace_by_copies(state, changing)
            return state

    @functools.wraps(load_state_dict)
    def with_metadata(self: torch.nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        token = _metadata.set(modules.metadata_of(state_dict))
        try:
            with _paused_for_load(self):
                return load_state_dict(self, state_dict, *args, **kwargs)
        finally:
            _metadata.reset(token)

    torch.nn.Module.state_dict = at_one_step  # type: ignore[method-assign]
    torch.nn.Module.load_state_dict = with_metadata  # type: ignore[method-assign]


def _paused_for_load(module: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    # On an owner, the caller of the load has already paused the remote modules inside this one.
    is_outermost = _put_off.get() is None and not remote.is_left_out()
    if is_outermost and any(isinstance(each, RemoteChild) for each in modules.modules_in(module)):
        return pauses.at_one_step(*pauses.contents_of(module), is_load=True)
    return contextlib.nullcontext()


def _replace_by_copies(state: dict[str, Any], parameters: list[torch.Tensor]) -> None:
    """A state dict shares a local layer's memory, and so would move on while the rest did not."""
    addresses = {each.data_ptr() for each in parameters if each.layout is torch.strided}
    copies: dict[int, torch.Tensor] = {}  # so that tied weights stay tied
    for key, value in state.items():
        is_dense = type(value) is torch.Tensor and value.layout is torch.strided
        if is_dense and value.numel() and (address := value.data_ptr()) in addresses:
            if address not in copies or copies[address].shape != value.shape:
                copies[address] = value.clone()
            state[key] = copies[address]


# An owner holds `update_lock` while it copies or loads a module, and must then wait for no call.
# So the remote modules inside that module make their calls before, or after.


@contextlib.contextmanager
def states_fetched(module: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    """Fetch the states of the remote modules in a module now, for a `state_dict` in the block.

    No optimizer steps the module until the block ends. It gets the local parameters that other
    trainers may step afterwards.
    """
    children = [each for each in modules.modules_in(module) if isinstance(each, RemoteChild)]
    with contextlib.ExitStack() as stack:
        changing = []
        tensors, rrefs = pauses.contents_of(module) if children else ([], [])
        if len(rrefs) + bool(tensors) > 1:  # one owner alone keeps its own steps out of its copy
            changing = stack.enter_context(pauses.at_one_step(tensors, rrefs)).stepped_by_others()
        token = _fetched.set({id(child): child._fetch_state() for child in children})
        stack.callback(_fetched.reset, token)
        yield changing


@contextlib.contextmanager
def loads_put_off() -> Iterator[list[Callable[[], list[str]]]]:
    """Collect the remote parts of a `load_state_dict`, to send later. Each returns its errors."""
    loads: list[Callable[[], list[str]]] = []
    token = _put_off.set(loads)
    try:
        yield loads
    finally:
        _put_off.reset(token)


def parse_place(remote_device: str) -> tuple[str | int, str | None]:
    """Return the worker in "worker1/cpu" or "rank:1/cuda:0", and the device if it names one."""
    worker, slash, device = str(remote_device).partition("/")
    kind, _, number = worker.partition(":")
    if not worker or "/" in device or (kind == "rank" and number and not number.isdecimal()):
        raise ValueError(
            f"Could not parse remote_device: {remote_device}. The valid format is "
            "'<workername>/<device>' or 'rank:<rank>/<device>'"
        )
    on = int(number) if kind == "rank" and number else worker
    return on, str(torch.device(device)) if slash else None
