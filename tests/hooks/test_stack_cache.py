"""A thread remembers the ids of its stacks, and must never give one stack another's."""

import json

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


def test_each_stack_is_the_interpreters_own_however_the_frames_come_and_go(program):
    source = """
    import random
    choose, seen = random.Random(1), []

    def call():
        frame, lines = sys._getframe(1), []
        while frame:
            lines.append(frame.f_lineno)
            frame = frame.f_back
        seen.append(lines), cu.call("cuCtxSynchronize")

    def resumed():
        while True:
            left = yield
            wander(left)

    def large(left):
        a = b = c = d = e = f = g = h = None
        wander(left)

    def deep(left, levels):
        deep(left, levels - 1) if levels else wander(left)

    idle = [resumed() for _ in range(8)]
    for each in idle:
        next(each)

    def wander(left):
        for _ in range(3 if left else 0):
            way = choose.randrange(6)
            if way == 0:
                wander(left - 1)
            elif way == 1:
                wander(left - 1)  # the same frames, from another line
            elif way == 2:
                large(left - 1)
            elif way == 3:
                list(map(wander, [left - 1]))  # through C
            elif way == 4:
                idle.insert(0, generator := idle.pop()), generator.gi_running or generator.send(left - 1)
            else:
                deep(left - 1, choose.choice([1, 2, 140]))
        call()

    wander(6)
    print(seen)
    """
    seen, trace = json.loads(program.run(WATCH + source).stdout), program.trace()
    stacks = [trace.stack(row) for row in trace.events.where(Op.DEVICE_SYNC)]
    lines = [[frame.line for frame in stack if frame.file.endswith("app.py")][1:] for stack in stacks]
    assert len(lines) > 500 and max(map(len, seen)) > 256
    # A stack keeps its innermost 200 frames.
    assert [each[:190] for each in lines] == [each[:190] for each in seen]
