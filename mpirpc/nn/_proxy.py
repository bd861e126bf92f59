"""What all modules with remote parameters share: stand-ins, state dicts and pickling.

torch builds a parent's state dict by visiting its children one by one, and shows each child only
its own entry of the metadata. Neither suits a remote child: trainers could step between two visits,
and the layers inside it would not learn the versions under which they were saved. torch has no hook
that a child can set on its ancestors. So once a remote module exists, `Module.state_dict` and
`Module.load_state_dict` are wrapped, and the outermost call prepares what the children need.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import torch

from mpirpc._memory import state_dicts
from mpirpc._parameters import pauses, snapshots
from mpirpc._state import modules, remote
from mpirpc.errors import MpirpcError
from mpirpc.nn import _entries
from mpirpc.nn._torch_private import CHILDREN, TENSOR_TABLES, convert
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
    """Return a replacement for an inherited method that cannot apply to a remote module."""

    def refuse(self: RemoteChild, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse, since a remote module stays on the device that it was given.

        Raises:
            ValueError: Always.
        """
        raise self._cannot_move(name)

    return refuse


# These parts of torch shard, replicate or script what is local, and must not meet a stand-in.
_BLIND = ("torch.nn.parallel", "torch.distributed", "torch.jit", "torch._jit", "torch._dynamo")
# And these of mpirpc reach the owners by themselves.
_BLIND_OF_OURS = (
    "_state",
    "_memory",
    "checkpoint",
    "weights",
    "autograd._leaves",
    "autograd._torch",
)
_DTYPES = (torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble)


def _reader() -> str:
    """Return the name of the nearest module on the stack that is neither ours nor `nn.Module`'s."""
    frame: Any = sys._getframe(1)
    passing_on = (torch.nn.Module.__module__, str(__package__))
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(passing_on):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _is_for_the_program() -> bool:
    """Whether the code that is listing a model's layers or parameters should see the remote ones.

    DDP over a parent must go on leaving them alone, and asks through the same methods as the
    program.
    """
    name = _reader()
    if name.startswith("mpirpc."):
        return not name.removeprefix("mpirpc.").startswith(_BLIND_OF_OURS)
    return not name.startswith(_BLIND) or name.startswith("torch.distributed.optim")


def is_read_by_program() -> bool:
    """Like `_is_for_the_program`, but false for every part of mpirpc."""
    return not _reader().startswith(("mpirpc.", *_BLIND))


def _table_with_stand_ins(name: str) -> Any:
    """Return a property for the table of parameters or buffers, which torch reads directly."""

    def get(self: RemoteChild) -> Any:
        own, reader = vars(self)[name], sys._getframe(1)
        # In torch's own Module, only a lambda reads the table in order to list it.
        is_torchs = reader.f_globals.get("__name__") == torch.nn.Module.__module__
        if (is_torchs and reader.f_code.co_name != "<lambda>") or not self._shows_stand_ins():
            return own
        return vars(self._shadow())[name] | own

    return property(get, lambda self, table: vars(self).update({name: table}))


class RemoteChild(torch.nn.Module):
    cpu, cuda, xpu, share_memory = map(_refused, ("cpu", "cuda", "xpu", "share_memory"))
    _parameters, _buffers = map(_table_with_stand_ins, TENSOR_TABLES)

    _has_stand_ins = True
    _replaces_local = False  # if so, writes to the entries of its state dict reach the owner
    _own_attributes: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _wrap_module_methods()
        return super().__new__(cls)

    def _shadow(self) -> torch.nn.Module:
        """Return a module that has this one's layers and stand-ins, as the owners now have them."""
        raise NotImplementedError

    def _convert(self, dtypes: dict[torch.dtype, torch.dtype]) -> None:
        raise NotImplementedError

    def _shows_stand_ins(self) -> bool:
        return self._has_stand_ins and _is_for_the_program()

    def _cannot_move(self, method: str) -> ValueError:
        return ValueError(
            f"Method ``{method}`` not supported for {type(self).__name__}: the module is at "
            f"{self._location()}. Give it its device when you make it."
        )

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Give the remote parameters and buffers another dtype.

        Args:
            *args: A dtype, as for any module.
            **kwargs: The same.

        Returns:
            This object.

        Raises:
            ValueError: A device is given. Only a parent may be moved, which leaves this one there.
        """
        if "device" in kwargs or not all(isinstance(each, torch.dtype | bool) for each in args):
            raise self._cannot_move("to")
        return super().to(*args, **kwargs)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """A parent's `to` and its like end here. Find out what `fn` does to each dtype."""
        super()._apply(fn, recurse=False)
        for child in vars(self)[CHILDREN].values():
            convert(child, fn)
        if self._has_stand_ins:
            new = {old: fn(torch.empty(0, dtype=old, device="cpu")).dtype for old in _DTYPES}
            if dtypes := {old: dtype for old, dtype in new.items() if dtype != old}:
                self._convert(dtypes)
        return self

    def _find(self, name: str) -> Any:
        """For `__getattr__`: return an attribute of the remote module, or raise AttributeError."""
        is_ready = "_own_attributes" in vars(self) and not name.startswith("__")
        if not (is_ready and self._shows_stand_ins()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._shadow(), name)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return self._find(name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = "_own_attributes" in vars(self) and name not in vars(self)
        if not (is_new and self._shows_stand_ins() and self._is_remote_attribute(name)):
            super().__setattr__(name, value)
        elif isinstance(old := getattr(self._shadow(), name, None), torch.Tensor) or isinstance(
            value, torch.Tensor
        ):
            if value is not old:  # as it is after `module.weight += 1`
                raise ValueError(
                    f"cannot replace {name!r} of a {type(self).__name__}, which is on "
                    f"{self._location()}. Weights cannot be tied between workers: put the layers "
                    "that share one into one RemoteModule. To give it new values, use copy_()."
                )
        else:
            self._set_remote_attribute(name, value)

    def _is_remote_attribute(self, name: str) -> bool:
        return hasattr(self._shadow(), name)

    def _set_remote_attribute(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)

    def _location(self) -> str:
        raise NotImplementedError

    def _fetch_state(self) -> State:
        raise NotImplementedError

    def _send_state(self, state: State, assign: bool) -> LoadResult:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if remote.is_left_out():
            return
        state, metadata = (_fetched.get() or {}).get(id(self)) or self._fetch_state()
        if self._replaces_local and is_read_by_program():
            state = _entries.linked(state, self)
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
        registered = [name for table in (*TENSOR_TABLES, CHILDREN) for name in vars(self)[table]]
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
            # A load reads into the entries of a state dict of its own, which must go on sharing.
            if _fetched.get() and not _reader().startswith(str(modules.__package__)):
                state_dicts.note_module(self, state)
                snapshots.watch(state.values(), [*modules.tensors_in(self)])
                snapshots.before_writing(changing)  # other trainers need not wait for a reader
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
