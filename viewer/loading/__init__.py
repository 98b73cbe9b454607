"""Reads and analyses traces in the background."""
