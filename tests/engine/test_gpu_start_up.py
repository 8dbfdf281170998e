"""Start-up on a GPU leaves nothing for requests to discover."""

import pytest
from support.engines import generate, open_engine
from support.random_models import random_tokens, save_random_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_no_request_waits_for_a_kernel_to_compile(tmp_path, monkeypatch, quantization):
    import triton

    from snugllm._ops.gpu import nvrtc

    # Sizes of its own, so that no other test has compiled this model's kernels already.
    save_random_model(tmp_path, "gemma4-26b", hidden_size=160 if quantization else 224, num_attention_heads=6)
    limits = {"max_num_seqs": 40, "max_num_batched_tokens": 700, "max_model_len": 1024}
    if quantization is None:  # the kernels compile with a trial pool, and then serve the real one
        limits["kv_cache_memory_bytes"] = None
        monkeypatch.setattr("snugllm._runner.torch_runner.measure_cache_bytes", lambda *_: 2**26)
    with open_engine(
        tmp_path, "cuda", kv_cache_dtype="int4_per_token_head", quantization=quantization, **limits
    ) as engine:
        compiled = []
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **what: compiled.append(what["repr"])
        )
        monkeypatch.setattr(nvrtc, "CudaKernel", lambda card, source, name, *_, **__: compiled.append(name))
        for lengths in [1], [9], [41], [1000], [3, 17, 150], [8] * 40, range(1, 120, 2):
            prompts = [random_tokens(length, seed=length + index) for index, length in enumerate(lengths)]
            answers = generate(
                engine, prompts, 5, temperature=1.0, top_k=2, presence_penalty=len(lengths) % 2
            )
            assert all(len(answer.tokens) == 5 for answer in answers)
    assert compiled == []
