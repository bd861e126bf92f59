"""Live weights: trainers publish versions of a state, and replicas fetch them, cut their own way.

`_publisher` and `_subscriber` hold the two sides' steps, which `_rounds` runs on all ranks of one
side. `_shelf` answers readers on a publishing rank. `_source` shows a version as a checkpoint whose
files are ranks, and `_receiving` moves its pieces.
"""

from mpirpc._state.tensors import Region
from mpirpc.errors import StateMismatchError
from mpirpc.weights._publisher import Publisher
from mpirpc.weights._subscriber import Subscriber, Update

__all__ = ["Publisher", "Region", "StateMismatchError", "Subscriber", "Update"]
