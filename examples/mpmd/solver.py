"""An mpi4py solver of the heat equation, which feeds its steps to the learner of another program.

    mpiexec -n 2 python examples/mpmd/solver.py : -n 1 python examples/mpmd/learner.py

The two programs share no code. The solver knows only the actor's name, and its methods.
"""

import numpy as np
from mpi4py import MPI

import mpirpc

RATE, CELLS, STEPS = 0.2, 64, 100

solvers = MPI.COMM_WORLD.Split(color=0)  # every program of the job calls this
left, right = (solvers.rank - 1) % solvers.size, (solvers.rank + 1) % solvers.size

with mpirpc.init_rpc():
    learner = mpirpc.get_actor("learner")
    heat, calls = np.random.default_rng(solvers.rank).normal(size=CELLS), []
    for _ in range(STEPS):
        from_left = solvers.sendrecv(heat[-1], dest=right, source=left)
        from_right = solvers.sendrecv(heat[0], dest=left, source=right)
        before = np.concatenate([[from_left], heat, [from_right]])
        heat = heat + RATE * (before[:-2] - 2 * heat + before[2:])
        calls.append(learner.rpc_async().learn(before, heat))  # the solver does not wait for it
    for call in calls:
        call.wait()
    solvers.Barrier()
    if solvers.rank == 0:
        print("the learner's stencil is", learner.rpc_sync().stencil().round(3))
