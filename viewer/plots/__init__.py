"""The plots that share the time axis."""
