"""What a backward pass and an optimizer do with tensors that have moved between ranks.

A backward pass here never communicates, since nothing says that the other ranks run one too. So
`full_tensor` gives each shard its slice of this rank's gradient, as a DTensor's does. Where the
gradient would have to travel, the pass raises.

Shards that are copied from leaves are new leaves, so that they can be trained. But an optimizer
that still has the originals would then step nothing, and say nothing. So its step raises.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from mpirpc._memory.kinds import count_of_writes
from mpirpc.errors import MpirpcError
from mpirpc.sharding._boxes import Box
from mpirpc.sharding._moving import Part

_ANCHOR = torch.empty(0, requires_grad=True, device="cpu")  # for a rank that has no input

_copied = WeakIdKeyDictionary()  # for each original leaf, its `Copies` and the `.grad` it had then


class _Moved(torch.autograd.Function):
    """Gives some tensors a node, in place. They come in a list, so that they are not its inputs."""

    @staticmethod
    def forward(ctx: Any, outputs: list[torch.Tensor], backward: Any, *_: torch.Tensor) -> Any:
        ctx.compute = backward
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, None, None, *ctx.compute(*gradients)


def _attach(
    outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], backward: Callable[..., Any]
) -> None:
    if outputs and torch.is_grad_enabled():
        outputs = [each.requires_grad_(False) if each.is_leaf else each for each in outputs]
        _Moved.apply(outputs, backward, _ANCHOR, *inputs)


def slice_back(whole: torch.Tensor, parts: Sequence[Part]) -> None:
    """Have a backward pass give each of these parts its slice of the gradient of `whole`."""
    outer, places = Box.whole(whole.shape), [(box, tensor.device) for box, tensor in parts]

    def slices(gradient: torch.Tensor) -> list[torch.Tensor]:
        return [box.view(gradient, outer).to(device, copy=True) for box, device in places]

    _attach([whole], [tensor for _, tensor in parts], slices)


def refuse_backward(
    operation: str, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> None:
    """Have a backward pass raise if it reaches these results of an operation."""

    def refuse(*_: object) -> NoReturn:
        raise MpirpcError(
            f"a backward pass cannot follow {operation}. Of a sharded tensor's calls, only "
            "full_tensor and to_dtensor pass gradients back. If none is needed there, call "
            f"{operation} under torch.no_grad()."
        )

    _attach(outputs, inputs, refuse)


class Copies:
    """The shards that have taken the place of some leaves."""

    def __init__(self, operation: str, originals: Sequence[torch.Tensor]) -> None:
        self.operation = operation
        self.shards: list[weakref.ref[torch.Tensor]] = []
        self.originals: list[weakref.ref[torch.Tensor]] = []
        self.have_gradient = False
        for leaf in originals:
            if leaf.requires_grad and leaf.is_leaf:
                _watch_optimizers()
                self.originals.append(weakref.ref(leaf))
                grad = leaf.grad
                _copied[leaf] = (
                    self,
                    grad is not None and (weakref.ref(grad), count_of_writes(grad)),
                )

    def __reduce__(self) -> Any:
        return Copies, (self.operation, ())  # a copy of a sharded tensor replaces nothing


def follow(history: Sequence[Copies], shards: Sequence[torch.Tensor]) -> list[Copies]:
    """These are now the shards of each of `history`. Return those whose originals still live."""
    history = [it for it in history if any(leaf() is not None for leaf in it.originals)]

    @unserializable_hook
    def note(_: object) -> None:
        for copies in history:
            copies.have_gradient = True

    for copies in history:
        copies.shards = [*map(weakref.ref, shards)]
    for shard in shards if history else ():
        if shard.requires_grad:
            shard.register_hook(note)
    return history


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_step)


def _check_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or not _copied:
        return
    leaves = {id(leaf): leaf for group in optimizer.param_groups for leaf in group["params"]}
    for original, (copies, old) in list(_copied.items()):
        if id(original) not in leaves or any(id(shard()) in leaves for shard in copies.shards):
            continue
        grad = original.grad
        is_old = grad is not None and bool(old) and grad is old[0]()
        # `reshard` has dropped the original, so a gradient from before it would be stepped in vain.
        is_late = is_old and copies.operation == "reshard" and count_of_writes(grad) == old[1]
        if is_late or (copies.have_gradient and (grad is None or is_old)):
            raise MpirpcError(
                f"this {type(optimizer).__name__} has a tensor of shape {list(original.shape)} "
                f"that {copies.operation} has replaced by new shards, which its step would not "
                f"change. Build the optimizer after {copies.operation}, on the tensors of "
                "local_shards()."
            )
