"""The backend for lm-evaluation-harness gives the scores of its `hf` backend."""

import json

import pytest
from support.real_model import real_model

lm_eval = pytest.importorskip("lm_eval")

from lm_eval.tasks import TaskManager  # noqa: E402

import snugllm.lm_eval  # noqa: E402, F401

FACTS = [
    {"question": "The capital of France is", "choices": ["Paris", "a large fish", "Rome"], "label": 0},
    {"question": "Two plus two makes", "choices": ["seven", "four"], "label": 1},
    # Longer than max_length, so it is cut from the left, and its perplexity takes several windows.
    {"question": "One, two, three, four. " * 6 + "One, two,", "choices": ["three", "blue"], "label": 0},
]
ASKING = {"doc_to_text": "question", "doc_to_target": "{{choices[label]}}"}
TASKS = {
    "multiple_choice": {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "label"},
    "loglikelihood": {"doc_to_text": "question", "doc_to_target": " {{choices[label]}}"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "question"},
    "generate_until": ASKING | {"generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False}},
}


def numbers_and_texts(value):
    return (
        [leaf for part in value for leaf in numbers_and_texts(part)]
        if isinstance(value, list | tuple)
        else [value]
    )


@pytest.fixture(scope="module")
def backends():
    arguments = f"pretrained={real_model()},dtype=float32,max_length=40,device=cpu"
    return [
        lm_eval.api.registry.get_model(name).create_from_arg_string(arguments) for name in ("snugllm", "hf")
    ]


@pytest.mark.parametrize("chat", [False, True])
def test_scores_equal_the_hf_backends(backends, chat, tmp_path):
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, FACTS)))
    files = {"data_files": {"test": str(tmp_path / "facts.jsonl")}, "cache_dir": str(tmp_path)}
    data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    tasks = [{"task": kind, "output_type": kind, **data, **task} for kind, task in TASKS.items()]
    manager = TaskManager(include_defaults=False)

    ours, theirs = (
        lm_eval.simple_evaluate(
            backend, tasks=tasks, task_manager=manager, apply_chat_template=chat, bootstrap_iters=0
        )
        for backend in backends
    )

    for kind in TASKS:
        answers = [numbers_and_texts([s["resps"] for s in run["samples"][kind]]) for run in (ours, theirs)]
        assert answers[0] == pytest.approx(answers[1], abs=2e-3), kind
        for metric, score in theirs["results"][kind].items():
            assert ours["results"][kind][metric] == (
                score if isinstance(score, str) else pytest.approx(score, 1e-3)
            )
