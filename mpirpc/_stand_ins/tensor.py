"""RemoteTensor: what `parameters()` gives for a parameter that lives on another worker."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from mpirpc import RRef
from mpirpc._public import exported_by
from mpirpc._stand_ins import _torch_private, batches, gradients, operations, optimizers
from mpirpc._stand_ins._torch_private import own_data, own_grad, own_requires_grad
from mpirpc._stand_ins.batches import Handle
from mpirpc._stand_ins.operations import StandIn
from mpirpc._stand_ins.owner import Form, form_of
from mpirpc._state.remote import Chunk, chunk_of
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import is_alive, is_encoding, running, stand_ins

_lock = threading.RLock()  # guards `stand_ins`


class Member(NamedTuple):
    """Describes a module's parameter or buffer, for another rank to make a stand-in of."""

    rref: RRef[torch.Tensor]
    identity: int  # its `id` on its owner
    form: Form
    is_parameter: bool
    requires_grad: bool
    chunk: Chunk | None  # if it is some rows of a table


def describe(tensor: torch.Tensor, rref: RRef[Any] | None = None) -> Member:
    is_parameter, rref = isinstance(tensor, torch.nn.Parameter), rref or RRef(tensor)
    return Member(
        rref, id(tensor), form_of(tensor), is_parameter, tensor.requires_grad, chunk_of(tensor)
    )


def stand_in_for(member: Member, is_current: bool = True, becoming: Any = None) -> RemoteTensor:
    """Return this rank's one stand-in for a parameter or a buffer.

    If there is one already, it takes over the description only if that `is_current`. If there is
    none, the local tensor `becoming` is turned into it.
    """
    key = member.rref.owner().id, member.identity
    with _lock, torch.inference_mode(False):
        known = stand_ins.get(key)
        if known is None or not is_alive(known.handle.rref):
            batches.watch_calls()
            optimizers.watch()
            known = RemoteTensor._of(Handle(key[0], member.rref, member.rref), member.form)
            if becoming is not None:
                torch.utils.swap_tensors(becoming, known)
                known = becoming
            known._parameter_id, known._table_chunk = key, member.chunk
            if member.is_parameter:
                _torch_private.mark_as_parameter(known)
                gradients.watch(known)
            stand_ins[key] = known
        elif not is_current:
            return known
        known._take_form(member.form)
        known._take_requires_grad(member.requires_grad and member.is_parameter)
        return known


@exported_by("mpirpc.nn")
class RemoteTensor(StandIn):
    """A tensor whose data is on another worker, such as a parameter of a `RemoteModule`.

    It has the real tensor's shape and dtype, and every operation on it reaches the real tensor. Its
    device is always the CPU, wherever the owner keeps it. Printing or saving one gives its value.
    """

    __torch_function__ = _torch_private.no_torch_function

    # Only the stand-in for a parameter or a buffer has these.
    _parameter_id: tuple[int, int] = None  # type: ignore[assignment]
    _table_chunk: Chunk | None = None
    _gradient: gradients.Gradient | None = None
    _has_own_hook = False

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        gradients.end_idle_loops()
        result = operations.dispatch(op, args, kwargs or {})
        gradients.prolong()
        return result

    def __remote_parameter__(self) -> RRef[Any]:
        """Return an RRef to the real tensor."""
        batches.send_waiting(self.handle.owner)
        return self.handle.made()

    def _value(self) -> torch.Tensor:
        return operations.fetch([self])[0]

    def _take_form(self, form: Form) -> None:
        if form != self.form:
            own_data.__set__(self, type(self)._of(self.handle, form))
            self.form = form

    def _take_requires_grad(self, value: bool) -> None:
        own_requires_grad.__set__(self, value)
        if value and self._gradient is not None and not self._has_own_hook:
            self._has_own_hook = True
            self.register_post_accumulate_grad_hook(_hand_over_gradient)

    @property
    def _has_hooks(self) -> bool:
        """Whether its gradient must come here in a backward pass, for a hook of the program's."""
        return _torch_private.count_hooks(self) > 1

    def _has_real_gradient(self) -> bool:
        """In a context's backward pass, the gradient belongs to the context and stays here."""
        return self._gradient is not None and running.backward_pass is None

    @property
    def grad(self) -> torch.Tensor | None:
        """The real parameter's gradient."""
        return gradients.get(self) if self._has_real_gradient() else own_grad.__get__(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if self._has_real_gradient():
            gradients.put(self, value)
        else:
            own_grad.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> torch.Tensor:
        """A stand-in for the real tensor's memory."""
        return own_data.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        operations.assign("data =", self, value, writes=True)
        self._take_form(form_of(value))

    @property
    def requires_grad(self) -> bool:
        """Setting it on a parameter's stand-in also sets it on the parameter."""
        return own_requires_grad.__get__(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._take_requires_grad(value)
        if self._gradient is not None:
            operations.assign("requires_grad =", self, value)

    def requires_grad_(self, requires_grad: bool = True) -> RemoteTensor:
        """Set `requires_grad`, and return this tensor.

        Args:
            requires_grad: The new value.

        Returns:
            This tensor.
        """
        self.requires_grad = requires_grad
        return self

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Have a hook called with the gradient, which then comes here as an ordinary tensor.

        Args:
            hook: As for any tensor.

        Returns:
            A handle that removes it.
        """
        # A call whose used results do not depend on this parameter gives it None.
        return super().register_hook(lambda it: None if it is None else hook(it))

    def data_ptr(self) -> NoReturn:
        """Refuse, since code that reads raw memory would find none.

        Raises:
            MpirpcError: Always.
        """
        raise MpirpcError(
            "a RemoteTensor has no memory on this rank. For its value, use copy.deepcopy, or the "
            "module's state_dict()."
        )

    untyped_storage = data_ptr

    def tolist(self) -> Any:
        """Return the values as nested lists."""
        return self._value().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """Return a copy of the values. It is read-only, since no write to it would reach the owner.

        Args:
            force: As for any tensor.
        """
        array = self._value().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.handle.rref is not None and not is_alive(self.handle.rref):
            return f"RemoteTensor(shape={self.form.shape}, of an RPC that has ended)"
        value = self._value().requires_grad_(self.requires_grad)
        return f"RemoteTensor on {self.handle.made().owner_name()}:\n{value!r}"

    def __format__(self, spec: str) -> str:
        return format(self._value(), spec) if spec or not self.dim() else repr(self)

    def _copy_here(self) -> torch.Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(self._value(), self.requires_grad)
        return self._value().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._copy_here()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Over RPC, a parameter stays the same parameter. Anything else goes as its value."""
        if not is_encoding():
            return self._copy_here().__reduce_ex__(protocol)
        if self._parameter_id is None:
            return _same, (_Fetch.apply(self),)
        facts = self.form, self._gradient is not None, self.requires_grad, self._table_chunk
        return stand_in_for, (Member(self.handle.made(), self._parameter_id[1], *facts), False)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: RemoteTensor) -> torch.Tensor:
        return tensor._value()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0]


def _same(value: Any) -> Any:
    return value


@unserializable_hook
def _hand_over_gradient(parameter: RemoteTensor) -> None:
    """The stand-in itself was used in a graph here, and autograd has given it a gradient."""
    if running.backward_pass is None and (gradient := own_grad.__get__(parameter)) is not None:
        own_grad.__set__(parameter, None)
        gradients.add(parameter, gradient)


_torch_private.allow_in_foreach(RemoteTensor)
