"""The private torch names that the pool uses."""

import torch


def storage_users(storage: torch.UntypedStorage) -> int:
    """Return the storage's C++ reference count, which grows by one for each tensor on it."""
    return torch._C._storage_Use_Count(storage._cdata)
