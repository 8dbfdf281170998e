"""Black-box checks of the APIs, on trained models."""

import os
import subprocess
import sys

import pytest
from support.paths import shared
from support.server import serving
from support.tiny import POOL_BYTES, tiny_model

from snugllm._config import hub
from snugllm._errors import ConfigError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_server_conforms(tmp_path):
    checks = shared("conformance/test_openai_api.py")
    try:
        hub.fetch(MODEL, what="weights")
    except ConfigError as error:
        pytest.skip(str(error))
    flags = (
        "--device=cpu",
        "--served-model-name=smol",
        "--enable-auto-tool-choice",
        "--tool-call-parser=hermes",
    )
    assert "skipped" not in passes(checks, tmp_path, MODEL, *flags)


def test_agent_apis_conform(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
    flags = "--device=cpu", "--served-model-name=m", f"--kv-cache-memory-bytes={POOL_BYTES}"

    assert "passed" in passes(shared("conformance/agent_apis.py"), tmp_path, tiny_model(), *flags)


def passes(checks, tmp_path, model, *flags):
    with serving(tmp_path / "log", model, *flags) as server:
        result = subprocess.run(
            [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", checks],
            env=os.environ | {"BASE_URL": str(server.http.base_url)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    assert result.returncode == 0, result.stdout
    return result.stdout
