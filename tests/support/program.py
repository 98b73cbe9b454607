"""Runs small Python programs under the recorder, in real processes."""

import os
import subprocess
import sys
import textwrap

from allotrace.hooks.environment import Run
from allotrace.recording.finalize import finish_run
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Flag, Op


class Program:
    def __init__(self, folder, env, prelude="import ctypes, os, signal, sys, threading; import fake_cuda as cu"):
        self.folder, self.prelude = folder, prelude
        self.env = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("ALLOTRACE") and "INJECTION" not in key
        }
        self.env |= {"ALLOTRACE": "1", **env}
        self.is_finished_here = False
        """Whether `run` writes the trace itself, as `allotrace record` does, which spares a new interpreter."""

    def write(self, source):
        """The first line of the source, which starts with a newline, is line 2."""
        (self.folder / "app.py").write_text(self.prelude + textwrap.dedent(source))
        return [sys.executable, "app.py"]

    def start(self, source, stdin=None, runner=(), **env):
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        python, script = self.write(source)
        return subprocess.Popen([*(runner or [python]), script], cwd=self.folder, env=self.env | env, **pipes)

    def run(self, source, **env):
        if self.is_finished_here:
            run = Run.new(-os.getpid(), str(self.folder / "trace.arrow"))
            env |= {name: run.environment("1")[name] for name in ("ALLOTRACE_RUN", "ALLOTRACE_OUT")}
        process = self.start(source, **env)
        output = process.communicate(timeout=300)
        if self.is_finished_here:
            finish_run(run.name, self.folder / "trace.arrow", "")
        return subprocess.CompletedProcess(process.args, process.returncode, *output)

    def execute(self, *command, **options):
        """Any command, in the program's folder and environment."""
        return subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, **options)

    def record(self, source, **env):
        done = self.run(source, **env)
        assert done.returncode == 0, done.stderr
        return self.trace()

    def trace(self, name="trace.arrow"):
        return load_trace(self.folder / name)

    def files(self):
        return sorted(path.name for path in self.folder.iterdir() if path.name not in ("app.py", "__pycache__"))


def calls(trace):
    """The rows of the calls that the program made."""
    return [row for row in range(len(trace)) if not trace.events.has(Flag.IMPLICIT, row)]


def ops(trace):
    return [Op(trace.events.op[row]).name.lower() for row in calls(trace)]


def only(trace, op):
    (row,) = trace.events.where(op).tolist()
    return row


def sizes(trace):
    return trace.events.size[trace.events.where(Op.ALLOC)].tolist()
