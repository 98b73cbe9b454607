"""The things that a trace is about: blocks and their accounts, streams, call sites, marked ranges and libraries."""
