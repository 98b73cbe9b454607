"""Runs a trace again under another allocator."""
