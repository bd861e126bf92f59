"""The agent, which is one `init_rpc` on this rank: its parts, its start, its status and its end."""
