from array import array
from copy import deepcopy

from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_runner import fake_layout

from snugllm._kv_cache.eviction import LruEviction
from snugllm._kv_cache.prefix import HashChain, Hit
from snugllm._kv_cache.slabs import SlabPool
from snugllm._kv_cache.tables import SlabTables


def test_slabs_are_reused_blank_first_then_shed_then_least_recently_kept():
    pool = SlabPool(6, LruEviction())
    old, new, shed, blank, held = (pool.take() for _ in range(5))
    pool.release(new, cached=True, kept=True)
    pool.release(old, cached=True, kept=True)
    pool.release(shed, cached=True)
    pool.release(blank, cached=False)
    pool.share(new)
    pool.release(new, cached=True, kept=True)
    pool.share(held)
    pool.release(held, cached=False)

    assert [pool.take() for _ in range(pool.free)] == [blank, shed, old, new]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(slabs=st.integers(2, 30), ends=st.lists(st.integers(1, 400), min_size=1, max_size=5))
def test_growth_succeeds_in_all_groups_or_changes_nothing(slabs, ends):
    layout = fake_layout((20, 16), (None, 48), (None, 32))
    tables = SlabTables(layout, slabs, prefix_caching=True)
    table = tables.open(0, HashChain(array("i", range(400)), tables.index.block_size), Hit(), 400)
    for end in sorted(ends):
        before = deepcopy((vars(tables.pool), table.columns, table.ready))
        grown = tables.grow(table, end)
        updates, _ = tables.take_changes()

        assert grown == (sum(group.slabs_for(end) for group in layout.groups) < slabs)
        if grown:
            assert list(map(len, table.columns)) == [group.slabs_for(end) for group in layout.groups]
        else:
            assert (vars(tables.pool), table.columns, table.ready) == before
            assert len(updates) == 0
