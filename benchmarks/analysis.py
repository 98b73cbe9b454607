"""Times commands on made-up traces of several shapes, beside pyarrow reading the same file.

    python benchmarks/analysis.py [--repeat N] [--commands check,summary] [SHAPE or FILE...]

Each figure is of a whole process, start-up included, and is the best of the repeats. The commands that hold all of a
trace need about 200 bytes an event, so name them only for traces that fit.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path


def training(events, **options):
    from synthetic import TrainingRun

    return TrainingRun(events, **{"streams": 4, "live_blocks": 1000} | options)


def short_lived_streams(count, sync_every):
    """Each stream forks from the main one, reads a shared block, fills its own, joins again and is destroyed."""
    from allotrace.trace.builder import TraceBuilder
    from allotrace.trace.schema import Flag, Memory, Op

    builder, shared, own = TraceBuilder(), 1 << 40, 1 << 41
    builder.add(Op.STREAM_CREATE, stream=0, flags=Flag.NON_BLOCKING)
    builder.add(Op.EVENT_CREATE, cuda_event=0)
    for address in (shared, own):
        builder.add(Op.ALLOC, address=address, size=1024, memory=Memory.DEVICE)
        builder.add(Op.MEMSET, address=address, size=1024, memory=Memory.DEVICE, stream=0, flags=Flag.ASYNC)
    pointers = [(address, 0, index, 8, Memory.DEVICE, 0) for index, address in enumerate((shared, own))]
    for stream in range(1, count + 1):
        builder.add(Op.STREAM_CREATE, stream=stream, flags=Flag.NON_BLOCKING)
        builder.add(Op.EVENT_RECORD, stream=0, cuda_event=0)
        builder.add(Op.STREAM_WAIT, stream=stream, cuda_event=0)
        builder.add(Op.LAUNCH, label="scale(float const*, float*)", stream=stream, pointers=pointers)
        builder.add(Op.EVENT_RECORD, stream=stream, cuda_event=0)
        builder.add(Op.STREAM_WAIT, stream=0, cuda_event=0)
        builder.add(Op.STREAM_DESTROY, stream=stream)
        if stream % sync_every == 0:
            builder.add(Op.STREAM_SYNC, stream=0)
    return builder.build()


SHAPES = {
    "1M": partial(training, 1_000_000),
    "10M": partial(training, 10_000_000),
    "1000-streams": partial(training, 3_000_000, streams=1000),
    "short-streams": partial(short_lived_streams, 100_000, sync_every=100),
    "short-streams-no-sync": partial(short_lived_streams, 100_000, sync_every=100_000),
    "million-blocks": partial(training, 10_000_000, live_blocks=1_000_000),
    "100M": partial(training, 100_000_000),
    "1B": partial(training, 1_000_000_000),
}
WHOLE = "import os, allotrace.cli as cli; os.environ['ALLOTRACE_WHOLE_EVENTS'] = str(1 << 31); cli.main()"
COMMANDS = {
    "check": ["-m", "allotrace", "check", "{trace}"],
    "summary": ["-m", "allotrace", "summary", "{trace}"],
    "check-whole": ["-c", WHOLE, "check", "{trace}"],
    "summary-whole": ["-c", WHOLE, "summary", "{trace}"],
    "pyarrow": ["-c", "import sys, pyarrow; pyarrow.ipc.open_file(sys.argv[1]).read_all()", "{trace}"],
    "diff": ["-m", "allotrace", "diff", "{trace}", "{trace}"],
    "report": ["-m", "allotrace", "report", "{trace}", "-o", "{folder}/page.html", "--force"],
    "export": ["-m", "allotrace", "export", "{trace}", "-o", "{folder}/events.parquet", "--force"],
}


def write(shape, path):
    from allotrace.trace.arrow.writer import write_pieces, write_trace

    made = SHAPES[shape]()
    if hasattr(made, "pieces"):
        write_pieces(made.head, made.pieces(), path)
    else:
        write_trace(made, path)
    print(f"{shape}: {len(made):,} events, {path.stat().st_size / len(made):.1f} bytes each", flush=True)


def measure(arguments, repeat):
    figures = []
    for _ in range(repeat):
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            return f"failed with status {os.waitstatus_to_exitcode(status)}"
        figures.append((time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9))
    return "{:6.2f} s  {:6.2f} s of CPU  {:5.2f} GB".format(*map(min, zip(*figures, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES)[:-2], metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--commands", default=",".join(list(COMMANDS)[:5]), help=", ".join(COMMANDS))
    arguments = parser.parse_args()
    print(f"--help: {measure(['-m', 'allotrace', '--help'], 10)}", flush=True)
    for shape in arguments.shapes:
        with tempfile.TemporaryDirectory(prefix="allotrace-") as folder:
            path = Path(folder, "trace.arrow") if shape in SHAPES else Path(shape)
            if shape in SHAPES:
                # In a process of its own, because a child's peak memory starts from its parent's.
                writer = multiprocessing.Process(target=write, args=(shape, path))
                writer.start()
                writer.join()
            for name in arguments.commands.split(","):
                command = [word.format(trace=path, folder=folder) for word in COMMANDS[name]]
                print(f"  {name:14}{measure(command, arguments.repeat)}", flush=True)


if __name__ == "__main__":
    main()
