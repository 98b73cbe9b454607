"""Record a GPU program's use of memory, prove its races, and replay it under another allocator."""

__version__ = "0.1.0"
