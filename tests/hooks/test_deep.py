"""The parts of deep recording that run on the host: page guards, structures, and the watch on free()."""

import signal
import textwrap

import pytest
from program import only

from allotrace.analysis import Analysis
from allotrace.trace.schema import Op

pytestmark = pytest.mark.usefixtures("finished_here")

PINNED = """
    import mmap
    memory = mmap.mmap(-1, 1 << 16)
    pinned = cu.malloc(1 << 16, "cuMemHostAlloc", at=ctypes.addressof(ctypes.c_char.from_buffer(memory)))
    device, s = cu.malloc(1 << 16), cu.stream()
    cu.call("cuMemsetD8Async", device, 0, 1 << 16, s); cu.stall(s)
"""
UPLOAD = 'cu.call("cuMemcpyHtoDAsync_v2", device, pinned, 1 << 16, s)'
DOWNLOAD = 'cu.call("cuMemcpyDtoHAsync_v2", pinned, device, 1 << 16, s)'
SYSTEM_CALLS = 'open("file", "wb", 0).write(memory), open("file", "rb", 0).readinto(memory)'


def run(program, source):
    done = program.run(textwrap.dedent(PINNED) + textwrap.dedent(source), ALLOTRACE="deep")
    findings = [finding for finding in Analysis(program.trace()).findings if finding.severity != "note"]
    return done, findings


def lines(op):
    return [frame.line for frame in op.stack if frame.file.endswith("app.py")]


def test_fresh_pinned_memory_holds_poison(program):
    assert run(program, "print(memory[:8].hex(), memory[-4:].hex())")[0].stdout == "ad0b2b1aad0b2b1a ad0b2b1a\n"


@pytest.mark.parametrize(
    ("copy", "access", "role"),
    [
        ('"cuMemcpyHtoDAsync_v2", device, pinned', "memory[5000] = 7", "write"),
        ('"cuMemcpyHtoDAsync_v2", device, pinned', "memory[5000]", None),
        ('"cuMemcpyDtoHAsync_v2", pinned, device', "memory[5000]", "read"),
        ('"cuMemcpyDtoHAsync_v2", pinned, device', "cu.finish(s); memory[5000]", None),
    ],
)
def test_the_host_s_access_is_caught_on_its_line_and_goes_through(program, copy, access, role):
    done, findings = run(program, f"cu.call({copy}, 1 << 16, s)\n{access}\nmemory[5001] = 9; print(memory[5001])")
    assert (done.returncode, done.stdout) == (0, "9\n")
    on_line = [finding.ops[0].role for finding in findings if lines(finding.ops[0]) == [8]]
    assert on_line == ([role] if role else [])


def test_system_calls_work_beside_a_copy_and_after_it(program):
    source = """
        zeros = open("/dev/zero", "rb", buffering=0)
        cu.call("cuMemcpyHtoDAsync_v2", device, pinned, 10_000, s)
        assert zeros.readinto(memoryview(memory)[10_000:]) == (1 << 16) - 10_000
        cu.finish(s), cu.call("cuStreamSynchronize", s)
        assert zeros.readinto(memory) == 1 << 16
    """
    done, findings = run(program, source)
    assert (done.returncode, findings) == (0, [])


@pytest.mark.parametrize("copy", [UPLOAD, DOWNLOAD], ids=["upload", "download"])
def test_a_buffer_is_the_programs_again_however_it_learns_that_the_copy_ended(program, copy):
    """More rounds than there are gates, so each must come back. The last access shows that guarding still works."""
    source = f"""
        signal_host = cu.Kernel("signal", 8)
        for turn in range(300):
            {copy}, signal_host(s, 0)
            thread = threading.Thread(target=cu.finish, args=[s])
            thread.start(), thread.join()
            assert ({SYSTEM_CALLS}) == (1 << 16, 1 << 16)
            memory[0] = 1
            cu.stall(s)
        {copy}
        memory[0] = 2
    """
    done, findings = run(program, source)
    assert done.returncode == 0, done.stderr
    assert [(finding.count, lines(finding.ops[0])) for finding in findings] == [(1, [17])]


def test_a_copy_that_ends_at_once_stays_guarded_for_a_while(program):
    source = f"""
        import time
        cu.finish(s)
        began = time.monotonic()
        {DOWNLOAD}
        time.sleep(0.005)
        memory[0]
        print(time.monotonic() - began)
    """
    done, findings = run(program, source)
    if float(done.stdout) >= 0.05:
        pytest.skip("this machine was too busy to reach the access within the hold")
    assert [finding.kind for finding in findings] == ["data-race"]


def test_a_device_fault_lifts_the_guards(program):
    done, _ = run(program, f"{DOWNLOAD}\ncu.call('cuStreamSynchronize', s, result=700)\n{SYSTEM_CALLS}")
    assert done.returncode == 0, done.stderr


def test_a_forked_child_has_no_guards_and_leaves_its_parents(program):
    source = f"""
        {UPLOAD}
        if not os.fork():
            {SYSTEM_CALLS}
            sys.exit(5)
        memory[0] = os.wait()[1] >> 8
        print(memory[0])
    """
    done, findings = run(program, source)
    assert (done.stdout, [finding.kind for finding in findings]) == ("5\n", ["data-race"])


def test_an_unrelated_sync_leaves_an_unfinished_copy_guarded(program):
    source = """
        cu.call("cuMemcpyHtoDAsync_v2", device, pinned, 1 << 16, s)
        cu.call("cuStreamSynchronize", cu.stream())
        memory[0] = 1
    """
    assert [finding.kind for finding in run(program, source)[1]] == ["data-race"]


@pytest.mark.parametrize("before", ["", "import faulthandler; faulthandler.enable()"])
@pytest.mark.parametrize("after", ["", "import faulthandler; faulthandler.enable()"])
def test_the_program_s_own_crash_stays_a_crash(program, before, after):
    done, _ = run(
        program,
        f"{before}\n{UPLOAD}\n{after}\n{UPLOAD}\nmemory[0] = 1\nprint('alive', flush=True)\nctypes.string_at(8)",
    )
    assert (done.returncode, done.stdout) == (-signal.SIGSEGV, "alive\n")
    assert ("Fatal Python error" in done.stderr) == bool(before or after)


def test_a_structure_is_followed_to_host_memory(program):
    source = """
        host = mmap.mmap(-1, 4096)
        table = (ctypes.c_uint64 * 64).from_address(pinned)
        table[1], table[32 + 2] = pinned + 256, ctypes.addressof(ctypes.c_char.from_buffer(host))
        cu.Kernel("visit", 8)(s, pinned)
        cu.call("cuStreamSynchronize", s, result=700)
    """
    findings = run(program, source)[1]
    assert [finding.kind for finding in findings] == ["host-pointer", "device-fault"]
    assert "by the offsets +272," in findings[0].message


def test_cuda_s_memory_given_to_free_is_recorded_before_the_crash(program):
    source = """
        ctypes.pythonapi.PyMem_RawFree(ctypes.c_void_p(pinned + 16))
    """
    done, findings = run(program, source)
    assert done.returncode < 0
    assert [(finding.kind, lines(finding.ops[0])) for finding in findings] == [("invalid-free", [8])]


def test_a_crash_on_a_destroyed_stream_before_any_callback_is_recorded(program):
    done = program.run("""
        memory = cu.words(8)
        s = cu.stream(handle=cu.address_of(memory))
        cu.call("cuStreamDestroy_v2", s)
        cu.library().fake_follow(ctypes.c_void_p(s))
    """)
    trace = program.trace()
    (finding,) = Analysis(trace).findings
    assert done.returncode == -signal.SIGSEGV
    assert (finding.kind, finding.ops[0].event, lines(finding.ops[0])) == ("invalid-handle", only(trace, Op.CALL), [5])
