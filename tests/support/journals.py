"""For tests of long journals: one of every kind of slot, and ways to compare and wait."""

import os
import subprocess
import time

import numpy as np
import psutil

from allotrace.trace.arrow.schema import table_columns
from allotrace.trace.events import COLUMNS
from allotrace.trace.journal.open_journal import OpenJournal
from allotrace.trace.schema import Op
from allotrace.trace.side_tables import text_fields

# New names, stacks, texts and noisy slots keep coming, and the last ones are in the last batch.
VARIED = """
    import allotrace, random, struct
    from allotrace.hooks import native
    chance, kernels, stream, block = random.Random(1), [], cu.stream(), cu.malloc(1 << 20)
    for turn in range(60):
        kernels.append(cu.Kernel(f"kernel_{turn}", 8, 64))
        with allotrace.mark(f"turn {turn}"):
            exec(compile("\\n" * turn + "cu.malloc(turn + 1)", f"part_{turn % 7}.py", "exec"))
            native.add_record("modules", [f"layer {turn}"], struct.pack("i", turn))
            for kernel in chance.choices(kernels, k=5):
                kernel(stream, block, [block + 8 * word if chance.random() < 0.97 else 7 for word in range(8)])
            cu.steps(1 + 150 * turn, 151 + 150 * turn)
        if turn % 9 == 0:
            stream = cu.stream()
            native.notice(f"notice {turn}")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def contents(trace):
    """What a trace says, whatever indexes it gives its texts and stacks."""

    def spelled(table, indexes):
        return np.array([hash(table[index]) for index in range(len(table))] + [0])[indexes].tobytes()

    events = trace.events
    found = {name: getattr(events, name).tobytes() for name in COLUMNS}
    found |= {"name": spelled(trace.names, events.name), "label": spelled(trace.labels, events.label)}
    found["stack"] = spelled(trace.stacks, events.stack)
    for name, dtype in table_columns().items():
        for field, values in ((field, trace.table(name)[field]) for field in dtype.names):
            found[name, field] = spelled(trace.texts, values) if field in text_fields(dtype) else values.tobytes()
    return {key: hash(value) for key, value in found.items()}


def steps_in(trace):
    """The first and last of `cu.steps`, after a check that none between them lacks an event or a pointer."""
    events = trace.events
    launches = events.where(Op.LAUNCH)
    allocations = events.where(Op.ALLOC)
    allocations = allocations[(events.address[allocations] >> np.uint64(44) == 5) & (events.result[allocations] == 0)]
    sizes = events.size[allocations]
    assert (np.diff(sizes) == 1).all() and 0 <= len(sizes) - len(launches) <= 1
    assert 0 <= len(launches) - len(events.where(Op.FREE)) <= 1
    assert (trace.pointers["row"] == launches).all()
    assert (trace.pointers["address"] == events.address[allocations[: len(launches)]]).all()
    return int(sizes[0]), int(sizes[-1])


def copy_sparse(source, target):
    subprocess.run(["cp", "--sparse=always", source, target], check=True)
    return target


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def journal_in(folder):
    return wait_until(lambda: next(folder.glob("*.journal"), None))


def compacted_length(path):
    return int(OpenJournal(path).header()["compacted"])


def compactor_of(path):
    """The process whose command names this journal."""
    wanted = ["allotrace.recording.compact", os.fspath(path)]
    return next(
        (each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[-2:] == wanted), None
    )
