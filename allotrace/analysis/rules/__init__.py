"""The rules. Every public module here has a `find(analysis)` that yields findings, and is found by its place."""
