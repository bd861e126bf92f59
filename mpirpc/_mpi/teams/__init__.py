"""Private communicators whose waits have deadlines."""
