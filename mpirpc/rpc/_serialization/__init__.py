"""Turns values into the parts of a message, and back. `codec.py` is the way in."""
