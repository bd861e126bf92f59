"""Users' own rules for pickling."""

from __future__ import annotations

import socket
from collections.abc import Callable, Mapping
from typing import Any

import torch

from mpirpc._public import exported_by
from mpirpc.errors import SerializationError
from mpirpc.rpc._handles.rref import RRef
from mpirpc.rpc._torch_private import open_shared, shared_name


@exported_by("mpirpc")
class Pickler:
    """Subclass this with a `dispatch_table`, and pass an instance in `Options`.

    The table maps an exact type to a function that reduces an object as `__reduce__` would, or
    returns NotImplemented to leave it to mpirpc. It is read once, by `init_rpc`.
    """

    def __init__(self) -> None:
        self.dispatch_table = dict(self.dispatch_table)

    dispatch_table: Mapping[type, Callable[[Any], Any]] = {}


@exported_by("mpirpc")
class SharedMemoryPickler(Pickler):
    """Sends tensors that are in shared memory by name, so that both ranks see each other's writes.

    Make it before calling `share_memory()`: it selects torch's `file_system` sharing strategy.
    Other tensors are copied as usual.
    """

    def __init__(self) -> None:
        torch.multiprocessing.set_sharing_strategy("file_system")
        self.dispatch_table = {torch.Tensor: _reduce_shared, **self.dispatch_table}


def _reduce_shared(tensor: torch.Tensor) -> Any:
    # What requires a gradient comes back here without it, after autograd has been seen to.
    plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
    if not (plain and tensor.numel() and tensor.is_shared()) or tensor.is_quantized:
        return NotImplemented
    storage = tensor.untyped_storage()
    name = shared_name(storage)
    view = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    # The RRef keeps the memory until every receiver has opened it. torch's own way, a count that
    # the receiver takes down, is wrong for a pickle that is read by many ranks or by none.
    return _open_shared, (socket.gethostname(), name, tensor.dtype, view, RRef(storage))


def _open_shared(host: str, name: Any, dtype: torch.dtype, view: Any, _: object) -> torch.Tensor:
    if host != socket.gethostname():
        raise SerializationError(
            f"a tensor in the shared memory of host {host} cannot be opened on "
            f"{socket.gethostname()}; between hosts, send a copy made with clone()"
        )
    return torch.empty(0, dtype=dtype, device="cpu").set_(open_shared(name), *view)
