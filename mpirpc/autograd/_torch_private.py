"""The private torch names that distributed autograd uses. Tests fail when torch changes one."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from mpirpc.rpc.internal import run_engine

AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


class EngineCall(NamedTuple):
    """What `backward()` or `torch.autograd.grad` gives the engine."""

    roots: tuple[Any, ...]
    gradients: tuple[Any, ...]
    retain_graph: bool
    creates_graph: bool
    inputs: tuple[Any, ...]
    accumulates: bool  # it is a `backward()`


def around_local_passes(wrapper: Callable[[Callable[[], Any], EngineCall], Any]) -> None:
    """Have `wrapper(run, call)` take the place of each `backward()` and `torch.autograd.grad`."""
    module: Any = torch.autograd
    run = module._engine_run_backward

    def wrapped(*arguments: Any, **options: Any) -> Any:
        call = EngineCall._make((*arguments[:5], options["accumulate_grad"]))
        return wrapper(functools.partial(run, *arguments, **options), call)

    module._engine_run_backward = wrapped


def priority(node: Any) -> int:
    """Return a node's priority. Of the nodes that are ready, the engine runs the highest first."""
    return node._sequence_nr()


def set_priority(node: Any, value: int) -> None:
    node._set_sequence_nr(value)


def ddp_parameters(node: Any) -> list[torch.Tensor]:
    """Return a DDP module's parameters if this node is that module's own, or else an empty list.

    DDP adds such a node to its outputs when, for example, it tolerates unused parameters.
    """
    module = getattr(node, "ddp_weakref", None)
    return [p for p in module().parameters() if p.requires_grad] if module and module() else []


def checkpointed_function(node: Any) -> Any:
    """Return the function that a reentrant activation checkpoint's node runs again, or None."""
    return getattr(node, "run_function", None)


def set_checkpointed_function(node: Any, function: Any) -> None:
    node.run_function = function


def runs_last(handle: RemovableHandle) -> bool:
    """Whether no Python hook of the same kind has been put on the node since this one."""
    return [*(handle.hooks_dict_ref() or ())][-1:] == [handle.id]


def other_hooks(leaf: torch.Tensor, removed: RemovableHandle) -> list[object]:
    """Return the Python hooks that run after a leaf's node, given a handle of a hook it once
    had."""
    of_node = (removed.hooks_dict_ref() or {}).values()
    return [*of_node, *(leaf._post_accumulate_grad_hooks or {}).values()]


def all_hooks(leaf: torch.Tensor, before: RemovableHandle, after: RemovableHandle) -> list[object]:
    """Return a leaf's Python hooks, given handles of a prehook and a hook that its node has had."""
    hooks: list[object] = []
    of_tensor = leaf._backward_hooks, leaf._post_accumulate_grad_hooks
    for table in (before.hooks_dict_ref(), after.hooks_dict_ref(), *of_tensor):
        if table:
            hooks += table.values()
    return hooks


def held_only_by(gradients: list[Any]) -> list[bool]:
    """Return, for each item, whether it is a tensor to which nothing but this list refers."""
    return [
        gradients[at] is not None
        and sys.getrefcount(gradients[at]) == 2
        and gradients[at]._use_count() == 1
        for at in range(len(gradients))
    ]


def holders(gradients: tuple[Any]) -> tuple[int, int] | None:
    """Return how many references a prehook's gradient has, in C++ and in Python."""
    return (
        None if gradients[0] is None else (gradients[0]._use_count(), sys.getrefcount(gradients[0]))
    )


@functools.cache
def fewest_holders() -> tuple[int, int] | None:
    """Return what `holders` gives for a gradient that nothing else refers to.

    That depends on the versions of Python and torch, so it is measured with a tiny backward pass.
    """
    found = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones((), device="cpu", requires_grad=True)
        root = 2 * leaf
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        node.register_prehook(lambda gradients: found.append(holders(gradients)))
        run_engine((root,), (torch.ones_like(root),), False)
    return found[0]


def wrap_clipping(wrap: Callable[[Any], Any]) -> None:
    """Wrap torch's functions that clip gradients, each of which takes the parameters first.

    A program may have imported `clip_grad_norm_` by name, so the function that it calls is wrapped.
    """
    inner: Any = torch.nn.utils.clip_grad
    inner._clip_grads_with_norm_ = wrap(inner._clip_grads_with_norm_)
    for name in ("clip_grad_value_", "clip_grads_with_norm_"):
        setattr(torch.nn.utils, name, wrap(getattr(torch.nn.utils, name)))
