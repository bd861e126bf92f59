"""What a program holds in place of a value: RRefs, futures and failures."""
