"""As much of several GPUs as one can show: ranks that share it over gloo, and NCCL with a single rank."""

import os
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest
from support.engines import assert_like_the_oracle, generate, open_engine
from support.exporters import FORMATS, export
from support.random_models import random_tokens, save_random_model
from support.tiny import LONGEST_ANSWER, MAX_MODEL_LEN, POOL_BYTES, tiny_cases, tiny_model, user_says

from snugllm import LLM, SamplingParams
from snugllm._distributed.runner import ParallelRunner, start_group
from snugllm._engine.engine import Engine

pytestmark = pytest.mark.gpu

ON_KERNELS = {"device": "cuda", "attention_backend": "TRITON_ATTN"}
LIMITS = {"max_model_len": MAX_MODEL_LEN, "max_num_seqs": 64, "max_num_batched_tokens": 2048}
CAPTURE = """
import os, torch
from snugllm._ops.ranks import DistributedRanks
from snugllm._distributed.board import Board
from snugllm._distributed.rank_messages import Place
from snugllm._distributed.rendezvous import BoardStore, join_ranks

board = Board(lambda entry: board.take(entry))
store = BoardStore(board)
join_ranks(Place(0, 1, 0, "nccl", 0), store)
ranks, x, graph = DistributedRanks(), torch.zeros(2, 8, device="cuda"), torch.cuda.CUDAGraph()
ranks.join(ranks.sum(x + 1), 8, 8)
with torch.cuda.graph(graph, capture_error_mode="thread_local"):
    y = ranks.join(ranks.sum(x + 1), 8, 8)  # only NCCL writes the buffer that this is read from
for value in 2, 5:
    x.fill_(value)
    graph.replay()
    print("replayed", y.unique().tolist(), flush=True)
os._exit(0)
"""


def wrong_answers(llm):
    cases = tiny_cases()
    params = SamplingParams(temperature=0, max_tokens=LONGEST_ANSWER)
    with closing(llm._engine):
        outputs = llm.chat([user_says(case["user"]) for case in cases], params, use_tqdm=False)
    answers = [(case["answer"], output.outputs[0].text) for case, output in zip(cases, outputs, strict=True)]
    return [(wanted, got) for wanted, got in answers if wanted != got]


@pytest.mark.parametrize(
    ("model", "cache", "misses"),
    [("gemma4-dense", "int8_per_token_head", 0), ("gemma4-shared", "int4_per_token_head", 2)],
)
def test_two_ranks_on_one_gpu_answer_every_case(monkeypatch, model, cache, misses):
    monkeypatch.setenv("SNUGLLM_SHARE_GPU", "1")
    options = {"kv_cache_dtype": cache, "kv_cache_memory_bytes": POOL_BYTES, **ON_KERNELS, **LIMITS}

    wrong = wrong_answers(LLM(tiny_model(model), tensor_parallel_size=2, **options))

    assert len(wrong) <= misses, wrong


def test_two_ranks_with_unequal_parts_of_quantized_experts(monkeypatch, tmp_path):
    monkeypatch.setenv("SNUGLLM_SHARE_GPU", "1")
    save_random_model(tmp_path, "gemma4-26b", intermediate_size=160, moe_intermediate_size=224, num_experts=2)
    oracle = export(tmp_path, tmp_path / "w4a16", FORMATS["w4a16"])

    with open_engine(tmp_path / "w4a16", tensor_parallel_size=2, **ON_KERNELS) as engine:
        answers = generate(engine, [random_tokens(length) for length in (3, 150)], 6)

    assert_like_the_oracle(answers, oracle, "cuda")


def test_a_rank_on_nccl_measures_its_memory_and_decodes_in_graphs(monkeypatch):
    def in_a_process(setup):
        assert not setup.enforce_eager
        return ParallelRunner(setup, start_group(setup))

    monkeypatch.setattr("snugllm._frontend.local_model.Engine", partial(Engine, make_runner=in_a_process))

    assert wrong_answers(LLM(tiny_model(), gpu_memory_utilization=0.25, **ON_KERNELS, **LIMITS)) == []


def test_nccl_collectives_replay_from_a_graph():
    environment = os.environ | {"NCCL_SOCKET_IFNAME": "=lo", "PYTHONPATH": os.pathsep.join(sys.path)}

    result = subprocess.run(
        [sys.executable, "-c", CAPTURE], env=environment, capture_output=True, text=True, timeout=120
    )

    assert "replayed [3.0]\nreplayed [6.0]\n" in result.stdout, result.stdout + result.stderr
