"""The private torch names that this package uses."""

import operator

import torch


def storage_users(storage: torch.UntypedStorage) -> int:
    """Return the storage's C++ reference count, which grows by one for each tensor on it."""
    return torch._C._storage_Use_Count(storage._cdata)


def non_persistent_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return the module's own buffers that its state dict leaves out, with their names."""
    if not (names := module._non_persistent_buffers_set):
        return []
    return [(name, it) for name, it in module._buffers.items() if name in names and it is not None]


def reported_keys(tensor: torch.Tensor) -> int:
    """Return a tensor's dispatch keys as bits. This keeps the GIL."""
    return torch._C._dispatch_keys(tensor).raw_repr()


# These three keep the GIL too, unlike `is_inference`, `is_conj` and most other methods of a tensor.
impl_address = operator.attrgetter("_cdata")  # of the tensor's C++ object, its TensorImpl
count_of_writes = operator.attrgetter("_version")  # it raises for an inference tensor
base_of = operator.attrgetter("_base")  # None unless the tensor is a view


def tensor_users(tensor: torch.Tensor) -> int:
    """Return the tensor's C++ reference count: one for Python, and one for each view or graph."""
    return tensor._use_count()  # type: ignore[attr-defined]
