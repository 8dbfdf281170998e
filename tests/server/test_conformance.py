"""The black-box checks that vLLM passes, on a trained chat model."""

import os
import subprocess
import sys

import pytest
from support.paths import shared
from support.server import serving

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
    with serving(tmp_path / "log", MODEL, *flags) as server:
        result = subprocess.run(
            [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", checks],
            env=os.environ | {"BASE_URL": str(server.http.base_url)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout
