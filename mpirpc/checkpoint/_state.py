"""Where pickles from mpirpc 0.1.0 look for PerRank."""

from mpirpc._state.stateful import PerRank

__all__ = ["PerRank"]
