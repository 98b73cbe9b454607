"""Which bytes each event touches, and in what order."""
