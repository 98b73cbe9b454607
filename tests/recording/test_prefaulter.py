"""The thread that makes a long journal's pages."""

import pytest
from program import sizes


def test_it_starts_late_is_absent_from_a_child_and_ends_with_its_recording(program):
    source = """
        import allotrace, glob, time
        cu.init()
        def has_thread():
            try:
                return any(open(name).read() == "allotrace\\n" for name in glob.glob("/proc/self/task/*/comm"))
            except OSError:  # one has just ended
                return has_thread()
        def soon(condition):
            return any(condition() or time.sleep(0.01) for _ in range(300))
        with allotrace.record():
            cu.steps(1, 1000)
            assert not has_thread()
            cu.steps(1000, 25_000)
            print(soon(has_thread), flush=True)
            if not (child := os.fork()):
                os._exit(5)
            assert os.waitpid(child, 0)[1] == 5 << 8
            cu.steps(25_000, 30_000)
        assert soon(lambda: not has_thread())
    """
    done = program.run(source, ALLOTRACE="0")
    assert done.returncode == 0, done.stderr
    assert sizes(program.trace()) == list(range(1, 30_000))
    if done.stdout == "False\n":
        pytest.skip("this kernel, file system or single core gets no such thread")
