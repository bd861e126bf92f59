"""The private torch names that stand-ins use. Tests fail when torch changes one."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

no_torch_function: Any = torch._C._disabled_torch_function_impl

# The attributes of a tensor as C++ has them, below the properties that a stand-in defines.
own_grad: Any = torch._C.TensorBase.grad
own_data: Any = torch._C.TensorBase.data
own_requires_grad: Any = torch._C.TensorBase.requires_grad


def new_wrapper(
    cls: type, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype
) -> Any:
    """Return a tensor of this class that has no memory."""
    make: Any = torch.Tensor._make_wrapper_subclass
    return make(cls, shape, strides, offset, dtype=dtype, device="cpu")


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, Parameter)` true, as `Parameter(tensor)` does for a subclass."""
    vars(tensor)["_is_param"] = True


def count_hooks(tensor: torch.Tensor) -> int:
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())


def allow_in_foreach(cls: type) -> None:
    """Let optimizers and clipping give whole lists of this class to the `_foreach` operators."""
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(name)._foreach_supported_types.append(cls)


class Signature(NamedTuple):
    """What an operator's schema says."""

    writes: list[tuple[int, str]]  # the position and the name of each argument that it writes
    returns: int
    returns_only_written: bool  # it returns nothing, or just the one argument that it writes
    is_view: bool
    takes_list: bool  # as its first argument

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        return [args[at] if at < len(args) else kwargs.get(name) for at, name in self.writes]


def signature_of(op: Any) -> Signature:
    arguments, returns = op._schema.arguments, op._schema.returns
    aliases = [each.alias_info for each in returns]
    writes = [
        (at, each.name)
        for at, each in enumerate(arguments)
        if each.alias_info is not None and each.alias_info.is_write
    ]
    is_in_place = len(writes) == len(aliases) == 1 and bool(aliases[0] and aliases[0].is_write)
    return Signature(
        writes=writes,
        returns=len(returns),
        returns_only_written=is_in_place or not returns,
        is_view=any(each is not None and not each.is_write for each in aliases),
        takes_list=bool(arguments) and isinstance(arguments[0].type, torch.ListType),
    )
