"""Settings for the whole suite."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    # Triton reads this when it is imported, and then runs kernels on CPU tensors.
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_runtest_setup(item):
    if not HAS_GPU and item.get_closest_marker("gpu"):
        pytest.skip("needs a CUDA GPU")
