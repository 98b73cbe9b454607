"""Analyses a long trace a window at a time, in memory that does not grow with its length."""
