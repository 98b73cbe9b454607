"""The journal that the recorder appends to, and its conversion into a trace."""
