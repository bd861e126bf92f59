"""The private names of torch that reading its files needs."""

from __future__ import annotations

from collections.abc import Callable

from torch import _tensor, _utils

Builder = Callable[..., object]


def tensor_builders(parameter: Builder, with_attributes: Builder) -> dict[str, Builder]:
    """Return the functions that `torch.save` names in order to rebuild dense tensors, by name.

    The arguments replace those that would rebuild a Parameter, and a tensor that has attributes.
    """
    replaced: dict[Builder, Builder] = {
        _utils._rebuild_tensor_v2: _utils._rebuild_tensor_v2,
        _utils._rebuild_tensor_v3: _utils._rebuild_tensor_v3,
        _utils._rebuild_parameter: parameter,
        _utils._rebuild_parameter_with_state: parameter,
        _tensor._rebuild_from_type_v2: with_attributes,
    }
    return {f"{old.__module__}.{old.__name__}": new for old, new in replaced.items()}
