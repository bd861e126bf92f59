"""RPC's threads: which one polls, which one runs a handler, and how they wake each other."""
