import numpy as np
import pytest

from allotrace.replay.interleave import Interleaving, call_keys


def test_calls_lie_around_their_rows_and_are_like_them_where_they_have_no_column():
    order = Interleaving(np.array([True, False, True]), call_keys(np.array([2, 0, 2, 2]), np.array([1, 1, 0, 0], bool)))
    plan = {"size": np.array([10, 11, 12]), "thread": np.array([1, 2, 3]), "pool": np.array([5, 5, 5])}
    merged = order.merge(plan, {"size": np.array([100, 101, 102, 103]), "pool": 0})
    assert merged["size"].tolist() == [10, 101, 102, 103, 12, 100]
    assert merged["thread"].tolist() == [1, 1, 3, 3, 3, 3]
    assert merged["pool"].tolist() == [5, 0, 0, 0, 5, 0]
    assert (order.row_of.tolist(), order.calls.tolist()) == ([0, -1, 4], [5, 1, 2, 3])


def test_long_columns_of_zeros_can_be_written_and_one_late_value_is_not_lost():
    count = 300_000
    zeros, late = np.zeros(count, np.int64), (np.arange(count) == count - 1).astype(np.int64)
    order = Interleaving(np.ones(count, bool), call_keys(np.arange(count), np.ones(count, bool)))
    merged = order.merge({"value": zeros, "time": late, "duration": zeros}, {"value": 0, "duration": late})
    merged["value"][5] = 1
    nonzero = {name: np.flatnonzero(column).tolist() for name, column in merged.items()}
    assert nonzero == {"value": [5], "time": [2 * count - 2, 2 * count - 1], "duration": [2 * count - 1]}


def test_a_call_of_no_row_is_refused():
    with pytest.raises(ValueError, match="no row"):
        Interleaving(np.ones(3, bool), call_keys(np.array([3]), np.array([False])))
