"""One `init_rpc` on this rank: its parts, its start and its end."""
