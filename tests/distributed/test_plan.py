"""`snugllm plan` for several cards."""

import json

import pytest
from support.exporters import FORMATS
from support.paths import shared

from snugllm._cli import main


@pytest.fixture
def plan(tmp_path, capsys):
    """For 31B in W4A16. Gives the report, or the refusal."""
    config = json.loads(shared("gemma4/configs/gemma-4-31B-it/config.json").read_text())
    config["quantization_config"] = FORMATS["w4a16"].config()
    (tmp_path / "config.json").write_text(json.dumps(config))

    def output(ranks, card, *more):
        flags = f"-tp {ranks} --gpu-memory {card} --max-model-len 32K --kv-cache-dtype int8_per_token_head"
        status, text = (
            main(["plan", str(tmp_path), "--json", *flags.split(), *more]),
            capsys.readouterr(),
        )
        return text.err if status else json.loads(text.out)

    return output


def test_what_31b_holds_on_two_cards(plan):
    assert "Nothing is left for the cache" in plan(2, "3GiB")
    assert plan(2, "11GiB")["offload"]["dense_layers"] > 0
    assert [plan(2, card)["resident_requests"] for card in ("22GiB", "24GiB")] == [13, 16]


def test_sizes_are_for_one_rank(plan):
    one, two, eight = (plan(ranks, "80GiB", "--language-model-only") for ranks in (1, 2, 8))

    assert two["weight_bytes"] == pytest.approx(one["weight_bytes"] / 2, rel=0.001)
    assert two["bytes_per_token"] == one["bytes_per_token"] / 2
    assert eight["bytes_per_token"] > one["bytes_per_token"] / 8  # the four global heads are replicated
