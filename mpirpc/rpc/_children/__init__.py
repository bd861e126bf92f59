"""Calls that run in a child process of their rank. `child.py` is the way in, and draws how."""
