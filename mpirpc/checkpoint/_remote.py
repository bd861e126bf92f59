from mpirpc.checkpoint._crew import Crew
from mpirpc.checkpoint._state import Holding


def assemble(make, state, operation, timeout):
    return Crew(make(Holding([((), state)])), operation)
