"""Which thread polls, which runs a handler, and how they wake each other."""
