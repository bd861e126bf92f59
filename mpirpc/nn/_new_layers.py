"""Sends a layer that the program has put inside a RemoteModule to the module's owner.

`block.query = LoRA(block.query)` makes a new layer here, around a shadow. The owner gets a copy of
it, around the real layer. The program may still hold the new layer and its parameters, and an
optimizer may have them too. So those same objects become the copy's shadow and stand-ins.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from mpirpc import RRef
from mpirpc._stand_ins.tensor import Member, describe, stand_in_for
from mpirpc._state import remote
from mpirpc.errors import MpirpcError
from mpirpc.nn._torch_private import CHILDREN, TENSOR_TABLES

Children = dict[str, Any]


class Parcel:
    """The new layers for one owner. `behind` gives the RRef of a shadow's layer, or None."""

    def __init__(self, rank: int, behind: Callable[[Module], RRef[Module] | None]) -> None:
        self._rank, self._behind = rank, behind
        self.layers: list[Module] = []
        self._copies: dict[int, Module] = {}  # by the layer's id, and in the same order
        self._tensors: dict[int, torch.Tensor] = {}

    def pack(self, children: Children) -> Children:
        """Return a layer's children, with an RRef in place of all that the owner already has."""
        return {name: self._layer(child) for name, child in children.items()}

    def contents(self) -> tuple[list[Module], list[torch.Tensor]]:
        return [*self._copies.values()], [*self._tensors.values()]

    def _layer(self, layer: Module | None) -> Any:
        if layer is None or remote.has_parts(layer):
            return layer
        if (rref := self._behind(layer)) is not None:
            return self._on_this_owner(rref)
        if id(layer) not in self._copies:
            self._copies[id(layer)] = copy = object.__new__(type(layer))
            self.layers.append(layer)
            own = vars(copy)
            own.update(vars(layer))
            for table in TENSOR_TABLES:
                own[table] = {name: self._tensor(it) for name, it in own[table].items()}
            own[CHILDREN] = self.pack(own[CHILDREN])
        return self._copies[id(layer)]

    def _tensor(self, tensor: Any) -> Any:
        if remote.is_stand_in(tensor):
            return self._on_this_owner(tensor.__remote_parameter__())
        if tensor is not None and id(tensor) not in self._tensors:
            try:  # a trial, since after the owner has changed it is too late to fail
                torch.utils.swap_tensors(tensor, spare := torch.empty(0))
                torch.utils.swap_tensors(tensor, spare)
            except RuntimeError as error:
                raise MpirpcError(
                    "a layer cannot be put inside a RemoteModule while a graph or a view uses one "
                    "of its tensors. Give it a copy.deepcopy of the layer."
                ) from error
            self._tensors[id(tensor)] = tensor
        return tensor

    def _on_this_owner(self, rref: RRef[Any]) -> RRef[Any]:
        if rref.owner().id != self._rank:
            raise MpirpcError(
                f"a layer or a weight that is on {rref.owner_name()} cannot be put inside a "
                "RemoteModule of another worker"
            )
        return rref

    def delivered(self, members: list[Member]) -> None:
        for tensor, member in zip(self._tensors.values(), members, strict=True):
            stand_in_for(member, becoming=tensor)


def install(
    changes: list[tuple[RRef[Module], Children]],
    layers: list[Module],
    tensors: list[torch.Tensor],
    device: str,
) -> tuple[list[int], list[Member]]:
    """On the owner: give layers their new children. Identify the new layers and tensors."""

    def resolved(table: Children) -> Children:
        return {k: it.local_value() if isinstance(it, RRef) else it for k, it in table.items()}

    for tensor in tensors:
        tensor.data = tensor.data.to(device)
    for own in map(vars, layers):
        own.update({table: resolved(own[table]) for table in (*TENSOR_TABLES, CHILDREN)})
    for rref, children in changes:
        vars(rref.local_value())[CHILDREN] = resolved(children)
    return [*map(id, layers)], [*map(describe, tensors)]
