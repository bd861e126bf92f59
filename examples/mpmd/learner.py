"""Learns the stencil of a solver from its steps. `solver.py` says how to start the two."""

import torch
from mpi4py import MPI

import mpirpc


class Learner:
    """Fits a cell's next value to its neighbourhood, by least squares."""

    def __init__(self):
        self.gram, self.moments = torch.zeros(3, 3).double(), torch.zeros(3).double()

    def learn(self, before, after):
        neighbourhoods = torch.from_numpy(before).unfold(0, 3, 1)
        self.gram += neighbourhoods.T @ neighbourhoods
        self.moments += neighbourhoods.T @ torch.from_numpy(after)

    def stencil(self):
        return torch.linalg.solve(self.gram, self.moments).numpy()


MPI.COMM_WORLD.Split(color=1)  # the solvers make a communicator of their own

# The end of this block serves the actor, until the solvers have reached the end of theirs.
with mpirpc.init_rpc() as me:
    mpirpc.Actor(me, Learner, name="learner")
