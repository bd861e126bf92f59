"""Keeps a stand-in's `.grad` in line with the real parameter's.

The real `.grad` is the only one. A backward pass fills it on the owner, from whichever rank and by
whichever call. Asking the owner at every read would cost a loop over parameters a round trip for
each. So one call brings the changes to all the stand-ins of an owner. Those hold until this rank
makes some other call, or until a millisecond has passed with no read, which ends such a loop.

A dense gradient is shown as a stand-in. torch's optimizers take a sparse one apart in ways that no
subclass can follow, so that comes by value, and goes back if it is changed in place.

`_lock` guards the tables.
"""

from __future__ import annotations

import marshal
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from mpirpc._memory.views import DTYPES
from mpirpc._stand_ins import batches, operations, owner
from mpirpc._stand_ins.batches import Handle
from mpirpc._stand_ins.operations import StandIn
from mpirpc._state.in_use import count_of_writes
from mpirpc.rpc.internal import is_alive

_LOOP_SECONDS = 0.001


class Gradient:
    """What this rank last heard of one parameter's `.grad`."""

    def __init__(self) -> None:
        self.value: torch.Tensor | None = None
        self.stamp: owner.Stamp | None = None
        self.writes = 0  # of a sparse `value`, as the owner has it
        self.kept: object = None  # keeps the real tensor alive, so that its `id` is not used again


_lock = threading.RLock()
_parameters: dict[int, weakref.WeakValueDictionary[int, Any]]  # by owner, and then by key
_parameters = defaultdict(weakref.WeakValueDictionary)
_sparse: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_heard: dict[int, tuple[int, float]] = {}  # by owner: `batches.epoch` then, and the latest read


class _Clearing(threading.local):
    """Inside torch's own `zero_grad(set_to_none=True)`, which drops each gradient that it finds."""

    is_on = False


clearing = _Clearing()


class _Stepping(threading.local):
    """During an optimizer's step, which must not pay for its owners' other parameters."""

    def __init__(self) -> None:
        self.parameters: dict[int, dict[int, Any]] = {}  # by owner, and then by key
        self.heard: dict[int, int] = {}  # by owner: `batches.epoch` when it was asked of those


_stepping = _Stepping()


def ask_only_of(parameters: Iterable[Any]) -> None:
    """Until this is called again, this thread's reads of these gradients ask about no others."""
    owned: dict[int, dict[int, Any]] = defaultdict(dict)
    for each in parameters:
        if each._gradient is not None:
            owned[each.handle.owner][each.handle.key] = each
    _stepping.parameters, _stepping.heard = dict(owned), {}


def watch(parameter: Any) -> None:
    with _lock:
        parameter._gradient = Gradient()
        _parameters[parameter.handle.owner][parameter.handle.key] = parameter
        forget(parameter.handle.owner)


def forget(rank: int | None = None) -> None:
    """Have the next read ask this owner again, or any owner."""
    _stepping.heard.clear()
    if rank is None:
        _heard.clear()
    else:
        _heard.pop(rank, None)


def prolong() -> None:
    """An operation has just run. The time that it took is no gap between two reads."""
    for rank, (epoch, _) in list(_heard.items()):
        _heard[rank] = epoch, time.monotonic()


def end_idle_loops() -> None:
    now = time.monotonic()
    for rank, (_, read_at) in list(_heard.items()):
        if now - read_at > _LOOP_SECONDS and not batches.is_batched():
            forget(rank)


def get(parameter: Any) -> torch.Tensor | None:
    if clearing.is_on:  # claim that there is one, which saves asking the owner
        return parameter
    end_idle_loops()
    rank, epoch = parameter.handle.owner, batches.epoch
    if parameter.handle.key in (stepped := _stepping.parameters.get(rank, {})):
        if _stepping.heard.get(rank) != epoch:
            _ask(rank, stepped)
            _stepping.heard[rank] = epoch
        return parameter._gradient.value
    if _heard.get(rank, (-1,))[0] != epoch:
        _ask(rank, _parameters[rank])
    _heard[rank] = epoch, 0.0
    prolong()
    return parameter._gradient.value


def _ask(rank: int, among: Mapping[int, Any]) -> None:
    if torch.is_inference_mode_enabled():  # the stand-ins are kept, and may be written later
        with torch.inference_mode(False):
            return _ask(rank, among)
    _send_changed_sparse()
    batches.send_waiting(rank)
    with _lock:
        parameters = [it for it in among.values() if is_alive(it.handle.rref)]
    known = marshal.dumps([it._gradient.stamp for it in parameters])
    rrefs = [it.handle.rref for it in parameters]
    [(changes, *rest)] = batches.own_calls(owner.gradients, [(rank, (known, rrefs))])
    handles = iter(rest)
    for at, stamp, form in marshal.loads(changes):
        parameter = parameters[at]
        parameter._gradient = gradient = Gradient()
        if stamp is not None:
            shape, strides, offset, dtype, is_dense = form
            gradient.stamp, gradient.kept = stamp, (rref := next(handles))
            if is_dense:
                form = owner.Form(shape, strides, offset, DTYPES[dtype])
                gradient.value = type(parameter)._of(Handle(rank, rref), form)
            else:
                gradient.value = sparse = next(handles)
                gradient.writes, _sparse[parameter.handle.key] = count_of_writes(sparse), parameter
    return None


def put(parameter: Any, value: torch.Tensor | None) -> None:
    if value is not None and value is parameter._gradient.value and isinstance(value, StandIn):
        return  # as after `parameter.grad *= 2`
    operations.assign("grad =", parameter, value)
    parameter._gradient = Gradient()
    if value is not None:
        forget(parameter.handle.owner)


def add(parameter: Any, value: torch.Tensor) -> None:
    _send_changed_sparse()
    operations.assign("grad +=", parameter, value)
    forget(parameter.handle.owner)


def _send_changed_sparse() -> None:
    for parameter in list(_sparse.values()) if _sparse else ():
        gradient = parameter._gradient
        is_held = gradient.value is not None and not isinstance(gradient.value, StandIn)
        if not (is_held and is_alive(parameter.handle.rref)):
            _sparse.pop(parameter.handle.key, None)
        elif (writes := count_of_writes(gradient.value)) != gradient.writes:
            gradient.writes = writes
            operations.assign("grad =", parameter, gradient.value)


batches.before_other_calls.append(_send_changed_sparse)
