"""A `concurrent.futures.Executor` over workers."""
