import threading
from contextlib import closing

import pytest

from allotrace.multiprocess.threads import as_ready


def test_the_caller_takes_over_what_a_busy_helper_has_not_begun():
    began, freed = threading.Event(), threading.Event()

    def slow():
        began.set()
        return freed.wait(30)

    works = [lambda: began.wait(30), slow, lambda: freed.set() or "third", threading.current_thread]
    results = dict(as_ready(works, 1, threading.Event()))
    assert results == {0: True, 1: True, 2: "third", 3: threading.current_thread()}


def test_a_failure_is_raised_and_stops_the_other_works():
    stop, began, ended = threading.Event(), threading.Event(), []

    def endless():
        began.set()
        ended.append(stop.wait(30))

    works = [lambda: began.wait(30), endless, lambda: 1 // 0]
    with pytest.raises(ZeroDivisionError), closing(as_ready(works, 2, stop)) as results:
        list(results)
    assert ended == [True]
