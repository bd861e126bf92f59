"""Calls as spans of time, for torch.profiler and for `mpirpc run --trace`."""
