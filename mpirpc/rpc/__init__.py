"""Remote calls and references, with actors, streams and the executor.

The public names are exported by `mpirpc` itself. docs/architecture.md follows one call through the
files of this package.
"""
