"""Prints the tests that the changes since a commit can affect: affected.py [COMMIT]

Most tests work through other processes or C++, where coverage tools do not follow, so this goes by folders.
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RECORDING = ("hooks", "recording", "trace", "cli", "dask", "replay", "gpu")
# The tests that reach a part, be it through a command. A change to any other part, such as the trace, runs them all.
TESTS_OF = {
    "README.md": (),
    "docs/": ("dask",),  # its tests run docs/examples
    "benchmarks/": ("viewer",),
    "viewer/": ("viewer", "cli"),
    "replay/": ("replay", "viewer", "multiprocess", "recording", "cli", "gpu", "test_recordings.py"),
    "allotrace/hooks/": RECORDING,
    "allotrace/recording/": RECORDING,
    "allotrace/native/recorder/": RECORDING,
    "allotrace/dask/": ("dask", "multiprocess", "replay"),
    "allotrace/demo/": ("recording", "cli", "gpu"),
    "allotrace/doctor/": ("cli", "gpu"),
    "allotrace/export/": ("export", "report", "multiprocess", "cli"),
    "tests/cases/": ("gpu", "test_recordings.py"),
}
ALWAYS = "tests/test_docs.py"  # any move can break a path in the manual


def tests_of(path):
    for part, tests in TESTS_OF.items():
        if path.startswith(part):
            return {f"tests/{name}" for name in tests} | importers_of(part)
    match Path(path).parts:
        case "tests", *_, name if name.startswith("test_") and name.endswith(".py"):
            return {path}
        case "tests", folder, _, *_ if folder not in ("support", "data"):
            return {f"tests/{folder}"}
    return {"tests"}


def importers_of(part):
    module = "allotrace." + part.removeprefix("allotrace/").strip("/").replace("/", ".")
    files = (ROOT / "tests").rglob("test_*.py")
    return {str(file.relative_to(ROOT)) for file in files if module in file.read_text()}


def affected(paths):
    tests = {Path(test) for test in {ALWAYS}.union(*map(tests_of, paths)) if (ROOT / test).exists()}
    return sorted(str(test) for test in tests if tests.isdisjoint(test.parents))


def changed_since(commit):
    """Committed or not, with new files and both names of a renamed one."""
    commands = (
        ["diff", "-z", "--name-only", "--no-renames", "--merge-base", commit],
        ["ls-files", "-z", "--others", "--exclude-standard"],
    )
    names = "".join(subprocess.check_output(["git", *command], cwd=ROOT, text=True) for command in commands)
    return names.split("\0")[:-1]


if __name__ == "__main__":
    print(*affected(changed_since(sys.argv[1] if sys.argv[1:] else "HEAD")))
