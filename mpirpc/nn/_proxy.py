"""What all modules with remote parameters share: state dicts, refusals and pickling."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import torch

from mpirpc._state import remote
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import is_encoding

_SUBTREE = "mpirpc_subtree"  # a child is shown only its own entry of a state dict's metadata

State = tuple[dict[str, Any], dict[str, Any]]  # a state dict, and its metadata


class LoadResult(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    errors: list[str]


_fetched: ContextVar[dict[int, State] | None] = ContextVar("mpirpc.fetched", default=None)
_put_off: ContextVar[list[Callable[[], list[str]]] | None] = ContextVar(
    "mpirpc.loads", default=None
)


def _refused(name: str) -> Any:
    """In place of an inherited method that would leave the remote module as it is, silently."""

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
        if metadata and hasattr(destination, "_metadata"):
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


# An owner holds `update_lock` while it copies or loads a module, and must then wait for no call.
# So the proxies inside that module make theirs before or after.


@contextlib.contextmanager
def states_fetched(module: torch.nn.Module) -> Iterator[None]:
    """Fetch the states of the proxies in a module now, for a `state_dict` in the block."""
    proxies = [each for each in module.modules() if isinstance(each, RemoteChild)]
    token = _fetched.set({id(proxy): proxy._fetch_state() for proxy in proxies})
    try:
        yield
    finally:
        _fetched.reset(token)


@contextlib.contextmanager
def loads_put_off() -> Iterator[list[Callable[[], list[str]]]]:
    """Collects the proxies' parts of a `load_state_dict`. Each returns its error messages."""
    loads: list[Callable[[], list[str]]] = []
    token = _put_off.set(loads)
    try:
        yield loads
    finally:
        _put_off.reset(token)


def parse_place(remote_device: str) -> tuple[str | int, str | None]:
    """The worker in "worker1/cpu" or "rank:1/cuda:0", and the device if it names one."""
    worker, slash, device = str(remote_device).partition("/")
    kind, _, number = worker.partition(":")
    if not worker or "/" in device or (kind == "rank" and number and not number.isdecimal()):
        raise ValueError(
            f"Could not parse remote_device: {remote_device}. The valid format is "
            "'<workername>/<device>' or 'rank:<rank>/<device>'"
        )
    on = int(number) if kind == "rank" and number else worker
    return on, str(torch.device(device)) if slash else None
