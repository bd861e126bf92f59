"""The settings of one rank's RPC agent."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from mpirpc._memory.views import PIECE_BYTES
from mpirpc._public import exported_by
from mpirpc.rpc._picklers import Pickler

Device = int | str | torch.device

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
    """Pass one to `init_rpc` as `rpc_backend_options`. docs/api.md describes each field."""

    _: KW_ONLY
    rpc_timeout: float = 60.0
    num_worker_threads: int = 16
    device_maps: dict[str, dict[Any, Any]] = field(default_factory=dict)
    pickler: Pickler | None = None
    max_message_bytes: int = 64 << 30
    max_nesting_depth: int = 1000
    max_calls_in_flight: int = 4096
    inline_bytes: int = 32 << 10
    piece_bytes: int = PIECE_BYTES
    buffer_pool_bytes: int = 512 << 20
    max_waiting_handlers: int = 2048

    def __post_init__(self) -> None:
        if not (isinstance(self.rpc_timeout, int | float) and self.rpc_timeout >= 0):
            raise ValueError(f"rpc_timeout is in seconds, 0 for none; not {self.rpc_timeout!r}")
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
        """Say on which of `to`'s devices this rank's tensors arrive. Results come the other way."""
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
    """The device as a tensor on it would report it."""
    if not isinstance(device, int | str | torch.device):
        raise TypeError(f"device_maps hold numbers, names or torch.devices; not {device!r}")
    parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if parsed.type in ("cpu", "meta"):
        return torch.device(parsed.type)
    return torch.device(parsed.type, parsed.index or 0)
