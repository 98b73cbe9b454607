"""Installs the committed project as a user would, outside the checkout, and tries it. Needs a package index.

    python tests/install.py [--git] [PYTHON...]

Each interpreter gets a new virtual environment, and installs a wheel that it builds, or with --git, a git URL.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
LIST_FILES = "from importlib.metadata import files; print(*(file.parts[0] for file in files('allotrace')))"
# These read Python's frames with the recorder that was compiled for this interpreter, and follow its child processes.
TESTS = "python_line or other_processes or switched_off or one_line or had_begun or fork_with or demo"


def run(*command, cwd):
    env = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "ALLOTRACE"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\n{' '.join(map(str, command))} failed with status {done.returncode}")
    return done.stdout


def check(interpreter, from_git, folder):
    run(interpreter, "-m", "venv", "venv", cwd=folder)
    python, source = folder / "venv/bin/python", folder / "source"
    pip = (python, "-m", "pip", "--quiet", "--disable-pip-version-check")
    run("git", "clone", "--quiet", ROOT, source, cwd=folder)
    if from_git:
        run(*pip, "install", f"git+{source.as_uri()}", cwd=folder)
    else:
        run(*pip, "wheel", "--no-deps", source, cwd=folder)
        run(*pip, "install", *folder.glob("allotrace-*.whl"), cwd=folder)
    headers = set(re.findall(r'"(nvidia-[\w-]+==[^"]+)"', (source / "pyproject.toml").read_text()))
    # The stand-in for the driver compiles the device's code of kernels mode, which a wheel holds only as fatbins.
    for name in ("tests", "tools", "allotrace/native/recorder/kernels/device"):
        os.renames(source / name, folder / name)
    shutil.rmtree(source)

    names = {name for name in run(python, "-c", LIST_FILES, cwd=folder).split() if not name.endswith(".dist-info")}
    assert names == {"allotrace", "allotrace.pth", ".."}, names  # the last is bin/allotrace
    assert "-race" in run(folder / "venv/bin/allotrace", "demo", cwd=folder)

    run(*pip, "install", "pytest", *headers, cwd=folder)
    assert "--allotrace" in run(python, "-m", "pytest", "--help", "--noconftest", cwd=folder)
    options = ("-q", "--import-mode=importlib", "-o", "pythonpath=tests/support", "--rootdir=.", "-k", TESTS)
    return run(python, "-m", "pytest", *options, "tests/hooks", "tests/recording", cwd=folder).splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--git", action="store_true")
    parser.add_argument("pythons", nargs="*", default=[sys.executable])
    arguments = parser.parse_args()
    for interpreter in arguments.pythons:
        with tempfile.TemporaryDirectory(prefix="allotrace-install-") as folder:
            result = check(interpreter, arguments.git, Path(folder))
        print(f"{interpreter}, from a {'git URL' if arguments.git else 'wheel'}: {result}", flush=True)


if __name__ == "__main__":
    main()
