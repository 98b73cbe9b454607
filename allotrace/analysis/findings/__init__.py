"""Findings, the advice that they give, and their suppression."""
