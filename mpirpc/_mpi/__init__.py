"""The only code that imports mpi4py. Importing a module here does not start MPI.

From the top down: `transfer` moves bytes, on the private communicators of `teams`, whose ranks
`health` watches. `library.py` starts MPI, and `waiting.py` says how to wait for it.
"""
