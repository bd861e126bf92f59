"""All that `mpirpc.huggingface` may use of nn, beside its public names."""

from mpirpc.nn._arguments import mapped, substituted
from mpirpc.nn._calling import Route
from mpirpc.nn._hooks import Hooked
from mpirpc.nn._mirror import Mirror
from mpirpc.nn._proxy import State, parse_place
from mpirpc.nn._random import drawing_from, lent
from mpirpc.nn._torch_private import CHILDREN, FORWARD_HOOKS, forward_hooks

__all__ = [
    "CHILDREN",
    "FORWARD_HOOKS",
    "Hooked",
    "Mirror",
    "Route",
    "State",
    "drawing_from",
    "forward_hooks",
    "lent",
    "mapped",
    "parse_place",
    "substituted",
]
