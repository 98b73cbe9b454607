"""Cuts a trace down to the events that show one finding."""
