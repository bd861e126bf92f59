"""Live weights: trainers publish versions of a state, and replicas fetch them, cut their own way.

`_publisher` and `_subscriber` hold the phases of the two sides, and `_side` the team of either.
`_store` keeps the versions on a publishing rank, and answers readers. `_slot` is the memory of one
version there, which the readers of that host map. `_source` shows a version as a saved state whose
files are ranks, and moves its pieces. `_filled` tells whether a state is stale.
"""

from mpirpc._state.tensors import Region
from mpirpc.errors import StateMismatchError
from mpirpc.weights._publisher import Publisher
from mpirpc.weights._subscriber import Subscriber, Update

__all__ = ["Publisher", "Region", "StateMismatchError", "Subscriber", "Update"]
