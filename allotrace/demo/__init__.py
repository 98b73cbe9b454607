"""The example that `allotrace demo` runs, and a recording of it for machines with no GPU."""
