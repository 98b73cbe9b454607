"""Freed arrays stay with the process only while it is reusing memory."""

import platform
import re

import pytest

from allotrace.native import heap
from allotrace.native.heap import reusing_memory

KEPT_MIB = """
import numpy as np, psutil
from allotrace.native.bridge import return_freed_memory
from allotrace.native.heap import reusing_memory

def kept(is_returned=False):
    np.ones(128 << 20, np.uint8)
    if is_returned:
        return_freed_memory()
    return (psutil.Process().memory_info().rss - at_start) >> 20

at_start = psutil.Process().memory_info().rss
before = kept()
with reusing_memory():
    first, second, returned = kept(), kept(), kept(True)
print(before, first, second, returned, kept())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries have no such options")
def test_the_next_array_takes_the_place_of_the_last_until_the_work_is_done(python):
    before, first, second, returned, after = map(int, python(KEPT_MIB).stdout.split())
    assert max(before, returned, after) < 32 and 96 < first < 160 and 96 < second < 160


def test_it_lasts_until_the_outermost_use_ends_even_in_an_error():
    with pytest.raises(KeyError), reusing_memory():
        with reusing_memory():
            pass
        assert heap._depth == 1
        raise KeyError
    assert heap._depth == 0


PREPARED_MIB = """
import threading, numpy as np, psutil
from allotrace.native.heap import prepare_memory, reusing_memory

at_start = psutil.Process().memory_info().rss
with reusing_memory():
    prepare_memory(64 << 20)
    meanwhile = np.arange(1 << 20)
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()
    print((psutil.Process().memory_info().rss - at_start) >> 20, meanwhile.sum())
"""
KERNEL = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or KERNEL < (5, 14), reason="it needs MADV_POPULATE_WRITE")
def test_prepared_memory_is_resident_and_keeps_what_is_put_there_meanwhile(python):
    resident, total = map(int, python(PREPARED_MIB).stdout.split())
    assert 32 < resident < 96 and total == (1 << 19) * ((1 << 20) - 1)
