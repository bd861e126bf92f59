"""A `concurrent.futures.Executor` whose tasks run on workers. `dispatcher.py` draws how."""
