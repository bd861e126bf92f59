"""The settings that a user gives `init_rpc`: `Options`, and the picklers that it can hold."""

from __future__ import annotations

import socket
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from mpirpc._memory.views import PIECE_BYTES
from mpirpc._public import exported_by
from mpirpc.errors import SerializationError
from mpirpc.rpc._handles.rref import RRef
from mpirpc.rpc._torch_private import open_shared, shared_name

Device = int | str | torch.device

# The least and the greatest value of each whole-number option. None means no upper limit.
_RANGES = {
    "num_worker_threads": (1, None),
    "max_message_bytes": (1 << 16, None),
    "max_nesting_depth": (1, None),
    "max_calls_in_flight": (1, None),
    "max_waiting_handlers": (1, None),
    "inline_bytes": (0, 1 << 24),
    "piece_bytes": (1, PIECE_BYTES),
    "buffer_pool_bytes": (0, None),
}


@exported_by("mpirpc")
@dataclass
class Options:
    """One worker's settings, for `init_rpc`'s `rpc_backend_options`. All are keywords.

    Args:
        rpc_timeout: Seconds for a call that gives no timeout; 0 for no limit.
        num_worker_threads: Handlers that run at once, apart from those that wait for a call.
        device_maps: `{callee's name: {device here: device there}}`, as in `set_device_map`.
        pickler: Your own rules for chosen types.
        max_message_bytes: The largest call or result that this worker sends; at least 64 KiB.
        max_nesting_depth: How deep calls may wait on calls.
        max_calls_in_flight: Calls to one worker or actor that have yet to start there, before the
            sender waits.
        inline_bytes: A tensor or array up to this size is copied into its message; at most 16 MiB.
            The job uses the least of the workers' values.
        piece_bytes: Longer buffers go to MPI in pieces. A value over 16 MiB counts as 16 MiB.
        buffer_pool_bytes: Memory kept for reuse by large messages.
        max_waiting_handlers: Handlers that may wait here at once, before calls are held back.

    Raises:
        ValueError: A number is out of its range, or a device map is not one to one.
        TypeError: `pickler` or `device_maps` is of the wrong type.
    """

    _: KW_ONLY
    rpc_timeout: float = 60.0
    num_worker_threads: int = 16
    device_maps: dict[str, dict[Any, Any]] = field(default_factory=dict)
    pickler: Pickler | None = None
    max_message_bytes: int = 64 << 30
    max_nesting_depth: int = 1000
    max_calls_in_flight: int = 4096
    inline_bytes: int = 32 << 10
    piece_bytes: int = 16 << 20
    buffer_pool_bytes: int = 512 << 20
    max_waiting_handlers: int = 2048

    def __post_init__(self) -> None:
        if not (isinstance(self.rpc_timeout, int | float) and self.rpc_timeout >= 0):
            raise ValueError(
                "rpc_timeout must be a number of seconds, or 0 for no limit; got "
                f"{self.rpc_timeout!r}"
            )
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if not isinstance(value, int) or value < least or (most is not None and value > most):
                limits = f"at least {least}" if most is None else f"from {least} to {most}"
                raise ValueError(f"{name} must be a whole number, {limits}; not {value!r}")
        if not isinstance(self.pickler, Pickler | None):
            raise TypeError(f"pickler must be an instance of mpirpc.Pickler, not {self.pickler!r}")
        maps, self.device_maps = self.device_maps or {}, {}
        for to, device_map in maps.items():
            self.set_device_map(to, device_map)

    def set_device_map(self, to: str, device_map: Mapping[Device, Device]) -> None:
        """Say on which of a worker's devices this one's tensors arrive. Results come the other way.

        Args:
            to: The callee's name.
            device_map: `{device here: device there}`, added to what is there. An int is a CUDA
                device.

        Raises:
            ValueError: The map for `to` would not be one to one.
            TypeError: `to` is not a name, or `device_map` not a mapping of devices.
        """
        if not (isinstance(to, str) and isinstance(device_map, Mapping)):
            raise TypeError(
                "device_maps go from a worker's name to a dict of devices, as in "
                f"{{'worker1': {{0: 1}}}}; not from {to!r} to {device_map!r}"
            )
        merged = dict(self.device_maps.get(to, {}))
        for here, there in device_map.items():
            source, target = _device(here), _device(there)
            taken = source not in merged and target in merged.values()
            if merged.setdefault(source, target) != target or taken:
                raise ValueError(
                    f"`set_device_map` only supports 1-to-1 mapping, and {source} -> {target} "
                    f"clashes with another entry for {to}"
                )
        self.device_maps[to] = merged


def _device(device: Device) -> torch.device:
    """Return a device in the form that a tensor on it reports: "cuda" becomes "cuda:0"."""
    if not isinstance(device, int | str | torch.device):
        raise TypeError(f"device_maps hold numbers, names or torch.devices; not {device!r}")
    parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if parsed.type in ("cpu", "meta"):
        return torch.device(parsed.type)
    return torch.device(parsed.type, parsed.index or 0)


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
    # A tensor that requires grad is left to mpirpc, which links it for autograd and pickles a
    # detached view. That view then comes here.
    plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
    if not (plain and tensor.numel() and tensor.is_shared()) or tensor.is_quantized:
        return NotImplemented
    storage = tensor.untyped_storage()
    name = shared_name(storage)
    view = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    # The message carries an RRef to the storage, which keeps the memory until every receiver has
    # opened it. torch's own way is a count that the sender raises and the receiver lowers, which
    # goes wrong for a pickle that is read by many ranks, or by none.
    return _open_shared, (socket.gethostname(), name, tensor.dtype, view, RRef(storage))


def _open_shared(host: str, name: Any, dtype: torch.dtype, view: Any, _: object) -> torch.Tensor:
    if host != socket.gethostname():
        raise SerializationError(
            f"a tensor in the shared memory of host {host} cannot be opened on "
            f"{socket.gethostname()}; between hosts, send a copy made with clone()"
        )
    return torch.empty(0, dtype=dtype, device="cpu").set_(open_shared(name), *view)
