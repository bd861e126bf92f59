"""What the operations on stand-ins run on the worker that has the real tensors."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mpirpc import RRef
from mpirpc._parameters.updates import ModuleLock, stepping, updating
from mpirpc._state.in_use import count_of_writes
from mpirpc.autograd.internal import grad_lock
from mpirpc.errors import MpirpcError


class Form(NamedTuple):
    """All that a stand-in knows of its tensor without asking."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


def form_of(tensor: torch.Tensor) -> Form:
    if torch.nn.parameter.is_lazy(tensor):
        return Form((0,), (1,), 0, tensor.dtype)
    if tensor.layout is not torch.strided or tensor.is_nested:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return Form((*tensor.shape,), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)


class Kept(NamedTuple):
    """A tensor that stays on its owner."""

    rref: RRef[torch.Tensor]
    form: Form


def keep(tensor: torch.Tensor) -> Kept:
    return Kept(RRef(tensor), form_of(tensor))


class Operation(NamedTuple):
    """An operator's arguments never hold a tuple. So `(key,)` stands for the tensor of that key."""

    name: str  # such as "aten.add_.Tensor", or a key of `_ASSIGNMENTS`
    args: Sequence[Any]
    kwargs: dict[str, Any]
    used: Sequence[int]  # the keys in those
    made: Sequence[int] = ()  # the keys for its results, if the caller knew their forms


class Question(NamedTuple):
    """What the caller wants to know of a batch's last operation."""

    by_value: bool  # send its results, and keep none
    is_view: bool  # keep even a scalar, through which the caller may write
    written: Sequence[int]  # the positions, among the local tensors, of those to send back


class Batch(NamedTuple):
    operations: list[Operation]
    inputs: dict[int, RRef[torch.Tensor]]  # by key
    survivors: list[int]  # the keys of the results that the caller still has stand-ins for
    written: list[RRef[torch.Tensor]]  # the parameters and buffers whose memory it changes
    question: Question | None


class Turn:
    """Keeps forward passes away from some parameters until `end`, or until it is dropped."""

    def __init__(self, parameters: Sequence[RRef[torch.Tensor]]) -> None:
        lock = ModuleLock([rref.local_value() for rref in parameters], is_load=True)
        lock.__enter__()
        self.end = weakref.finalize(self, lock.__exit__)


def begin_turn(parameters: Sequence[RRef[torch.Tensor]]) -> RRef[Turn]:
    return RRef(Turn(parameters))


def end_turn(turn: RRef[Turn]) -> None:
    turn.local_value().end()


def _on_device_of(tensor: torch.Tensor, value: torch.Tensor | None) -> torch.Tensor | None:
    return None if value is None else value.to(tensor.device)


def _set_gradient(tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
    tensor.grad = _on_device_of(tensor, gradient)


def _add_gradient(tensor: torch.Tensor, gradient: torch.Tensor) -> None:
    gradient, held = gradient.to(tensor.device), tensor.grad
    if held is None:
        is_dense = gradient.layout is torch.strided
        tensor.grad = torch.empty_like(tensor).copy_(gradient) if is_dense else gradient
    elif held.is_sparse and not gradient.is_sparse:
        tensor.grad = gradient + held
    else:
        held += gradient


_ASSIGNMENTS: dict[str, Callable[..., object]] = {
    "grad =": _set_gradient,
    "grad +=": _add_gradient,
    "data =": lambda tensor, value: setattr(tensor, "data", _on_device_of(tensor, value)),
    "requires_grad =": lambda tensor, value: setattr(tensor, "requires_grad", value),
}


@functools.cache
def _function_named(name: str) -> Any:
    return _ASSIGNMENTS.get(name) or functools.reduce(getattr, name.split("."), torch.ops)


def run(batch: Batch, has_turn: bool) -> tuple[list[RRef[torch.Tensor]], Any]:
    """Run a batch. Return an RRef to each survivor, and the answer to its question."""
    tensors = {key: rref.local_value() for key, rref in batch.inputs.items()}
    written = [rref.local_value() for rref in batch.written]
    lock: Any = (updating if has_turn else stepping)(written) if written else grad_lock
    with lock, torch.no_grad():
        answer = _run_all(batch, tensors)
    return [RRef(tensors[key]) for key in batch.survivors], answer


def _run_all(batch: Batch, tensors: dict[int, torch.Tensor]) -> Any:
    # A step's temporaries can be several times the model, so each is freed after its last use.
    last_uses = {key: at for at, each in enumerate(batch.operations) for key in each.used}
    last_uses.update(dict.fromkeys(batch.survivors, -1))
    for at, operation in enumerate(batch.operations):
        sent: list[torch.Tensor] = []
        device = tensors[operation.used[0]].device
        args = [_resolved(each, tensors, device, sent) for each in operation.args]
        kwargs = {k: _resolved(each, tensors, device, sent) for k, each in operation.kwargs.items()}
        try:
            result = _function_named(operation.name)(*args, **kwargs)
        except Exception as error:
            raise _named(error, operation.name) from error
        if operation.made:
            results = result if isinstance(result, list | tuple) else [result]
            tensors.update(zip(operation.made, results, strict=True))
        if batch.question is not None and at == len(batch.operations) - 1:
            inputs = {id(tensors[key]): key for key in operation.used}
            changed = [sent[position] for position in batch.question.written]
            return _described(result, batch.question, inputs), changed
        for key in (*operation.used, *operation.made):
            if last_uses.get(key, at) == at:
                tensors.pop(key, None)
    return None


def _resolved(
    value: Any, tensors: dict[int, torch.Tensor], device: torch.device, sent: list[torch.Tensor]
) -> Any:
    """The tensors that came by value are moved to the device, and added to `sent`."""
    if (kind := type(value)) is tuple:
        return tensors[value[0]]
    if kind is list:
        return [_resolved(each, tensors, device, sent) for each in value]
    if kind is torch.device and value.type == "cpu":  # which is what every stand-in claims
        return device
    if isinstance(value, torch.Tensor):
        sent.append(value := value.to(device))
    return value


def _described(result: Any, question: Question, inputs: dict[int, int]) -> Any:
    """Return a result with `Kept` for each tensor that stays, and `(key,)` for each input."""
    if isinstance(result, list | tuple):
        return [_described(each, question, inputs) for each in result]
    if not isinstance(result, torch.Tensor):
        return result
    if id(result) in inputs and not (question.by_value or question.is_view):
        return (inputs[id(result)],)
    is_small = not (result.dim() or question.is_view)  # such as a norm, which will meet others
    if question.by_value or is_small or result.layout is not torch.strided:
        return result.detach()
    return keep(result)


def _named(error: Exception, name: str) -> Exception:
    text = f"{name} failed on the owner of a RemoteTensor: {error}"
    with contextlib.suppress(Exception):
        return type(error)(text)
    return MpirpcError(text)


def value_of(rref: RRef[torch.Tensor]) -> torch.Tensor:
    return rref.local_value().detach()


Stamp = tuple[int, int]  # a gradient's `id`, and if it is sparse its count of writes


def gradients(
    parameters: Sequence[RRef[torch.Tensor]], known: Sequence[Stamp | None]
) -> dict[int, tuple[Stamp, Kept, torch.Tensor | None] | None]:
    """Return, by position, each `.grad` that has changed. A sparse one comes by value too."""
    changes: dict[int, Any] = {}
    with grad_lock:
        for at, rref in enumerate(parameters):
            if (gradient := rref.local_value().grad) is None:
                if known[at] is not None:
                    changes[at] = None
                continue
            is_dense = gradient.layout is torch.strided
            stamp = id(gradient), 0 if is_dense else count_of_writes(gradient)
            if stamp != known[at]:
                changes[at] = stamp, keep(gradient), None if is_dense else gradient.detach()
    return changes
