"""Settings for the whole suite."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    # Triton reads this when it is imported, and then runs kernels on CPU tensors.
    os.environ.setdefault("TRITON_INTERPRET", "1")

# JAX reads these when it is imported. It gets a mesh of two CPUs, and leaves a GPU's memory to others.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_runtest_setup(item):
    if not HAS_GPU and item.get_closest_marker("gpu"):
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """The folder of a toy model that all tests share, so none may change it."""
    from support.toy import save_toy_model

    save_toy_model(folder := tmp_path_factory.mktemp("toy"))
    return folder
