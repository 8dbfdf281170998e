"""Which towers load, from which checkpoints, and what a start without them costs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.media_models import AUDIO, IMAGE, picture, sound
from support.paths import shared
from support.published_configs import SERVED

from snugllm import LLM, SamplingParams
from snugllm._config.media import read_media_spec
from snugllm._config.model.reader import read_spec
from snugllm._config.options import EngineOptions
from snugllm._engine.media_limits import MediaLimits
from snugllm._frontend.media.parts import Attachment, in_parts
from snugllm._frontend.text.chat_template import ChatTemplate
from snugllm._models.towers import Towers, build_modules, stored_names
from snugllm._weights.files import Entry

SMALL = {"device": "cpu", "max_model_len": 256, "kv_cache_memory_bytes": 2**25}
SEEN = {"prompt_token_ids": [IMAGE], "multi_modal_data": {"image": picture()}}
HEARD = {"prompt_token_ids": [AUDIO], "multi_modal_data": {"audio": sound()}}


def answers(llm, prompt):
    (output,) = llm.generate(prompt, SamplingParams(max_tokens=2, ignore_eos=True))
    return output.outputs[0].finish_reason == "length"


def tower_shapes(folder):
    spec = read_media_spec(folder, EngineOptions(folder))
    with torch.device("meta"):
        modules = build_modules(spec, read_spec(folder).hidden_size)
    return spec, {name: tuple(tensor.shape) for name, tensor in modules.state_dict().items()}


@pytest.mark.parametrize("name", [name for name in SERVED if "gemma-4" in name.lower()])
def test_a_published_config_gives_its_towers_also_when_saved_again(name, tmp_path):
    folder = shared(f"gemma4/configs/{name}")
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(tmp_path)
    (spec, shapes), (again, same_shapes) = tower_shapes(folder), tower_shapes(tmp_path)
    assert shapes == same_shapes
    for read in spec, again:
        assert ("audio" in read.modalities) == ("-E" in name or "12B" in name)
        assert read.modalities["image"].bidirectional == ("-E" not in name)
        assert (read.modalities["image"].placeholder, read.soft_tokens) == (258_880, 280)


@pytest.mark.parametrize("name", ["gemma-4-12B-it", "gemma-4-12B-it-qat-w4a16-ct"])
def test_the_published_tensors_of_the_unified_model(name):
    rows = (
        line.split("\t")
        for line in shared(f"gemma4/tensors/{name}.tensors.rebuilt.tsv").read_text().splitlines()
    )
    entries = {tensor: Entry(Path(), dtype, tuple(json.loads(shape))) for tensor, dtype, shape in rows}
    stored = stored_names(*tower_shapes(shared(f"gemma4/configs/{name}")), entries)
    assert set(stored.values()) == {tensor for tensor in entries if "vision" in tensor or "audio" in tensor}


@pytest.mark.parametrize("name", ["E2B.2026-04", "E2B.2026-07", "large.2026-04", "large.2026-07"])
def test_the_published_templates_write_the_placeholders(name):
    parts = [
        {"type": "image_url", "image_url": "a"},
        "Both?",
        {"type": "input_audio", "input_audio": {"data": "b"}},
    ]
    messages = [{"role": "user", "content": parts}]
    template = shared(f"gemma4/templates/chat_template.{name}.jinja").read_text()
    rendered = ChatTemplate(template, {}, ()).render(
        messages, None, {}, add_generation_prompt=True, continue_final_message=False
    )
    assert "user\n<|image|>Both?<|audio|><turn|>" in rendered.text
    assert [attachment.kind for attachment in in_parts(rendered.media)] == ["image", "audio"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shape", ["e2b", "12b"])
def test_dummy_towers_run_in_16_bits(models, shape, dtype):
    llm = LLM(models(shape).folder, load_format="dummy", dtype=dtype, **SMALL)
    assert answers(llm, SEEN) and answers(llm, HEARD)


@pytest.mark.parametrize("shape", ["e2b", "12b"])
def test_memory_is_measured_with_the_largest_inputs(models, shape, monkeypatch):
    llm = LLM(models(shape).folder, **SMALL)
    lengths, encode = [], Towers.__call__
    monkeypatch.setattr(Towers, "__call__", lambda *args: lengths.append(len(encode(*args))))
    llm._engine.runner.media.encode_largest()
    (longest,) = llm._processor.attach([AUDIO], [Attachment("audio", sound(seconds=30))], None).media
    assert lengths == [1120, longest.length]


def test_gemma_3n_says_why_it_takes_no_media(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3n"}')
    with pytest.raises(ValueError, match="Gemma 3n is served without towers"):
        MediaLimits(read_media_spec(tmp_path, EngineOptions(tmp_path))).modality("image", 1)


def test_a_limit_of_zero_leaves_that_tower_out(models):
    llm = LLM(models("e2b").folder, limit_mm_per_prompt={"image": 0}, **SMALL)
    assert set(llm._engine.runner.media.towers._modules) == {"audio_tower", "embed_audio"}
    assert answers(llm, HEARD)
    with pytest.raises(ValueError, match=r"no image input.*limit_mm_per_prompt"):
        answers(llm, SEEN)


def altered(models, folder, change):
    shutil.copytree(models("e2b").folder, folder, dirs_exist_ok=True)
    tensors = {name: change(name, tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None},
        folder / "model.safetensors",
    )
    return folder


def test_a_checkpoint_without_plain_tower_weights_serves_text(models, tmp_path):
    def change(name, tensor):
        return None if "audio" in name else tensor.to(torch.int8) if "embed_vision" in name else tensor

    llm = LLM(altered(models, tmp_path, change), **SMALL)
    assert answers(llm, "Hello")
    for prompt, fault in (HEARD, "lacks"), (SEEN, "quantizes"):
        with pytest.raises(ValueError, match=f"The checkpoint {fault}"):
            answers(llm, prompt)


def test_a_missing_tower_tensor_is_named(models, tmp_path):
    folder = altered(models, tmp_path, lambda name, tensor: None if "output_proj.bias" in name else tensor)
    with pytest.raises(ValueError, match=r"lacks model\.audio_tower\.output_proj\.bias.*language_model_only"):
        LLM(folder, **SMALL)


@pytest.mark.parametrize(
    "option",
    [
        {"limit_mm_per_prompt": {"image": -1}},
        {"limit_mm_per_prompt": {"images": 1}},
        {"limit_mm_per_prompt": 4},
        {"mm_processor_kwargs": {"max_pixels": 9}},
        {"allowed_local_media_path": "/no/such/folder"},
    ],
)
def test_a_bad_option_is_named(models, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        LLM(models("e2b").folder, **option)


TEXT_ONLY = """
import sys
from snugllm import LLM
import snugllm._cli.serve, snugllm._server.app

def serve_text(**options):
    llm = LLM(sys.argv[1], device="cpu", max_model_len=64, **options)
    assert llm.generate("Hello", use_tqdm=False)[0].outputs[0].token_ids
    try:
        llm.generate({"prompt": "<|image|>", "multi_modal_data": {"image": b""}})
    except ValueError as error:
        print(error)

serve_text(language_model_only=True)
assert not sys.modules.keys() & {"transformers", "PIL", "soundfile", "soxr"}
sys.modules["transformers"] = sys.modules["PIL"] = None  # as if they were not installed
serve_text()
"""


def test_text_alone_needs_none_of_the_libraries(models):
    run = subprocess.run(
        [sys.executable, "-c", TEXT_ONLY, models("e2b").folder], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    by_option, by_absence = run.stdout.splitlines()
    assert "language_model_only" in by_option and "pip install 'snugllm[media]'" in by_absence
    assert run.stderr.count("snugllm[media]") == 1
