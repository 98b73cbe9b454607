"""Runs `python -m MODULE` in a fork of an interpreter that has imported the slow modules already.

The fork has its own folder, environment, streams and exit status. It imports the command line itself, and ends as
any interpreter does. Run as a script, this file is the interpreter that waits to be forked.
"""

import gc
import importlib
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

# None of these may look at the folder, the streams or the environment as it is imported, beyond READ_AT_START.
PRELOADED = (
    "allotrace.analysis",
    "allotrace.export",
    "allotrace.multiprocess.run_summary",
    "allotrace.replay",
    "allotrace.report",
    "allotrace.trace",
)
"""Each with the modules under it."""
LIBRARIES = ("flatbuffers", "jinja2", "numpy.ma", "numpy.random", "rich.progress", "rich.table", "tomli", "typer")
# What the loader, the interpreter and those libraries read as they start.
READ_AT_START = ("ALLOTRACE", "ARROW_", "LANG", "LC_", "LD_", "MALLOC_", "OMP_", "OPENBLAS_", "PYTHON", "TZ")
READ_AT_EACH_USE = {"ALLOTRACE_SOURCE_ROOT", "ALLOTRACE_WHOLE_EVENTS"}


def start_settings(env):
    return {
        name: value for name, value in env.items() if name.startswith(READ_AT_START) and name not in READ_AT_EACH_USE
    }


class WarmPython:
    def __init__(self):
        self._env, self._server = dict(os.environ), None

    def can_run(self, env):
        return start_settings(env) == start_settings(self._env)

    def run(self, module, arguments, cwd, env, stdout=None, stderr=None):
        """As `subprocess.run` with `text`. A stream is captured unless a file is given for it.

        If `module` is "-c", the first argument is the source to run.
        """
        if not self._server:
            self._start()
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        theirs = [stdout.fileno() if stdout else their_out, stderr.fileno() if stderr else their_err]
        with open(out) as stdout, open(err) as stderr, ThreadPoolExecutor() as readers:
            try:
                with open(their_out, "w"), open(their_err, "w"), _socket_of(self._channel) as line:
                    self._channel.send((module, arguments, os.fspath(cwd), env))
                    socket.send_fds(line, [b"."], theirs)
                output = [readers.submit(stream.read) for stream in (stdout, stderr)]
                status = self._channel.recv()
                return subprocess.CompletedProcess([module, *arguments], status, *(text.result() for text in output))
            except BaseException:  # a timeout or Ctrl-C
                self.close()
                raise

    def _start(self):
        self._channel, theirs = Pipe()
        with theirs:
            # Its stdout is a pipe from the start, because Python sets a stream up by the kind of file behind it.
            self._server = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno())],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                preexec_fn=os.setpgrp,
            )

    def close(self):
        if server := self._server:
            self._server = None
            with server, self._channel, suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _socket_of(channel):
    return socket.socket(fileno=os.dup(channel.fileno()))


def _warm_up():
    for name in LIBRARIES:
        importlib.import_module(name)
    for name in PRELOADED:
        for module in pkgutil.walk_packages(getattr(importlib.import_module(name), "__path__", []), f"{name}."):
            importlib.import_module(module.name)
    # Typer imports more when it first parses a command line.
    app = sys.modules["typer"].Typer()
    app.command()(lambda count=0: None)
    app([], standalone_mode=False)
    gc.freeze()  # or each fork would copy every page that its collector visits


def _serve(channel):
    """Returns only in a fork, with what it is to run."""
    while True:
        try:
            request = channel.recv()
        except EOFError:
            sys.exit()
        with _socket_of(channel) as line:
            streams = socket.recv_fds(line, 1, 2)[1]
        if not (pid := os.fork()):
            channel.close()
            os.dup2(streams[0], 1)
            os.dup2(streams[1], 2)
        for stream in streams:
            os.close(stream)
        if not pid:
            return request
        channel.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    _warm_up()
    module, sys.argv[1:], folder, env = _serve(Connection(int(sys.argv[1])))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.path[0] = folder
    if module == "-c":
        exec(sys.argv.pop(1), {"__name__": "__main__"})
    else:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
