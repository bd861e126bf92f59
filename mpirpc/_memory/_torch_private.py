"""The private torch names that the pool uses."""

import torch


def storage_users(storage: torch.UntypedStorage) -> int:
    """A count that grows by one for each tensor on this storage."""
    return torch._C._storage_Use_Count(storage._cdata)
