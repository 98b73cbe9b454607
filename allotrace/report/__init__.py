"""Findings and accounts as text, JSON and HTML."""
