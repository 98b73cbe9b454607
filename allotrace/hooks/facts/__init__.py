"""Records what a Python program's blocks are to it, and who holds them. None of the program's own code is run."""
