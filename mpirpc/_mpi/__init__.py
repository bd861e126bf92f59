"""The only code that imports mpi4py. Importing a module here does not start MPI."""
