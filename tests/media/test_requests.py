"""What users send, to `LLM` and to the server."""

import base64
import io
import os
from concurrent.futures import ThreadPoolExecutor
from time import sleep
from unittest import mock

import pytest
from support.media_models import AUDIO, BOI, EOI, IMAGE, RATE, encoded, picture, sound
from support.server import CHAT, serving
from support.toy import BOS

from snugllm import LLM, SamplingParams
from snugllm._kv_cache.capacity import budget_for

SMALL = {"device": "cpu", "max_model_len": 512, "kv_cache_memory_bytes": 2**26}
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(models):
    return LLM(models("12b").folder, limit_mm_per_prompt={"audio": 1, "video": 0}, **SMALL)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def server(models, files):
    flags = "--device=cpu --max-model-len=512 --allowed-media-domains 127.0.0.1 --limit-mm-per-prompt image=2"
    with (
        mock.patch.dict(os.environ, no_proxy="*"),
        serving(
            files / "log", models("12b").folder, *flags.split(), f"--allowed-local-media-path={files}"
        ) as running,
    ):
        yield running


def said(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": "See "}, *parts]}]


def image_part(source):
    url = source if isinstance(source, str) else f"data:image/png;base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def audio_part(samples):
    file = io.BytesIO()
    pytest.importorskip("soundfile").write(file, samples, RATE, "FLOAT", format="WAV")
    return {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"},
    }


def score(outputs):
    return outputs[0].outputs[0].cumulative_logprob


def served_score(server, messages, **fields):
    reply = server.post(
        CHAT, messages=messages, temperature=0, max_tokens=3, logprobs=True, ignore_eos=True, **fields
    )
    return sum(entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"])


def test_every_way_to_send_media_gives_one_answer(llm, server, site, files):
    data = {"image": picture(), "audio": (sound(), RATE)}
    (first,) = llm.generate({"prompt": "user: See <|image|><|audio|><end>", "multi_modal_data": data}, GREEDY)
    expected = pytest.approx(score([first]), abs=1e-3)
    widened = {"prompt_token_ids": first.prompt_token_ids, "multi_modal_data": data}
    assert score(llm.generate(widened, GREEDY)) == expected

    file, heard = encoded(picture()), audio_part(sound())
    for seen in image_part(file), {"type": "image_pil", "image_pil": picture()}:
        assert score(llm.chat(said(seen, heard), GREEDY)) == expected
    assert score(llm.chat(said(image_part(encoded(picture(1))), heard), GREEDY)) != expected

    site.files["/cat"] = file
    (files / "cat").write_bytes(file)
    for source in file, f"{site.url}/cat", (files / "cat").as_uri():
        assert served_score(server, said(image_part(source), heard)) == expected
    assert (
        server.post("/tokenize", messages=said(image_part(file), heard))["tokens"] == first.prompt_token_ids
    )


def test_a_request_may_choose_its_images_size(llm, server):
    messages, larger = said(image_part(encoded(picture(size=(168, 120))))), {"max_soft_tokens": 140}
    (output,) = llm.chat(messages, GREEDY, mm_processor_kwargs=larger)
    assert output.prompt_token_ids.count(IMAGE) == 140
    assert served_score(server, messages, mm_processor_kwargs=larger) == pytest.approx(
        score([output]), abs=1e-3
    )


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([image_part(b"not one")], "not an image"),
        (
            [image_part(encoded(picture())), image_part(encoded(picture())[:200])],
            "Image 2: The image is damaged",
        ),
        ([image_part(encoded(picture()))] * 3, "limit_mm_per_prompt"),
        ([{"type": "image_url", "image_url": {}}], "needs"),
        ([{"type": "image", "image": {"a": 1}}], "unlike this dict"),
        ([{"type": "input_audio", "input_audio": "x"}], "needs"),
        ([{"type": "input_audio", "input_audio": {"data": "aGVsbG8=", "format": "wav"}}], "not audio"),
        ([{"type": "video_url", "video_url": {"url": "data:,"}}], "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_part_fails_only_its_own_request(server, parts, cause):
    reply = server.http.post(CHAT, json={"messages": said(*parts)})
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    assert server.stream(CHAT, messages=said(image_part(encoded(picture()))), max_tokens=2)


def test_a_typed_placeholder_is_text(server):
    def image_tokens(*texts):
        messages = said(image_part(encoded(picture())), *({"type": "text", "text": text} for text in texts))
        return server.post("/tokenize", messages=messages)["tokens"].count(IMAGE)

    assert image_tokens("<|image|>") == image_tokens() > 0


def test_text_is_answered_while_many_images_are_awaited(server, site):
    site.files["/held"] = encoded(picture())
    with ThreadPoolExecutor(33) as clients:  # more than an event loop has threads of its own
        waiting = [
            clients.submit(served_score, server, said(image_part(f"{site.url}/held"))) for _ in range(33)
        ]
        while len(site.asked) < 4 and not any(reply.done() for reply in waiting):
            sleep(0.01)
        served_score(server, said())
        assert not any(reply.done() for reply in waiting)
        site.release.set()
        assert len({round(reply.result(), 2) for reply in waiting}) <= 2


@pytest.mark.parametrize(
    ("ids", "fields", "cause"),
    [
        ([BOS], {"multi_modal_data": {"image": picture()}}, "0 <|image|> placeholders for 1"),
        (
            [BOI, IMAGE, IMAGE, EOI],
            {"multi_modal_data": {"image": [picture()] * 2}},
            "1 <|image|> placeholders",
        ),
        ([AUDIO] * 2, {"multi_modal_data": {"audio": [sound()] * 2}}, "the limit is 1"),
        ([IMAGE] * 60, {"multi_modal_data": {"image": [picture()] * 60}}, "max_model_len"),
        ([BOS], {"multi_modal_data": {"video": []}}, "'image' or 'audio'"),
        ([BOS], {"mm_processor_kwargs": {"max_soft_tokens": 100}}, "one of 70, 140"),
        ([BOS], {"mm_processor_kwargs": {"do_resize": False}}, "settings are: max_soft_tokens"),
    ],
)
def test_a_bad_prompt(llm, ids, fields, cause):
    with pytest.raises(ValueError) as error:
        llm.generate({"prompt_token_ids": ids, **fields}, GREEDY)
    assert cause in str(error.value)


def test_an_image_that_no_step_could_hold_is_refused(models, llm):
    given = {"prompt": "x" * 200 + "<|image|>", "multi_modal_data": {"image": picture()}}
    with pytest.raises(ValueError, match="max_num_batched_tokens is 32"):
        LLM(models("12b").folder, max_num_batched_tokens=32, **SMALL).generate(given, GREEDY)
    tight = LLM(
        models("12b").folder, **SMALL | {"kv_cache_memory_bytes": budget_for(llm._engine.layout, 512)}
    )
    assert tight.generate(given, GREEDY)[0].outputs[0].finish_reason == "length"
    with pytest.raises(ValueError, match="the KV cache cannot hold it"):
        tight.generate(given | {"mm_processor_kwargs": {"max_soft_tokens": 280}}, GREEDY)


def test_an_image_reaches_the_model_through_every_protocol(server):
    data = base64.b64encode(encoded(picture())).decode()
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    item = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    chat = server.post(CHAT, messages=said(image_part(item["image_url"])), max_tokens=1)["usage"]

    message = server.post("/v1/messages", messages=said(block), max_tokens=1)["usage"]
    counted = server.post("/v1/messages/count_tokens", messages=said(block))
    response = server.post("/v1/responses", input=said(item), max_output_tokens=1)["usage"]

    assert message["input_tokens"] + message["cache_read_input_tokens"] == chat["prompt_tokens"]
    assert counted["input_tokens"] == response["input_tokens"] == chat["prompt_tokens"]
