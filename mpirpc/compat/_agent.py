"""torch's private view of the agent."""

from __future__ import annotations

from typing import Any

import torch

import mpirpc
from mpirpc import WorkerInfo
from mpirpc.compat import _rpc
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import Worker, is_running


class AgentView:
    """What `_get_current_rpc_agent` returns."""

    is_static_group = True

    def __init__(self) -> None:
        require_agent()

    def get_worker_info(self, name: Worker | None = None) -> WorkerInfo:
        return mpirpc.get_worker_info(name)

    def get_worker_infos(self) -> list[WorkerInfo]:
        return mpirpc.workers()

    def get_debug_info(self) -> dict[str, str]:
        return {f"agent.{name}": str(count) for name, count in mpirpc.stats().items()}

    get_metrics = get_debug_info

    def _get_backend_options(self) -> Any:
        return _rpc.options

    def _get_device_map(self, worker: WorkerInfo) -> dict[torch.device, torch.device]:
        return dict(_rpc.options.device_maps.get(worker.name, {}))


def require_agent() -> None:
    if not is_running():
        raise MpirpcError(
            "Current RPC agent is not set! Did you initialize the RPC framework with init_rpc?"
        )
