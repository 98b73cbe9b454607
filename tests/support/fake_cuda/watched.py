"""Kernels that make accesses, for kernels mode; see sanitizer.cpp."""

import ctypes
import itertools
from contextlib import contextmanager

import fake_cuda as cu

_graphs = itertools.count(0x7000_0000, 0x1_0000)
_capture = None


def _accesses(kind):
    def make(address, threads=1, size=4, step=None, pc=0, unused=0):
        """Thread i touches `size` bytes at `address + i * step`. `unused` has a bit for each byte to leave out."""
        return kind, address, size, threads, size if step is None else step, pc, unused

    return make


read, write, atomic = map(_accesses, range(3))


class Kernel(cu.Kernel):
    def __init__(self, name, cubin=b""):
        super().__init__(name, *[8] * 4)
        cu.init()
        cu.library().fake_load(ctypes.byref(self), cubin, ctypes.c_size_t(len(cubin)))

    @property
    def is_patched(self):
        return bool(cu.library().fake_is_patched(ctypes.byref(self)))

    def begin(self, node=0):
        cu.library().fake_begin(ctypes.byref(self), ctypes.c_void_p(node))

    def run(self, accesses, node=0, seconds=0):
        table, sizes = cu.words(*itertools.chain(*accesses)), map(ctypes.c_uint64, (len(accesses), int(seconds * 1e9)))
        cu.library().fake_run(ctypes.byref(self), ctypes.c_void_p(node), table, *sizes)

    def __call__(self, stream, arguments, *accesses, seconds=0, faults=False):
        apart = [cu.words(argument) for argument in [*arguments, 0, 0, 0, 0]]
        table = cu.words(*map(cu.address_of, apart))
        with cu.during(
            "cuLaunchKernel", cu.address_of(self), 2, 1, 1, 64, 1, 1, 0, stream, cu.address_of(table), 0, layout="Q7I3Q"
        ):
            if _capture:
                _capture.nodes.append((self, accesses))
                cu.library().fake_captured(ctypes.byref(self), ctypes.c_void_p(_capture.handle + len(_capture.nodes)))
            else:
                self.begin()
                self.run(accesses, seconds=seconds)
            if faults:
                cu.library().fake_fault()


class Graph:
    def __init__(self):
        self.handle, self.nodes = next(_graphs), []

    def launch(self, stream, seconds=0):
        with cu.during("cuGraphLaunch", self.handle + 0x8000, stream):
            for number, (kernel, _) in enumerate(self.nodes, 1):
                kernel.begin(self.handle + 0x10_0000 + number)  # a copy of the node, with the same grid id
            for number, (kernel, accesses) in enumerate(self.nodes, 1):
                kernel.run(accesses, self.handle + number, seconds)


@contextmanager
def capture(stream):
    global _capture
    cu.call("cuStreamBeginCapture_v2", stream, 0)
    cu.library().fake_capture(ctypes.c_void_p(stream))
    graph = _capture = Graph()
    yield graph
    _capture, handle = None, cu.words(graph.handle)
    cu.library().fake_capture(None)
    cu.call("cuStreamEndCapture", stream, cu.address_of(handle))
    cu.create("cuGraphInstantiateWithFlags", graph.handle + 0x8000, graph.handle, 0)
