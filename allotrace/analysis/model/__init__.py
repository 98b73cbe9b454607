"""The things that a trace is about: blocks, streams, call sites and marked ranges."""
