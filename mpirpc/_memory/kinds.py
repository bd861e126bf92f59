"""Tells plain CPU tensors from all others, and reads counts of writes, without leaving the GIL.

Most of a tensor's methods release the GIL, even `is_conj`. A thread that waits to write the tensor
then gets its chance, in the middle of a copy that was meant to come first. A tensor's dispatch keys
answer the same questions in one call that keeps the GIL.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from mpirpc._memory._torch_private import count_of_writes as count_of_writes
from mpirpc._memory._torch_private import dispatch_keys as dispatch_keys


def _keys_in_mode(is_inference: bool) -> int:
    with torch.inference_mode(is_inference):
        return dispatch_keys(torch.empty(0, device="cpu"))


_NORMAL, _INFERENCE = map(_keys_in_mode, (False, True))
_COUNTS_WRITES = _NORMAL & ~_INFERENCE
# The keys of a strided CPU tensor that is not conjugate, negative, quantized or nested.
PLAIN_KEYS = frozenset((_NORMAL, _INFERENCE))


def are_plain(tensors: Iterable[torch.Tensor]) -> bool:
    return PLAIN_KEYS.issuperset(map(dispatch_keys, tensors))


def counting_writes(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return those of the tensors for which `count_of_writes` works: all but inference tensors."""
    return [each for each in tensors if dispatch_keys(each) & _COUNTS_WRITES]
