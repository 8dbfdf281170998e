"""Finds the optional test data that lies beside the checkout."""

import os
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("SNUGLLM_SHARED", REPO.parent / "shared"))


def shared(relative):
    """A path in the shared data folder. Skips the test where it is absent."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"{relative} is not in the shared data folder")
    return path
