"""A thread remembers the ids of its stacks, and must never give one stack another's."""

from allotrace.trace.schema import Op

WATCH = """
    import allotrace.hooks.facts.tasks as tasks
    tasks.attach(sys)  # as the import of a pool's library does
"""


def innermost_own(trace, row):
    return next(frame for frame in trace.stack(row) if frame.file.startswith("made"))


def test_code_that_takes_the_address_of_dead_code(program):
    source = """
    names, addresses = [f"made{size}" for size in range(1, 41)], set()
    for size, name in enumerate(names, 1):
        exec(code := compile("cu.malloc(size)", name, "exec"))
        addresses.add(id(code))
        del code
    assert len(addresses) < len(names) or "LD_PRELOAD" in os.environ
    """
    trace = program.record(WATCH + source)
    files = [innermost_own(trace, row).file for row in trace.events.where(Op.ALLOC)]
    assert files == [f"made{size}" for size in range(1, 41)]


def test_more_stacks_than_a_thread_remembers(program):
    source = """
    code = compile("cu.call('cuCtxSynchronize')\\n" * 8500, "made", "exec")
    exec(code), exec(code)
    """
    trace = program.record(WATCH + source)
    lines = [innermost_own(trace, row).line for row in trace.events.where(Op.DEVICE_SYNC)]
    assert lines == [*range(1, 8501)] * 2
