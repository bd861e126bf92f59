"""Tells plain CPU tensors from all others, and reads counts of writes, without leaving the GIL.

Most of a tensor's methods release the GIL, even `is_conj`. A thread that waits to write the tensor
then gets its chance, in the middle of a copy that was meant to come first. A tensor's dispatch keys
answer the same questions, and can be read with the GIL held.

torch's function for those keys makes a C++ object through pybind11, which would take a tenth of the
round trip of a small tensor. So the keys are read straight from the tensor's C++ object.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

import torch

from mpirpc._memory._torch_private import count_of_writes as count_of_writes
from mpirpc._memory._torch_private import impl_address, reported_keys
from mpirpc._memory.views import MEMORY, is_freed

_IMPL_WORDS = 32  # torch keeps a TensorImpl within 26 words of 8 bytes
_WIDEST_ITEM = 16  # the bytes of a complex128

_requires_grad = operator.attrgetter("requires_grad")
_attributes_of = operator.attrgetter("__dict__")


def _view_of_keys() -> memoryview:
    """Return a view whose item `a // 8` is the dispatch keys of the TensorImpl at address `a`.

    The field's offset is not assumed. It is the one at which several kinds of tensor all hold the
    keys that torch reports for them.
    """
    plain = torch.empty(0, dtype=torch.complex64, device="cpu")
    probes = plain, plain.conj(), torch.empty(0, device="meta")
    for start in range(7, 8 * _IMPL_WORDS, 8):  # an address is one more than its index in MEMORY
        view = MEMORY[start : start + (len(MEMORY) - start) // 8 * 8].cast("Q")
        if all(view[impl_address(it) >> 3] == reported_keys(it) for it in probes):
            return view
    raise ImportError(f"mpirpc cannot find a tensor's dispatch keys in torch {torch.__version__}")


# The functions below that take only plain `Tensor`s index this themselves, to save a Python call.
_KEYS, _Tensor = _view_of_keys(), torch.Tensor


def dispatch_keys(tensor: torch.Tensor) -> int:
    """Return a tensor's dispatch keys as bits.

    A subclass is not asked for its address, since that would run its `__torch_function__`.
    """
    return _KEYS[impl_address(tensor) >> 3] if type(tensor) is _Tensor else reported_keys(tensor)


def _keys_in_mode(is_inference: bool) -> int:
    with torch.inference_mode(is_inference):
        return dispatch_keys(torch.empty(0, device="cpu"))


_NORMAL, _INFERENCE = map(_keys_in_mode, (False, True))
_COUNTS_WRITES = _NORMAL & ~_INFERENCE
# The keys of a strided CPU tensor that is not conjugate, negative, quantized or nested.
_PLAIN_KEYS = frozenset((_NORMAL, _INFERENCE))


def are_plain(tensors: Iterable[torch.Tensor]) -> bool:
    return _PLAIN_KEYS.issuperset(map(dispatch_keys, tensors))


def counting_writes(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return those of the tensors for which `count_of_writes` works: all but inference tensors."""
    return [each for each in tensors if dispatch_keys(each) & _COUNTS_WRITES]


def has_only_memory(tensor: torch.Tensor) -> bool:
    """Like `is_dense`, but the tensor may require grad, and its storage may have been freed."""
    return _KEYS[impl_address(tensor) >> 3] in _PLAIN_KEYS and not tensor.__dict__


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is on the CPU, and is no more than its memory, dtype and layout."""
    return (
        (_KEYS[impl_address(tensor) >> 3] in _PLAIN_KEYS or _is_plain_by_its_methods(tensor))
        and not tensor.requires_grad
        and not tensor.__dict__
        # A freed tensor's address is just its offset, so a higher one needs no closer look.
        and (tensor.data_ptr() > _WIDEST_ITEM * tensor.storage_offset() or not is_freed(tensor))
    )


def _is_plain_by_its_methods(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and is_dense_on_any_device(tensor)


def are_dense(tensors: list[torch.Tensor]) -> bool:
    """Return True only if all tensors are dense, a little faster than `is_dense` on each.

    It may return False although they are, as it does if one of them is empty.
    """
    return (
        _PLAIN_KEYS.issuperset([_KEYS[address >> 3] for address in map(impl_address, tensors)])
        and not any(map(_requires_grad, tensors))
        and not any(map(_attributes_of, tensors))
        and min(map(torch.Tensor.data_ptr, tensors))
        > _WIDEST_ITEM * max(map(torch.Tensor.storage_offset, tensors))
    )


def is_dense_on_any_device(tensor: torch.Tensor) -> bool:
    """Like `is_dense` on any device, for a tensor that has no gradient and no attributes."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and not is_freed(tensor)
    )
