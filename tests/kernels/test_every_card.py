"""The kernels compile for every generation of GPU, in shapes that fit its shared memory."""

import json
import os
import subprocess
import sys

import pytest
from support.paths import REPO

# Compute capability: the KiB of shared memory that one block may have
CARDS = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.mark.parametrize("capability", CARDS)
def test_kernels_compile_and_fit(capability):
    pytest.importorskip("cuda.bindings.nvrtc")
    limit, variant = CARDS[capability] * 1024, list(CARDS).index(capability) % 3
    settings = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "support.compile_for_card", *map(str, (capability, limit, variant))]
    done = subprocess.run(command, cwd=REPO / "tests", env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    needs = json.loads(done.stdout.splitlines()[-1])
    assert {"attend_splits", "_attend_splits", "_attend_items", "_grouped_product", "fused_product"} <= dict(
        needs
    ).keys()
    assert ("unpack_tiles" in dict(needs)) == (capability == 90)
    assert [(name, size) for name, size in needs if size > limit] == []
