"""Mistakes in what the user gave us. They get one line and exit status 2; our own bugs get a traceback."""


class UserError(Exception):
    """The message says what happened, to what, and what to do next."""


class TraceError(UserError):
    """A file cannot be read as a trace."""
