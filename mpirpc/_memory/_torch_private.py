"""The private torch names that the pool and messages use."""

from collections.abc import Callable

import torch

# `torch.empty_strided(shape, strides, dtype=dtype, device="cpu")` in two thirds of the time. It
# keeps the GIL, and no mode sees it. Shape and strides must be tuples.
empty_on_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = (
    torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
)


def storage_users(storage: torch.UntypedStorage) -> int:
    """A count that grows by one for each tensor on this storage."""
    return torch._C._storage_Use_Count(storage._cdata)
