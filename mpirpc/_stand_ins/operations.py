"""Runs one of torch's operators on arguments that include stand-ins.

    the operator                        it runs             its results
    writes a stand-in                   on that one's owner
    reads stand-ins of one owner        there               stand-ins, but scalars come here
    reads local tensors or other        on the largest      come here
      owners' stand-ins too               one's owner
    writes only local tensors           here                are here
    draws random numbers                here                are here, as the caller's generator gave
    them works on lists, as `_foreach` ones  once for each owner

Whatever is not where the operator runs is fetched first. That is slow and right.

Inside a batch, an operation can wait only if the forms of its results are known. Those are
remembered from the first time that the owner ran the same operator on the same forms, so this file
needs no rules for shapes.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from mpirpc._stand_ins import batches, owner
from mpirpc._stand_ins._torch_private import Signature, new_wrapper, signature_of
from mpirpc._stand_ins.batches import Handle
from mpirpc._stand_ins.owner import Form, Kept, Operation, Question
from mpirpc.errors import MpirpcError

_LIST_OPERATORS = ("_foreach_", "_fused_", "_amp_foreach_")
_MOST_REMEMBERED = 8192
_aten = torch.ops.aten
# Local indices do not bring these results here. A KV cache is reordered by them, at every token.
_SELECTIONS = (_aten.index_select.default, _aten.index.Tensor)

_forms: dict[Hashable, Form | list[Form]] = {}  # of the results, by the operator and its arguments


class StandIn(torch.Tensor):
    """What this file needs of `RemoteTensor`, which is its only subclass."""

    handle: Handle
    form: Form

    @classmethod
    def _of(cls, handle: Handle, form: Form) -> Any:
        made = new_wrapper(cls, *form)
        made.handle, made.form = handle, form
        return made


class _Operator(NamedTuple):
    name: str
    signature: Signature
    is_on_lists: bool
    is_random: bool
    has_fixed_forms: bool  # its arguments' forms and whole numbers decide those of its results


@functools.cache
def _operator(op: Any) -> _Operator:
    signature, (namespace, base, _) = signature_of(op), str(op).split(".")
    if (torch.Tag.inplace_view in op.tags and base != "detach_") or "c10d" in namespace:
        raise MpirpcError(f"{op} cannot run on a RemoteTensor. Run it on the tensor's owner.")
    is_on_lists = base.startswith(_LIST_OPERATORS) and signature.takes_list
    is_copy = base.endswith("_like") or base in ("clone", "_to_copy")
    is_fixed = is_on_lists or is_copy or signature.is_view or torch.Tag.pointwise in op.tags
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return _Operator(str(op), signature, is_on_lists, is_random, is_fixed)


def _tensors_in(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    return [_mapped(function, each) for each in value] if isinstance(value, list | tuple) else value


def fetch(tensors: Sequence[StandIn]) -> list[torch.Tensor]:
    """Return the stand-ins' values, as constants."""
    for rank in {each.handle.owner for each in tensors}:
        batches.send_waiting(rank)
    calls = [(each.handle.owner, (each.handle.made(),)) for each in tensors]
    return [value.cpu() for value in batches.own_calls(owner.value_of, calls)]


def dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    operator = _operator(op)
    # A parameter can be given other data, which a detached tensor must not follow.
    if op is _aten.detach.default and not _is_member(args[0].handle):
        return type(args[0])._of(args[0].handle, args[0].form)
    if operator.is_on_lists and len(groups := _groups_in(args[0])) > 1:
        return _run_by_group(op, args, kwargs, groups)
    tensors = _tensors_in((*args, *kwargs.values()))
    remote = [each for each in tensors if isinstance(each, StandIn)]
    written = _tensors_in(operator.signature.written(args, kwargs))
    targets = [each for each in written if isinstance(each, StandIn)]
    device = kwargs.get("device")
    leaves_cpu = device is not None and torch.device(device).type != "cpu"
    is_spread = len(targets) > 1 and len({each.handle.owner for each in targets}) > 1
    if operator.is_random or leaves_cpu or is_spread or (written and not targets):
        return _run_here(op, args, kwargs, remote, targets)
    if kwargs and not all(map(torch.numel, targets)) and any(map(torch.numel, tensors)):
        raise MpirpcError(f"{op} cannot resize a RemoteTensor that is given as `out`")
    home = (targets[0] if targets else max(remote, key=torch.numel)).handle.owner
    others = [each for each in remote if each.handle.owner != home]
    values = dict(zip(map(id, others), fetch(others), strict=True)) if others else {}
    if targets:
        return _run_on_owner(operator, args, kwargs, values, written, by_value=False)
    is_mixed = bool(others) or any(it.dim() for it in tensors if not isinstance(it, StandIn))
    is_mixed &= not (op in _SELECTIONS and tensors[0] is remote[0])
    return _run_on_owner(operator, args, kwargs, values, written, by_value=is_mixed)


def _is_member(handle: Handle) -> bool:
    return handle.root is not None and handle.root is handle.rref


def _groups_in(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    groups = defaultdict(list)
    for at, tensor in enumerate(tensors):
        groups[tensor.handle.owner if isinstance(tensor, StandIn) else None].append(at)
    return [*groups.values()]


def _run_by_group(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], groups: list[list[int]]
) -> Any:
    count = len(args[0])
    results: dict[int, Any] = {}

    def part_of(value: Any, group: list[int]) -> Any:
        if isinstance(value, list | tuple) and len(value) == count:
            return [value[at] for at in group]
        has_scalars = op in (_aten._foreach_addcdiv_.Tensor, _aten._foreach_addcmul_.Tensor)
        return value[group] if has_scalars and isinstance(value, torch.Tensor) else value

    with batches.batched():
        for group in groups:
            parts = [part_of(each, group) for each in args]
            result = op(*parts, **{name: part_of(each, group) for name, each in kwargs.items()})
            results.update(zip(group, result or (), strict=False))
    return [results[at] for at in range(count)] if results else None


def _run_here(
    op: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    remote: list[StandIn],
    targets: list[StandIn],
) -> Any:
    values = dict(zip(map(id, remote), fetch(remote), strict=True))
    local = functools.partial(_mapped, lambda tensor: values.get(id(tensor), tensor))
    result = op(*local(args), **{name: local(each) for name, each in kwargs.items()})
    for target in targets:
        dispatch(_aten.copy_.default, (target, values[id(target)]), {})
    originals = {id(values[id(target)]): target for target in targets}
    restored = _mapped(lambda tensor: originals.get(id(tensor), tensor), result)
    return tuple(restored) if isinstance(result, tuple) else restored


def _run_on_owner(
    operator: _Operator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    fetched: dict[int, torch.Tensor],
    written: list[torch.Tensor],
    by_value: bool,
) -> Any:
    used: list[Any] = []
    sent: list[torch.Tensor] = []

    def encoded(tensor: torch.Tensor) -> Any:
        if isinstance(tensor, StandIn) and id(tensor) not in fetched:
            used.append(tensor)
            return (tensor.handle.key,)
        sent.append(tensor := fetched.get(id(tensor), tensor))
        # It may change while the operation waits.
        return tensor.detach().clone() if batches.is_batched() else tensor.detach()

    named = {name: _mapped(encoded, each) for name, each in kwargs.items()} if kwargs else {}
    sent_by_name, sent = sent, []
    listed = _mapped(encoded, args)
    sent += sent_by_name
    handles = [each.handle for each in used]
    operation: Operation = operator.name, listed, named, [each.key for each in handles], ()
    targets = [each.handle for each in written if isinstance(each, StandIn)]
    signature, kind = operator.signature, type(used[0])
    if len(targets) == len(written) > 0 and signature.returns_only_written:
        batches.submit(operation, handles, targets)
        return written[0] if signature.returns else None
    root = handles[0].root if signature.is_view else None
    key = None
    if operator.has_fixed_forms and not (written or by_value):
        key = operator.name, _key_of(args), _key_of([*kwargs.items()])
        if batches.is_batched() and (forms := _forms.get(key)) is not None:
            every = forms if type(forms) is list else [forms]
            made = [Handle(handles[0].owner, None, root) for _ in every]
            operation = *operation[:4], [each.key for each in made]
            batches.submit(operation, handles, made=made)
            results = [*map(kind._of, made, every)]
            return results if type(forms) is list else results[0]
    local = [at for at, each in enumerate(sent) if any(each is it for it in written)]
    question = Question(by_value, signature.is_view, local)
    answer, changed = batches.submit(operation, handles, targets, question=question)
    for at, value in zip(local, changed, strict=True):
        sent[at].copy_(value)
    if key is not None:
        _remember(key, answer)
    device = next((each.device for each in sent if each.dim()), "cpu")

    def decoded(value: Any) -> Any:
        if type(value) is Kept:
            return kind._of(Handle(handles[0].owner, value.rref, root), value.form)
        if type(value) is tuple:
            return next(each for each in used if each.handle.key == value[0])
        if type(value) is list:
            return [*map(decoded, value)]
        return value.to(device) if isinstance(value, torch.Tensor) else value

    result = decoded(answer)
    return tuple(result) if signature.returns > 1 else result


def _key_of(value: Any) -> Any:
    if isinstance(value, StandIn):
        return value.form
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape
    if isinstance(value, list | tuple):
        return (*map(_key_of, value),)
    return type(value), None if isinstance(value, float | complex) else value


def _remember(key: Hashable, answer: Any) -> None:
    if len(_forms) >= _MOST_REMEMBERED:
        _forms.clear()
    if type(answer) is Kept:
        _forms[key] = answer.form
    elif type(answer) is list and all(type(each) is Kept for each in answer):
        _forms[key] = [each.form for each in answer]


def assign(name: str, target: StandIn, value: Any, writes: bool = False) -> None:
    """Run one of the owner's assignments, such as "grad =", on the real tensor."""
    handles = [target.handle]
    if isinstance(value, StandIn) and value.handle.owner == target.handle.owner:
        handles.append(value.handle)
        value = (value.handle.key,)
    elif isinstance(value, StandIn):
        [value] = fetch([value])
    elif isinstance(value, torch.Tensor):
        value = value.detach().clone() if batches.is_batched() else value.detach()
    operation: Operation = name, [(handles[0].key,), value], {}, [it.key for it in handles], ()
    batches.submit(operation, handles, handles[:writes])
