"""What the operations on stand-ins run on the worker that has the real tensors."""

from __future__ import annotations

import contextlib
import functools
import marshal
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from mpirpc import RRef
from mpirpc._memory.views import dtype_name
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


# A plain tuple, since `marshal` writes no other. Its items are:
# - the operator's name, such as "aten.add_.Tensor", or a key of `_ASSIGNMENTS`;
# - its args and its kwargs, which never hold a tuple, so `(key,)` stands for that key's tensor;
# - the keys in those;
# - the keys for its results, if the caller knew their forms.
Operation = tuple[str, Sequence[Any], dict[str, Any], Sequence[int], Sequence[int]]


class Question(NamedTuple):
    """What the caller wants to know of a batch's last operation."""

    by_value: bool  # send its results, and keep none
    is_view: bool  # keep even a scalar, through which the caller may write
    written: Sequence[int]  # the positions, among the local tensors, of those to send back


# A plain tuple too. Its items are:
# - the operations;
# - the keys of the first RRefs that come with it;
# - the positions, among those RRefs, of the parameters and buffers whose memory it changes;
# - the keys of the results that the caller still has stand-ins for.
Batch = tuple[list[Operation], list[int], list[int], list[int]]


def packed(batch: Batch) -> bytes | Batch:
    """Return a batch as bytes if it has only numbers and strings, which spares the pickler."""
    try:
        return marshal.dumps(batch)
    except ValueError:
        return batch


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


def run(
    batch: bytes | Batch, rrefs: list[RRef[torch.Tensor]], question: Question | None, has_turn: bool
) -> tuple[list[RRef[torch.Tensor]], Any] | None:
    """Run a batch. Return an RRef to each surviving result and the answer, if there are any."""
    operations, keys, written, survivors = (
        marshal.loads(batch) if isinstance(batch, bytes) else batch
    )
    values = [*map(RRef.local_value, rrefs)]
    tensors, targets = dict(zip(keys, values, strict=False)), [*map(values.__getitem__, written)]
    lock: Any = (updating if has_turn else stepping)(targets) if targets else grad_lock
    with lock, torch.no_grad():
        answer = _run_all(operations, tensors, survivors, question)
    return ([RRef(tensors[key]) for key in survivors], answer) if survivors or question else None


def _run_all(
    operations: list[Operation],
    tensors: dict[int, torch.Tensor],
    survivors: list[int],
    question: Question | None,
) -> Any:
    # A step's temporaries can be several times the model, so each is freed after its last use.
    last_uses = {key: at for at, (_, _, _, used, _) in enumerate(operations) for key in used}
    last_uses.update(dict.fromkeys(survivors, -1))
    for at, (name, args, kwargs, used, made) in enumerate(operations):
        sent: list[torch.Tensor] = []
        device = tensors[used[0]].device
        args = _resolved(args, tensors, device, sent)
        if kwargs:
            kwargs = dict(
                zip(kwargs, _resolved(kwargs.values(), tensors, device, sent), strict=True)
            )
        try:
            result = _function_named(name)(*args, **kwargs)
        except Exception as error:
            raise _named(error, name) from error
        if made:
            results = result if isinstance(result, list | tuple) else [result]
            tensors.update(zip(made, results, strict=True))
        if question is not None and at == len(operations) - 1:
            inputs = {id(tensors[key]): key for key in used}
            changed = [sent[position] for position in question.written]
            return _described(result, question, inputs), changed
        for key in (*used, *made):
            if last_uses.get(key, at) == at:
                tensors.pop(key, None)
    return None


def _resolved(
    values: Iterable[Any],
    tensors: dict[int, torch.Tensor],
    device: torch.device,
    sent: list[torch.Tensor],
) -> list[Any]:
    """The tensors that came by value are moved to the device, and added to `sent`."""
    found = []
    for value in values:
        if (kind := type(value)) is tuple:
            value = tensors[value[0]]
        elif kind is list:
            value = _resolved(value, tensors, device, sent)
        elif kind is torch.device and value.type == "cpu":  # which is what every stand-in claims
            value = device
        elif isinstance(value, torch.Tensor):
            sent.append(value := value.to(device))
        found.append(value)
    return found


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


def gradients(known: bytes, parameters: list[RRef[torch.Tensor]]) -> list[Any]:
    """Report each `.grad` that has changed. `known` is a list of stamps or Nones, by `marshal`.

    The answer begins with a list, also by `marshal`, that has each such position and its new stamp
    and form, or two Nones. Then follow, for each that is not None, an RRef to it and, if it is
    sparse, its value. In this shape a dense one needs no pickler.
    """
    stamps = marshal.loads(known)
    changes: list[Any] = []
    handles: list[object] = []
    with grad_lock:
        for at, rref in enumerate(parameters):
            if (gradient := rref.local_value().grad) is None:
                if stamps[at] is not None:
                    changes.append((at, None, None))
                continue
            is_dense = gradient.layout is torch.strided
            stamp = id(gradient), 0 if is_dense else count_of_writes(gradient)
            if stamp != stamps[at]:
                *layout, dtype = form_of(gradient)
                changes.append((at, stamp, (*layout, dtype_name(dtype), is_dense)))
                handles += [RRef(gradient)] if is_dense else [RRef(gradient), gradient.detach()]
    return [marshal.dumps(changes), *handles]
