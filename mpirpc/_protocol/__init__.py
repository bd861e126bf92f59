"""Rules as plain objects, with no threads, torch, MPI or clock."""
