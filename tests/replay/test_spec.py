import pytest

from allotrace.errors import UserError
from allotrace.replay import parse_spec
from allotrace.units import GIB, MIB


def test_a_chain_reads_from_the_outside_in():
    prefetch, pool, managed = parse_spec("prefetch:pool,max=1GiB:managed")
    assert (prefetch.name, pool.name, pool.options, managed.name) == ("prefetch", "pool", {"max": GIB}, "managed")
    assert str(prefetch.pool) == "rmm pool"


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("pool:cuda", "pool"),
        (" Pool, MAX = 8gib , initial=0.25GiB", "pool,initial=256MiB,max=8GiB"),
        ("pool,max=1000001", "pool,max=999936"),
        ("prefetch", "prefetch:cuda"),
        ("binning,max=4MiB:pool:async", "binning,max=4MiB:pool:async"),
        ("torch,gc=.80,divisions=8/4/4", "torch,divisions=8/4,gc=0.8"),
        ("torch,expandable=yes", "torch,expandable=true"),
    ],
)
def test_a_spec_reads_back_as_itself(text, canonical):
    assert str(parse_spec(text)) == canonical
    assert parse_spec(canonical) == parse_spec(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no allocator named ''"),
        ("poool", "Did you mean pool"),
        ("pool:", "no allocator named ''"),
        ("pool,size=1GiB", "It takes initial, max"),
        ("pool,max", "one value"),
        ("pool,max=1GiB,max=2GiB", "one value"),
        ("pool,max=lots", "not a size"),
        ("pool,max=-1", "not a size"),
        ("pool,max=9999TiB", "at most 64TiB"),
        ("pool,initial=2GiB,max=1GiB", "above its max"),
        ("managed:pool", "pool:managed"),
        ("pool:torch", "cannot be the upstream"),
        ("torch:managed", "only over cuda"),
        ("arena,size=1KiB", "between 1MiB"),
        ("binning,min=3000", "powers of two"),
        ("fixed,blocks=0", "a count"),
        ("torch,gc=80", "between 0 and 1"),
        ("torch,divisions=3", "power of two"),
        ("torch,segment=4MiB", "above 10MiB"),
        ("torch,max_split=1MiB", "above 20MiB"),
        ("pool:" * 20 + "cuda", "at most 8"),
    ],
)
def test_a_bad_spec_names_its_fault(text, cause):
    with pytest.raises(UserError, match=cause):
        parse_spec(text)


def test_a_pool_starts_as_rmms_does_except_over_managed_memory():
    assert parse_spec("pool").sized(16 * GIB, 0).options == {"initial": 8 * GIB}
    assert parse_spec("pool,max=1GiB").sized(16 * GIB, 0).options == {"initial": GIB, "max": GIB}
    assert parse_spec("pool:managed").sized(16 * GIB, 0).options == {"initial": 16 * MIB}
    assert parse_spec("arena:managed").sized(16 * GIB, 10 * MIB).options == {"size": 36 * MIB}
