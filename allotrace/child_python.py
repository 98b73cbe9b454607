"""The command that runs our own code in another interpreter."""

import sys

# As with -P, which Python 3.10 lacks: a file of the user's, such as random.py, must not stand in for a module.
_START = "import sys; sys.path[:] = filter(None, sys.path); import runpy; runpy.{}(sys.argv.pop(1), None, '__main__')"


def module_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-c", _START.format("run_module"), module, *arguments]


def script_command(file: str, *arguments: str) -> list[str]:
    """For a file that needs none of the package."""
    return [sys.executable, "-c", _START.format("run_path"), file, *arguments]
