"""Whatever a file holds, the answer is a result or one TraceError. FUZZ_ROUNDS and FUZZ_SEED make a longer hunt."""

import json
import os
import random
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest
from paths import TESTS
from story import HOST, Story

from allotrace.analysis import Analysis
from allotrace.demo.walkthrough import RECORDING
from allotrace.errors import TraceError
from allotrace.report.text.findings import render_report
from allotrace.report.text.summary import summarize
from allotrace.trace import loading
from allotrace.trace.arrow.writer import to_table, write_trace
from allotrace.trace.events import COLUMNS, Events
from allotrace.trace.metadata import CUDA, Device, Meta, Pool
from allotrace.trace.schema import POINTER, SHAPE, Flag, Memory, Op
from allotrace.trace.stacks import Frame, Stacks
from allotrace.trace.trace import Trace

FIRST = int(os.environ.get("FUZZ_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FUZZ_ROUNDS", "60")))
WILD = np.array([0, 1, -1, -2, 255, 1 << 15, (1 << 31) - 3, -1 << 31, 1 << 32, 1 << 62, (1 << 63) - 1, -1 << 63, -256])


def check_and_summarize(path):
    trace = loading.load_trace(path)
    analysis = Analysis(trace)
    json.dumps([finding.to_json() for finding in analysis.findings])
    assert "\x1b" not in render_report(analysis.findings, analysis.limits).plain
    assert "\x1b" not in summarize(trace, top=8, width=100, ascii_only=False).plain


def try_each(write, path):
    """Returns how many of the files were accepted."""
    accepted = 0
    for seed in SEEDS:
        write(seed)
        try:
            with suppress(TraceError):
                check_and_summarize(path)
                accepted += 1
        except Exception as error:
            raise AssertionError(f"FUZZ_SEED={seed}") from error
    return accepted


def random_trace(seed):
    """Valid columns and no sense: few streams, handles and addresses, so that the events run into each other."""
    random = np.random.default_rng(seed)
    count, wildness = int(random.integers(1, 400)), random.choice([0, 0.02, 0.2])

    def some(values, size=count, wild=False):
        chosen = random.choice(np.array(values, np.int64), size)
        return np.where(wild & (random.random(size) < wildness), random.choice(WILD, size), chosen)

    addresses = (1 << 40) + 256 * np.arange(12)
    events = Events.of(
        count,
        time=np.cumsum(some([0, 1, 10, 1 << 30])),
        duration=some([0, 1, 30, 1 << 61]),
        op=some([*Op, *[Op.ALLOC, Op.FREE, Op.LAUNCH, Op.COPY] * 6]),
        flags=sum(some([flag, *[0] * (1 if flag == Flag.ASYNC else 9)]) for flag in Flag),
        result=some([*[0] * 30, -1, 1, 2, 2, 400, 600, *[700] * (seed % 3 == 0)], wild=True),
        size=some([0, 4, 256, 1000, 4096], wild=True),
        value=some([-1, 0, 1, 2, 256], wild=True),
        thread=some([1, 2], wild=True),
        device=some([0, 0, 0, 1, -1, 1023]),
        stack=some([-1, 0, 1, 2]),
        **{name: some([0, 1, 2]) for name in ("name", "label")},
        **{name: some([0, 0, 0, 1, 2, 3]) for name in ("pool", "within")},
        **{name: some([-1, 0, 1, 2, (1 << 31) - 3]) for name in ("stream", "cuda_event", "origin")},
        graph=some([-1, -1, -1, 0, (1 << 31) - 3]),
        **{name: some(addresses, wild=True) for name in ("address", "source")},
        **{name: some([*Memory, *[Memory.DEVICE] * 8]) for name in ("memory", "source_memory")},
    )
    pointers, shapes = np.zeros(2 * count, POINTER), np.zeros(count // 4, SHAPE)
    for table in (pointers, shapes):
        for name in table.dtype.names:
            table[name] = some(addresses if name == "address" else [0, 1, 2, 8, 64], len(table), wild=True)
        table["row"] = np.sort(random.integers(0, count, len(table)))
    pointers["memory"] = some(list(Memory), len(pointers))
    texts = ["", "f(float*, int const*, float*)", "\x1b[2J[/bold]((<"]
    meta = Meta(
        pools=[CUDA, Pool("rmm", "pool"), Pool("torch", "pinned"), Pool(texts[2], "")],
        devices=[Device(0, texts[2], total_bytes=int(random.choice(WILD[:11])))],
        notices=texts,
        **{name: random.random() < 0.8 for name in ("deep", "ordered", "complete", "from_start")},
    )
    stacks = Stacks.of([[Frame(text, line, text)] for text, line in zip(texts, (0, -5, 1 << 30), strict=True)])
    return Trace(meta, events, pointers, shapes, texts, texts, stacks)


def test_random_events(tmp_path):
    path = tmp_path / "t.arrow"
    assert try_each(lambda seed: write_trace(random_trace(seed), path), path) == len(SEEDS)


def test_a_recording_with_some_values_changed(tmp_path):
    def write(seed):
        trace, random = loading.load_trace(RECORDING), np.random.default_rng(seed)
        for name in random.choice(list(COLUMNS)[1:], 20):
            column = getattr(trace.events, name)
            column[random.integers(len(trace))] = column[random.integers(len(trace))]
        for name in random.choice(["address", "size", "source", "value", "flags", "result"], 3):
            column = getattr(trace.events, name)
            column[random.integers(len(trace))] = random.choice(WILD.astype(column.dtype))
        write_trace(trace, path)

    path = tmp_path / "t.arrow"
    assert try_each(write, path) == len(SEEDS)


def damaged(data, seed):
    chance, data = random.Random(seed), bytearray(data)
    for _ in range(chance.choice([1, 2, 8])):
        at = chance.randrange(12, len(data))
        word = chance.choice([chance.randbytes(1), chance.choice(WILD).tobytes()])
        at -= at % 4 * (len(word) > 1)
        data[at : at + len(word)] = word
    return data[: chance.randrange(len(data))] if chance.random() < 0.05 else data


def write_table(table, path, compression=None):
    with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as file:
        file.write_table(table)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_damaged_bytes_of_a_trace(tmp_path, compression):
    write_table(to_table(random_trace(1)), path := tmp_path / "t.arrow", compression)
    data = path.read_bytes()
    assert 0 < try_each(lambda seed: path.write_bytes(damaged(data, seed)), path) < len(SEEDS)


def test_damaged_bytes_of_a_journal(program):
    program.run("""
        from allotrace.hooks import native
        native.note("pool", "rmm pool")
        for _ in range(10):
            cu.Kernel("_Z4fillPf", 8, 16)(cu.stream(), block := cu.malloc(64), [block, 7])
            cu.call("cuMemsetD2D8_v2", block, 16, 0, 8, 4)
        os._exit(0)
    """)
    data, path = (program.folder / program.files()[0]).read_bytes().rstrip(b"\0") + bytes(96), program.folder / "copy"
    assert 0 < try_each(lambda seed: path.write_bytes(damaged(data, seed)), path) < len(SEEDS)


def test_a_compression_bomb_is_refused(tmp_path):
    table = to_table(random_trace(0)).slice(0, 1)
    table = table.append_column("padding", pa.array([bytes(200 << 20)]))
    write_table(table, tmp_path / "bomb.arrow", "zstd")
    with pytest.raises(TraceError, match="unpacks to over 1,000 times its size"):
        loading.load_trace(tmp_path / "bomb.arrow")


def test_the_most_regular_trace_is_no_bomb(tmp_path):
    write_trace(Trace(Meta(), Events.of(2_000_000, time=np.arange(2_000_000))), tmp_path / "t.arrow")
    assert len(loading.load_trace(tmp_path / "t.arrow")) == 2_000_000


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
@pytest.mark.parametrize("path", [RECORDING, TESTS / "data/rmm_training.dev0.csv"])
def test_piped_input(allotrace, name, path):
    command = [sys.executable, "-m", "allotrace", "summary", "--json", name]
    done = subprocess.run(command, input=path.read_bytes(), capture_output=True)
    assert json.loads(done.stdout) == json.loads(allotrace("summary", "--json", path).stdout)


@pytest.mark.parametrize(("data", "cause"), [(b"", "- is empty."), (b"ARROW1\0\0", "- is cut short after 8 bytes")])
def test_bad_piped_input(data, cause):
    done = subprocess.run([sys.executable, "-m", "allotrace", "check", "-"], input=data, capture_output=True)
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1) and cause in done.stderr.decode()


def test_a_failed_upload_of_pointers_reaches_nothing():
    story = Story()
    table, block = story.malloc(), story.malloc()
    story.copy(table, HOST, pointers=[(block.address, 0, 0, 8, block.memory, 0)], result=1)
    story.launch(story.default, table)
    assert len(Analysis(story.trace()).uploads.row) == 0


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_damaged_bytes_of_a_trace_with_no_index_and_no_metadata(tmp_path, new):
    table = to_table(random_trace(1)).replace_schema_metadata()
    table = table.set_column(3, "name", table["name"].cast(pa.string()).cast(pa.string_view()))
    with new(path := tmp_path / "t.arrow", table.schema) as file:
        file.write_table(table, 100)
    data = path.read_bytes()[:-8]
    assert 0 < try_each(lambda seed: path.write_bytes(damaged(data, seed)), path) < len(SEEDS)
