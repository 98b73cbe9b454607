"""Controls and drawing helpers that know nothing of traces."""
