"""torch's rules for devices: it checks the maps in its own way, and sends no tensor without one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

import mpirpc
from mpirpc.compat import _torch_private
from mpirpc.rpc.internal import Method, Unmapped, current_function

if TYPE_CHECKING:
    from mpirpc._mpi.teams.team import Team

_CHECKED = {"cpu", "cuda"}  # torch knows no others, and mpirpc checks those itself


def check_maps(team: Team, name: str, options: Any) -> None:
    """Raise torch's ValueError on every worker, if the devices or maps of any are wrong."""
    maps = {
        callee: {a: b for a, b in pairs.items() if {a.type, b.type} <= _CHECKED}
        for callee, pairs in options.device_maps.items()
    }
    claims = team.allgather((name, maps, options.devices), "init_rpc")
    if not any(maps or devices for _, maps, devices in claims):
        return
    names, all_maps, all_devices = zip(*claims, strict=True)
    counts = team.allgather(torch.cuda.device_count(), "init_rpc")
    by_name = (dict(zip(names, each, strict=True)) for each in (counts, all_maps, all_devices))
    _torch_private.validate_device_maps(names, *by_name)


def refuse_unmapped(value: Any, what: str, device: torch.device) -> None:
    """Gradients need no map, and nor do mpirpc's own calls, such as a RemoteModule's."""
    if what == "the call" and not _is_ours(value[0]):
        side = "Request"
    elif what == "the result" and not _is_ours(current_function()):
        side = "Response"
    else:
        return
    # Programs and tests match these phrases of torch's.
    raise Unmapped(
        f"TensorPipe RPC backend only supports CPU tensors by default, and so does its stand-in. "
        f"{side} device mapping is not available for a tensor on {device}: move it to the CPU, or "
        "have the caller use `set_device_map` on `TensorPipeRpcBackendOptions`."
    )


def _is_ours(function: object) -> bool:
    """False for a wrapper of a function of the program's."""
    module = str(getattr(function, "__module__", ""))
    is_wrapper = isinstance(function, Method) or module.rpartition(".")[0] == __package__
    return module.partition(".")[0] == mpirpc.__name__ and not is_wrapper
