"""torch.profiler as a guest of the recorder's subscription. A stand-in makes the calls to CUPTI that it makes."""

import os
import subprocess

import fake_cuda
import pytest
from program import ops, sizes

# The parts of CUPTI that the fake driver lacks.
REST = """
extern "C" int cuptiUnsubscribe(void*);
extern "C" int cuptiEnableDomain(unsigned, void*, int) { return 999; }
extern "C" int cuptiFinalize() { return cuptiUnsubscribe(nullptr); }
"""
PROFILER = """
#include <cupti.h>
static CUpti_SubscriberHandle handle;
static int seen;
static void count(void* counter, CUpti_CallbackDomain, CUpti_CallbackId, const void*) { ++*static_cast<int*>(counter); }
extern "C" {
int subscribe() { return cuptiSubscribe(&handle, count, &seen); }
int enable(int on, CUpti_CallbackDomain domain, int id) { return cuptiEnableCallback(on, handle, domain, id); }
int enable_domain(int on, CUpti_CallbackDomain domain) { return cuptiEnableDomain(on, handle, domain); }
int tear_down() { return cuptiUnsubscribe(handle) || cuptiFinalize(); }
int calls() { return seen / 2; }
}
"""
LOAD = """
    import allotrace
    from allotrace.hooks import native
    cu.init()
    profiler, alloc = ctypes.CDLL(os.environ["PROFILER"]), cu.callback_ids()["cuMemAlloc_v2"]
    native.blocking_recorder().allotrace_share_cupti(b"libprofiler.so")
"""
TAKEN = 39


@pytest.fixture(scope="module")
def profiler(tmp_path_factory, fake_driver):
    folder = tmp_path_factory.mktemp("profiler")
    compile = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", f"-I{fake_cuda.headers()}", "-xc++", "-", "-xnone"]
    for name, source, others in (("librest.so", REST, []), ("libprofiler.so", PROFILER, [folder / "librest.so"])):
        subprocess.run([*compile, *others, fake_driver, "-o", folder / name], input=source, text=True, check=True)
    return str(folder / "libprofiler.so")


def test_each_gets_the_calls_that_it_asked_for(program, profiler):
    source = """
    assert profiler.subscribe() == profiler.enable(1, *alloc) == 0
    profiler.enable(1, *cu.callback_ids()["cuCtxGetCurrent"])
    cu.call("cuMemFree_v2", cu.malloc(1))
    cu.call("cuCtxGetCurrent", 0, result=1)
    assert profiler.calls() == 2
    profiler.enable(0, *alloc)
    cu.malloc(2)
    assert profiler.calls() == 2
    """
    trace = program.record(LOAD + source, PROFILER=profiler)
    assert (ops(trace), trace.meta.ordered, trace.meta.notices) == (["alloc", "free", "alloc"], True, [])


def test_the_recording_outlasts_the_profilers_teardown(program, profiler):
    source = """
    for size in (1, 3):
        assert profiler.subscribe() == profiler.enable_domain(1, cu.DRIVER) == 0
        cu.malloc(size)
        assert profiler.tear_down() == 0
        cu.malloc(size + 1)
    assert profiler.calls() == 2
    """
    assert sizes(program.record(LOAD + source, PROFILER=profiler)) == [1, 2, 3, 4]


def test_the_profiler_outlasts_a_recording_and_lets_the_next_one_in(program, profiler):
    source = """
    with allotrace.record("first.arrow"):
        assert profiler.subscribe() == profiler.enable(1, *alloc) == 0
        cu.malloc(1)
    cu.malloc(2)
    with allotrace.record("second.arrow"):
        cu.malloc(3)
    assert (profiler.calls(), profiler.tear_down(), cu.library().fake_has_subscriber()) == (3, 0, 0)
    """
    done = program.run(LOAD + source, PROFILER=profiler, ALLOTRACE="0")
    assert done.returncode == 0, done.stderr
    assert [sizes(program.trace(f"{name}.arrow")) for name in ("first", "second")] == [[1], [3]]


@pytest.mark.parametrize(("mode", "result"), [("pools", 0), ("deep", TAKEN)])
def test_other_modes_leave_the_answer_to_cupti(program, profiler, mode, result):
    done = program.run(LOAD + "    print(profiler.subscribe())", PROFILER=profiler, ALLOTRACE=mode)
    assert done.stdout == f"{result}\n", done.stderr
