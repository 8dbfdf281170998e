"""An engine is billed for its own memory, whatever other processes do on the GPU while it starts."""

import pytest

from snugllm._runner.memory import Reading

GIB = 2**30


@pytest.mark.parametrize(("free", "billed"), [(49, 11), (20, 12), (70, 10)], ids=["alone", "took", "freed"])
def test_other_processes_hardly_change_the_bill(free, billed):
    start = Reading(free=60 * GIB, in_torch=3 * GIB)
    assert Reading(free * GIB, 13 * GIB).taken_since(start) == billed * GIB
