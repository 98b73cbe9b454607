"""Findings and memory summaries, as terminal text and as HTML."""
