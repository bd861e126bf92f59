"""Remote calls and references. The public names are those of `mpirpc` itself."""
