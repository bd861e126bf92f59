"""What a program holds in place of a remote value: an RRef, a future or a failure."""
