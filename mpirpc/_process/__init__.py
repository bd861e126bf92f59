"""This process in its job: how it was launched, and how it ends. Imports no torch and no MPI."""
