"""What a replay says of running out of memory, against what then happens on the GPU."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from limited_programs import PROGRAMS
from paths import TESTS

import allotrace
from allotrace.replay import replay
from allotrace.trace.loading import load_trace

pytestmark = pytest.mark.gpu

CASES = TESTS / "cases"
LIMITED = ["oom_fragmented", "shortest_batches_first", "oom_pool_in_two_slabs", "oom_cupy_chunk_pinned"]
ON_A_FULL_CARD = ["oom_idle_pool", "oom_pending_frees", "oom_other_process"]


def run(*arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": str(CASES), **environment}
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)


def record(trace, *arguments):
    run(*arguments, ALLOTRACE="1", ALLOTRACE_OUT=str(trace))
    return trace


def applied(source, change):
    """The program, its arguments and its environment once a user has done what the remedy says."""
    if setting := re.fullmatch(r"set (\w+)=(.+)", change):
        return source, [], dict([setting.groups()])
    if change.startswith("stop the card's other processes"):
        return source, ["--fixed"], {}
    if sizes := re.findall(r"(\w+_pool_size)=(\d+(?: << \d+)?)", change):
        for name, size in sizes:
            source = re.sub(rf"{name}=[^,)]+", f"{name}={size}", source)
        return source, [], {}
    if place := re.search(r"(?:call (.+)|cudaStreamSynchronize,) before \S+:(\d+)", change):
        lines, at = source.splitlines(), int(place[2]) - 1
        indent = re.match(" *", lines[at])[0]
        return "\n".join([*lines[:at], indent + (place[1] or "stream.synchronize()"), *lines[at:]]), [], {}
    code = (
        change.removeprefix("call ")
        .rpartition(": ")[2]
        .replace("cupy.cuda.set_allocator(rmm", "__import__('cupy').cuda.set_allocator(rmm")
    )
    return (
        re.sub(r"(?m)^.*(set_per_process_memory_fraction|set_limit|reinitialize)\(.*$", rf"\g<0>\n{code}", source),
        [],
        {},
    )


@pytest.mark.parametrize("case", LIMITED + ON_A_FULL_CARD)
def test_each_remedy_does_what_was_said_of_it(case, tmp_path):
    program = CASES / "bugs" / f"{case}.py"
    found = allotrace.open(record(tmp_path / f"{case}.arrow", program)).findings
    [remedies] = [finding.remedies for finding in found if finding.kind == "out-of-memory"]

    def works(number):
        source, arguments, environment = applied(program.read_text(), remedies[number].change)
        (changed := tmp_path / f"changed_{number}.py").write_text(source)
        done = run(changed, *arguments, **environment)
        print(case, remedies[number], done.stdout, done.stderr[-200:])
        return "result: right" in done.stdout

    with ThreadPoolExecutor(8 if case in LIMITED else 1) as pool:
        assert list(pool.map(works, range(len(remedies)))) == [remedy.fits for remedy in remedies]
    assert remedies[0].fits


def test_a_replay_ends_as_the_run_did_under_every_limit_and_setting(tmp_path):
    def parting(name):
        trace = load_trace(record(tmp_path / f"{name}.arrow", TESTS / "support" / "limited_programs.py", name))
        result = replay(trace, backend="model")
        assert result.ok == (name == "torch_async"), name
        return result.agreement.parting

    with ThreadPoolExecutor(9) as pool:
        assert dict(zip(PROGRAMS, pool.map(parting, PROGRAMS), strict=True)) == dict.fromkeys(PROGRAMS, "")
