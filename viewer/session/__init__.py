"""What the user has selected and is looking at, and the ways to move through it."""
