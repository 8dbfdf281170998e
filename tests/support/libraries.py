"""Imports the libraries that serve as oracles."""

import importlib
import sys
from contextlib import suppress

import pytest


def import_offline(name):
    """PEFT imports bitsandbytes, which would then ask the hub for a kernel."""
    with pytest.MonkeyPatch.context() as patch, suppress(ImportError):
        patch.setitem(sys.modules, "kernels", None)
        importlib.import_module("bitsandbytes")
    return pytest.importorskip(name)
