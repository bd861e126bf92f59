"""Stops `torch.autograd.grad` from giving half a gradient where a graph has left this rank.

Some nodes stand for a part of the graph that a local backward pass cannot follow, and raise when
they are run. But a pass that is given `inputs` runs only the nodes on the way to those, and the way
from such a node to them leads through another rank. The engine would skip the node, and return the
gradient of the other paths alone. So while such nodes exist, these passes are checked first.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from mpirpc.rpc._torch_private import before_partial_passes

# Is given a pass's `inputs`, and raises if the node may hide a path to one of them.
Check = Callable[[Sequence[Any]], object]

_checks: weakref.WeakKeyDictionary[Any, Check] = weakref.WeakKeyDictionary()


def guard(node: Any, check: Check) -> None:
    """`node` is that of a custom autograd.Function. `check` must not refer to it."""
    _install()
    _checks[node] = check


def nodes_behind(starts: Iterable[Any]) -> Iterator[Any]:
    """Yield these nodes, and each that a backward pass could reach from them, once."""
    nodes, seen = [*starts], {None}
    for node in nodes:
        if node not in seen:
            seen.add(node)
            yield node
            nodes += [following for following, _ in node.next_functions]


def _check(roots: Sequence[Any], inputs: Sequence[Any]) -> None:
    if _checks:
        starts = (it.grad_fn if isinstance(it, torch.Tensor) else it.node for it in roots)
        for node in nodes_behind(starts):
            if isinstance(node, torch.autograd.function.FunctionCtx) and node in _checks:
                _checks[node](inputs)


@functools.cache
def _install() -> None:
    before_partial_passes(_check)
