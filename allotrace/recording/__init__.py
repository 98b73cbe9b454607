"""Starts a recording, ends it, and writes its trace."""
