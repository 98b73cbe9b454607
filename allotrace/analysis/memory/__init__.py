"""Where the memory went: live and reserved bytes, leaks, and failed allocations."""
