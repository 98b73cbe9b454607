"""A type for each kind of id, so that mypy refuses a block where a row is wanted.

At run time each is `int` itself, so `Row(value)` also converts one of NumPy's integers.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:

    class Row(int):
        """An event's position in its trace."""

    class BlockId(int):
        """Block `k` is the trace's k-th successful allocation."""

    class StreamId(int):
        """Unlike CUDA's handle, never given to a second stream."""

    class PoolId(int):
        """An index into `Meta.pools`, where 0 is CUDA itself."""

    class StackId(int):
        """An index into `Trace.stacks`."""

    class SiteId(int):
        """A call site: an index into `Stacks.frames`."""

    class NoId(Row, BlockId, StreamId, PoolId, StackId, SiteId):
        """The type of NONE, which may stand for any of them."""

else:
    Row = BlockId = StreamId = PoolId = StackId = SiteId = NoId = int
