"""Reduces every kind of tensor to dense ones, which can travel as blocks of memory.

Each `reduce_` function returns what `__reduce__` would: one of the small functions at the end of
this file, and arguments whose tensors are simpler than the original. NotImplemented leaves a tensor
to torch's own pickling.
"""

from __future__ import annotations

import io
from typing import Any, NoReturn

import torch

from mpirpc.rpc._grad.call_graphs import stranded
from mpirpc.rpc._grad.constants import Contextless
from mpirpc.rpc._grad.contexts import Context, Linking
from mpirpc.rpc._grad.nodes import linked
from mpirpc.rpc._torch_private import coo_parts, is_symbolic_zero

_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)


def reduce_gradient(tensor: torch.Tensor, context: Linking) -> Any:
    """Reduce a tensor that requires grad: to a constant, a new leaf or the output of a Recv."""
    data = tensor.data  # `detach` would release the GIL
    data.__dict__.update(tensor.__dict__)
    linker, arguments = link_of(tensor, context)
    return linker, (data, *arguments)


def link_of(tensor: torch.Tensor, context: Linking) -> tuple[Any, tuple[Any, ...]]:
    """Return which of `LINKERS` the receiver must give the tensor's data to, and with what else."""
    if context is Contextless.CONSTANT:
        return _same, ()
    if context is Contextless.STRANDED and tensor.grad_fn is not None:
        return stranded, ()
    if not isinstance(context, Context) or context.ended:
        return _requiring_grad, ()
    return linked, (*context.record_send(tensor), None if tensor.is_cpu else str(tensor.device))


def reduce_unlinked(tensor: torch.Tensor) -> tuple[Any, Any]:
    """Reduce a tensor that requires grad to one that does not, or a Parameter to a new leaf."""
    if type(tensor) is torch.Tensor:
        return reduce_gradient(tensor, Contextless.CONSTANT)
    reduced: Any = reduce_subclass(tensor)
    if isinstance(tensor, torch.nn.Parameter):
        return reduce_parameter(tensor)
    if reduced is NotImplemented:
        return _same, (tensor.detach(),)
    make, (plain, *rest) = reduced
    return make, (plain.detach(), *rest)


def reduce_parameter(parameter: torch.Tensor) -> tuple[Any, Any]:
    """Reduce a Parameter as it reduces itself, but to just a function and its arguments."""
    reduced: Any = parameter.__reduce_ex__(5)
    if len(reduced) > 2 and reduced[2] is not None:
        return _built_with_state, reduced[:3]
    return reduced[:2]


def reduce_attributes(tensor: torch.Tensor) -> Any:
    return _with_state, (tensor.detach(), tensor.__dict__)


def reduce_layout(tensor: torch.Tensor) -> Any:
    """Reduce a tensor whose layout is what keeps it from being dense, such as a sparse one."""
    if tensor.is_meta or tensor.is_nested:
        return NotImplemented
    if tensor.is_quantized:
        return tensor.clone().__reduce_ex__(5)  # torch's own way sends the whole storage
    if tensor.is_sparse:
        return _coo, (*coo_parts(tensor), tuple(tensor.shape), tensor.is_coalesced())
    if tensor.layout in _ROWS:
        parts = (tensor.crow_indices(), tensor.col_indices(), tensor.values())
        return _compressed, (*parts, tuple(tensor.shape), tensor.layout)
    if tensor.layout in _COLUMNS:
        parts = (tensor.ccol_indices(), tensor.row_indices(), tensor.values())
        return _compressed, (*parts, tuple(tensor.shape), tensor.layout)
    if tensor.is_mkldnn:
        return torch.Tensor.to_mkldnn, (tensor.to_dense(),)
    if tensor.is_conj():
        return _conjugate, (tensor.conj(),)
    if tensor.is_neg():
        return _same, (tensor.resolve_neg(),)
    if is_symbolic_zero(tensor):
        return _same, (torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device),)
    raise ValueError(f"a tensor of shape {list(tensor.shape)} has had its storage freed")


def reduce_subclass(tensor: torch.Tensor) -> Any:
    """Reduce a subclass to a plain tensor, its class and its attributes.

    A subclass that wraps other tensors, or that pickles itself as Parameter does, is left alone.
    """
    cls, base = type(tensor), torch.Tensor
    # Go by the name, since importing DTensor takes a second.
    if any(each.__name__ == "DTensor" for each in cls.__mro__):
        raise TypeError(
            f"a DTensor of shape {list(tensor.shape)} holds only this rank's part. Send "
            "to_local() for that part, or full_tensor(), which every rank of its mesh must call."
        )
    if (
        cls.__reduce_ex__ is not base.__reduce_ex__
        or cls.__torch_dispatch__ is not base.__torch_dispatch__
        or getattr(cls, "__getstate__", None) is not getattr(base, "__getstate__", None)
    ):
        return NotImplemented
    with torch.enable_grad():
        return _as_subclass, (tensor.as_subclass(base), cls, tensor.__dict__)


def reduce_script_module(module: torch.jit.ScriptModule) -> Any:
    saved = io.BytesIO()
    torch.jit.save(module, saved)
    return _load_script_module, (saved.getvalue(),)


def refuse_generator(generator: object) -> NoReturn:
    """Raise the error that pickle would, with a mark from which the sender adds advice."""
    error: Any = TypeError(f"cannot pickle {type(generator).__name__!r} object")
    error.is_about_generator = True
    raise error


def _same(value: Any) -> Any:
    return value


def on_device(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return tensor.to(device)


def _with_state(tensor: torch.Tensor, state: dict[str, Any]) -> torch.Tensor:
    tensor.__dict__.update(state)
    return tensor


def _built_with_state(make: Any, arguments: Any, state: Any) -> torch.Tensor:
    (tensor := make(*arguments)).__setstate__(state)
    return tensor


def _requiring_grad(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.requires_grad_()


def _conjugate(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.conj().detach()


def _as_subclass(tensor: torch.Tensor, cls: type[torch.Tensor], state: Any) -> torch.Tensor:
    if tensor.grad_fn is None:
        result = tensor.detach().as_subclass(cls).requires_grad_(tensor.requires_grad)
    else:
        with torch.enable_grad():
            result = tensor.as_subclass(cls)
    return _with_state(result, state)


def _coo(indices: torch.Tensor, values: torch.Tensor, size: Any, coalesced: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, size, device=values.device, is_coalesced=coalesced, check_invariants=False
    )


def _compressed(
    compressed: torch.Tensor, plain: torch.Tensor, values: torch.Tensor, size: Any, layout: Any
) -> torch.Tensor:
    return torch.sparse_compressed_tensor(
        compressed, plain, values, size, layout=layout, device=values.device, check_invariants=False
    )


def _load_script_module(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved))


LINKERS: tuple[Any, ...] = (linked, _same, stranded, _requiring_grad)
