"""Where the memory went: the summary, leaks, fragmentation, and the cause of running out."""
