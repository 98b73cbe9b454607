"""Programs that make stream after stream, past the point at which new streams continue the lanes of old ones."""

import pytest
from story import Story

from allotrace.trace.schema import Op


@pytest.mark.parametrize("joins_last", [True, False])
def test_a_race_is_still_told_from_order_after_many_unsynced_streams(joins_last):
    story = Story()
    main, block = story.stream(), story.malloc()
    for turn in range(1000):
        story.follow(stream := story.stream(), main)
        story.memset(block, stream)
        if joins_last or turn < 999:
            story.follow(main, stream)
        story.add(Op.STREAM_DESTROY, "cudaStreamDestroy", stream=stream)
    story.memset(block, main)
    assert story.alarms() == ([] if joins_last else ["data-race"])
