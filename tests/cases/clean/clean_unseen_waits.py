"""The host learns that a copy has ended in ways that make no sync, and then hands the buffer to system calls."""
# expect: nothing
# mode: deep
import tempfile
import threading
import time

import cupy as cp
import cupyx
from kit import ANY, BYTES, N, new_stream, rt, stall, verdict

signal = cp.RawKernel('extern "C" __global__ void signal(volatile int* f) { __threadfence_system(); *f = 1; }', "signal")
signal.compile()
data, stream, other = cp.ones(N, cp.float32), new_stream(), new_stream()
buffer, flag = cupyx.zeros_pinned(N, cp.float32), cupyx.zeros_pinned(1024, cp.int32)
rt.deviceSynchronize()


def by_flag(on=stream):
    signal((1,), (1,), (cp.uint64(flag.ctypes.data),), stream=on)
    while not flag[0]:
        time.sleep(0)


def by_flag_of_another_stream():
    other.wait_event(stream.record())
    by_flag(other)


def by_host_function():
    done = threading.Event()
    stream.launch_host_func(threading.Event.set, done)
    done.wait()


def by_another_thread():
    thread = threading.Thread(target=stream.synchronize)
    thread.start()
    thread.join()


right = True
for wait in (by_flag, by_flag_of_another_stream, by_host_function, by_another_thread):
    for turn in range(40):
        flag[0] = 0
        if turn < 2:
            stall(stream)
        ends = (buffer.ctypes.data, data.data.ptr)
        rt.memcpyAsync(*(ends[::-1] if turn % 2 else ends), BYTES, ANY, stream.ptr)
        wait()
        with tempfile.TemporaryFile(buffering=0) as file:
            right &= file.write(buffer) == BYTES and file.seek(0) == 0 and file.readinto(buffer) == BYTES
        right &= bool((buffer == 1).all())
        rt.deviceSynchronize()
verdict(right)
