"""Other programs' files as traces. formats.py has the table of formats."""
