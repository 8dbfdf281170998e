import logging
from dataclasses import replace

import pytest
import torch

from snugllm._config import host
from snugllm._config.model.spec import LayerSpec, ModelSpec, RopeSpec
from snugllm._errors import ConfigError
from snugllm._ops.host_memory import empty_in_host
from snugllm._runner import device
from snugllm._runner.device import Platform, choose_platform

HEAD_512 = LayerSpec(2, 1, 512, RopeSpec((1.0,), 256), 1.0, 64)
SPEC = ModelSpec("gemma4", (HEAD_512,), 64, 64, 128, 1e-6, "gelu_tanh", True, "bfloat16")
H100, T4 = (9, 0), (7, 5)


@pytest.fixture
def choose(monkeypatch, caplog):
    """Chooses on a machine with the given GPU, or with none."""
    monkeypatch.delenv("VLLM_ATTENTION_BACKEND", raising=False)
    monkeypatch.setattr(device, "find_spec", lambda name: object())
    monkeypatch.setattr(device.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(device.logger, "propagate", False)
    caplog.set_level(logging.INFO, device.logger.name)

    def choose(gpu, device="auto", dtype="auto", backend=None, spec=SPEC, kv_cache_dtype="auto"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: gpu)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some GPU")
        return choose_platform(device, dtype, backend, spec, kv_cache_dtype)

    return choose


@pytest.mark.parametrize(
    ("gpu", "options", "expected", "reason"),
    [
        (None, {}, ("cpu", "float32", "TORCH_SDPA"), "need a GPU"),
        (None, {"dtype": "bfloat16"}, ("cpu", "bfloat16", "TORCH_SDPA"), "need a GPU"),
        (None, {"spec": replace(SPEC, vocab_size=2**40)}, ("cpu", "bfloat16", "TORCH_SDPA"), "need a GPU"),
        (H100, {}, ("cuda", "bfloat16", "TRITON_ATTN"), "every cache format"),
        (H100, {"device": "cpu"}, ("cpu", "float32", "TORCH_SDPA"), "need a GPU"),
        (H100, {"dtype": "float32"}, ("cuda", "float32", "TORCH_SDPA"), "16-bit"),
        (H100, {"backend": "torch_sdpa"}, ("cuda", "bfloat16", "TORCH_SDPA"), "asked for"),
        (H100, {"backend": "TRITON_ATTN"}, ("cuda", "bfloat16", "TRITON_ATTN"), "asked for"),
        (T4, {}, ("cuda", "float16", "TRITON_ATTN"), "float16"),
    ],
)
def test_the_choice_is_logged_with_its_reason(choose, caplog, gpu, options, expected, reason):
    assert choose(gpu, **options) == Platform(*expected)
    (record,) = caplog.records
    assert record.levelname == "INFO" and expected[2] in record.message and reason in record.message


@pytest.mark.parametrize(("stored", "chosen"), [("float16", "float16"), ("float32", "bfloat16")])
def test_a_gpu_runs_in_16_bits(choose, stored, chosen):
    assert choose(H100, spec=replace(SPEC, checkpoint_dtype=stored)).dtype == chosen


@pytest.mark.parametrize("name", ["FLASHINFER", "FLASH_ATTN", "FLEX_ATTENTION"])
@pytest.mark.parametrize(("gpu", "ours"), [(H100, "TRITON_ATTN"), (None, "TORCH_SDPA")])
@pytest.mark.parametrize("by_variable", [False, True])
def test_a_backend_that_cannot_do_head_512_gives_way_to_ours(
    choose, caplog, monkeypatch, name, gpu, ours, by_variable
):
    if by_variable:
        monkeypatch.setenv("VLLM_ATTENTION_BACKEND", name)
    assert choose(gpu, backend=None if by_variable else name).backend == ours
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert name in warning and ours in warning


def test_the_option_wins_over_the_variable(choose, monkeypatch):
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "NONSENSE")
    assert choose(H100, backend="TORCH_SDPA").backend == "TORCH_SDPA"
    with pytest.raises(ConfigError, match="VLLM_ATTENTION_BACKEND"):
        choose(H100)


def test_a_gpu_without_triton_uses_torch(choose, monkeypatch):
    monkeypatch.setattr(device, "find_spec", lambda name: None)
    assert choose(H100).backend == "TORCH_SDPA"


@pytest.mark.parametrize(
    ("gpu", "options", "cause"),
    [
        (H100, {"backend": "FLASH\nATTN"}, "Unknown attention backend"),
        (None, {"backend": "TRITON_ATTN"}, "need a GPU"),
        (H100, {"backend": "TRITON_ATTN", "dtype": "float32"}, "16-bit"),
        (None, {"device": "cuda"}, "sees no GPU"),
        (T4, {"dtype": "bfloat16"}, "Set dtype to float16"),
        (T4, {"kv_cache_dtype": "bfloat16"}, "Set kv_cache_dtype to float16"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line(choose, gpu, options, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        choose(gpu, **options)
    assert "\n" not in str(refusal.value)


def test_memory_that_was_taken_since_the_plan_is_not_pinned(monkeypatch, tmp_path):
    (tmp_path / "meminfo").write_text(f"MemAvailable: {2**20} kB\n")
    monkeypatch.setattr(host, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    with pytest.raises(ConfigError, match="600 MiB more of host memory, and 512 MiB can be spared"):
        empty_in_host([600 * 2**20], torch.uint8, torch.device("cuda"))


@pytest.mark.parametrize(("limit", "dtype"), [("max\n", "float32"), ("100000\n", "bfloat16")])
def test_a_cpu_runs_in_float32_only_if_its_container_has_the_memory(
    choose, monkeypatch, tmp_path, limit, dtype
):
    (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    assert choose(None).dtype == dtype
