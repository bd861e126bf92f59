"""Tensor memory: views of it, a pool of it, and what MPI may still touch. Imports no MPI."""
