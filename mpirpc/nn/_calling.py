"""The caller's side of a forward pass of a RemoteModule, or of a layer inside one."""

from __future__ import annotations

from typing import Any

import torch

import mpirpc
from mpirpc import RRef
from mpirpc.nn import _arguments, _hooks, _served
from mpirpc.nn._mirror import Mirror
from mpirpc.nn._torch_private import forward_hooks


class Route:
    """Where the calls of one RemoteModule go. A subclass may change how their values travel."""

    def __init__(self, on: str | int, device: str) -> None:
        self.on, self.device = on, device

    def __call__(self, mirror: Mirror, rref: RRef[torch.nn.Module], args: Any, kwargs: Any) -> Any:
        """Call the layer behind `rref`, and then the hooks of the layers inside it."""
        if not mirror.is_shown:
            return self.send(mirror, rref, args, kwargs, ())
        mirror.send_changes()
        # torch itself calls the hooks of the layer that the program has called.
        if not (hooked := [pair for pair in mirror.hooked if pair[0] is not rref]):
            return self.send(mirror, rref, args, kwargs, ())
        wanted = [(it, any(has for _, has in forward_hooks(layer))) for it, layer in hooked]
        return _hooks.replay(
            self.send(mirror, rref, args, kwargs, wanted), [it for _, it in hooked]
        )

    def send(
        self,
        mirror: Mirror,
        rref: RRef[torch.nn.Module],
        args: Any,
        kwargs: Any,
        hooked: _hooks.Hooked,
        around: Any = None,
    ) -> Any:
        """Run `_served.forward` on the owner, and make its changes to the arguments here."""
        modes = _served.current_modes(self.device)
        call = rref, self.device, modes, True, mirror.is_shown, hooked or None, around
        result = mpirpc.rpc_sync(self.on, _served.forward, (*call, kwargs or None, *args))
        if type(result) is _served.WithNewAttributes:
            mirror.current()
            result = result.reply
        is_changed = type(result) is _arguments.Changed
        return _arguments.apply(result, args, kwargs) if is_changed else result
