"""RMM's DeviceBuffer follows a null pointer if it is asked for its address before its allocation has succeeded."""

from allotrace.hooks.facts.arrays import Array, _rmm_buffer


class DeviceBuffer:
    __slots__ = ("__weakref__", "inner")
    ptr = property(lambda self: self.inner[0])
    size = property(lambda self: self.inner[1])


def test_a_buffer_is_read_only_once_it_has_its_memory():
    buffer = DeviceBuffer()
    assert _rmm_buffer(DeviceBuffer, buffer) == Array(0, 0)
    buffer.inner = (4096, 100)
    assert _rmm_buffer(DeviceBuffer, buffer) == Array(4096, 100)
