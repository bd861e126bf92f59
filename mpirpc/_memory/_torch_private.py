"""The private torch names that this package uses."""

import operator

import torch

from mpirpc._memory.views import MEMORY

_IMPL_WORDS = 32  # torch keeps a TensorImpl within 26 words of 8 bytes


def storage_users(storage: torch.UntypedStorage) -> int:
    """Return the storage's C++ reference count, which grows by one for each tensor on it."""
    return torch._C._storage_Use_Count(storage._cdata)


def non_persistent_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return the module's own buffers that its state dict leaves out, with their names."""
    if not (names := module._non_persistent_buffers_set):
        return []
    return [(name, it) for name, it in module._buffers.items() if name in names and it is not None]


def _keys_through_torch(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def _view_of_keys() -> memoryview:
    """Return a view whose item `a // 8` is the dispatch keys of the TensorImpl at address `a`.

    The field's offset is not assumed. It is the one at which several kinds of tensor all hold the
    keys that torch reports for them.
    """
    plain = torch.empty(0, dtype=torch.complex64, device="cpu")
    probes = plain, plain.conj(), torch.empty(0, device="meta")
    for start in range(7, 8 * _IMPL_WORDS, 8):
        view = MEMORY[start : start + (len(MEMORY) - start) // 8 * 8].cast("Q")
        if all(view[it._cdata >> 3] == _keys_through_torch(it) for it in probes):
            return view
    raise ImportError(f"mpirpc cannot find a tensor's dispatch keys in torch {torch.__version__}")


_KEYS, _Tensor = _view_of_keys(), torch.Tensor


def dispatch_keys(tensor: torch.Tensor) -> int:
    """Return a tensor's dispatch keys as bits.

    torch's function for this makes a C++ object through pybind11. For a message of 4 KiB, that took
    a tenth of the round trip. So the keys are read from the tensor's own memory, except for a
    subclass, whose `__torch_function__` would run if it were asked for that address.
    """
    return _KEYS[tensor._cdata >> 3] if type(tensor) is _Tensor else _keys_through_torch(tensor)


# These two keep the GIL, as `dispatch_keys` does, and unlike most methods of a tensor.
count_of_writes = operator.attrgetter("_version")  # it raises for an inference tensor
base_of = operator.attrgetter("_base")  # None unless the tensor is a view


def tensor_users(tensor: torch.Tensor) -> int:
    """Return the tensor's C++ reference count: one for Python, and one for each view or graph."""
    return tensor._use_count()  # type: ignore[attr-defined]
