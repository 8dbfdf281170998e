"""The routes of one running server."""

import io
import json

import httpx
import pytest
from support.server import CHAT, COMPLETIONS, events, serving, streamed_text
from support.toy import BOS, END, ids_of, only, save_toy_model

from snugllm._cli import main

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Hello"}}
CONTEXT = 1024
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    save_toy_model(folder, max_new_tokens=7)
    flags = "--device=cpu", "--kv_cache_memory_bytes=8M", "--served-model-name", "toy", "alias"
    with serving(folder / "log", folder, *flags) as running:
        yield running


def text_of(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


def test_lists_the_model_under_each_name(server):
    cards = server.http.get("/v1/models").json()["data"]

    assert [(card["id"], card["max_model_len"]) for card in cards] == [("toy", CONTEXT), ("alias", CONTEXT)]


def test_completion_has_openais_shape(server):
    reply = server.post(COMPLETIONS, model="alias", prompt="Hi", max_tokens=3, logit_bias=only("x"))

    assert (reply["object"], reply["model"]) == ("text_completion", "toy")
    assert [(c["index"], c["text"], c["finish_reason"]) for c in reply["choices"]] == [(0, "xxx", "length")]
    assert [reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [3, 3, 6]


def test_openai_client_chats_whole_and_streamed(server):
    openai = pytest.importorskip("openai")
    body = {"model": "toy", "messages": HELLO, "max_completion_tokens": 2, "logit_bias": only("x")}
    with openai.OpenAI(base_url=str(server.http.base_url.join("/v1")), api_key="none") as client:
        message = client.chat.completions.create(**body).choices[0].message
        deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**body, stream=True)]

    assert (message.role, message.content) == ("assistant", "xx")
    assert (deltas[0].role, "".join(delta.content for delta in deltas)) == ("assistant", "xx")


@pytest.mark.parametrize("path", BODIES)
def test_stream_joins_to_the_whole_reply(server, path):
    body = BODIES[path] | {"n": 3, "seed": 5, "max_tokens": 40, "stop": ["e", "\ufffd\ufffd\ufffd"]}

    whole = server.post(path, **body)
    *chunks, last = server.stream(path, **body, stream_options={"include_usage": True})

    assert [streamed_text(chunks, index) for index in range(3)] == list(map(text_of, whole["choices"]))
    endings = {c["index"]: c["finish_reason"] for chunk in chunks for c in chunk["choices"]}
    assert endings == {choice["index"]: choice["finish_reason"] for choice in whole["choices"]}
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_batches_of_text_and_of_ids_agree(server):
    texts = ["one", "another"]
    body = {"temperature": 0, "ignore_eos": True, "n": 2}

    from_text = server.post(COMPLETIONS, prompt=texts, **body)
    from_ids = server.post(COMPLETIONS, prompt=[[BOS, *ids_of(text)] for text in texts], **body)

    assert [choice["index"] for choice in from_text["choices"]] == [0, 1, 2, 3]
    assert from_text["choices"] == from_ids["choices"]
    assert from_text["usage"]["prompt_tokens"] == 12


@pytest.mark.parametrize("path", BODIES)
def test_null_means_the_models_default(server, path):
    reply = server.post(path, **BODIES[path], max_tokens=None, n=None, stream=None, ignore_eos=True)

    assert reply["usage"]["completion_tokens"] == 7


def test_end_of_turn_token_stops_a_chat(server):
    (choice,) = server.post(CHAT, messages=HELLO, logit_bias={END: 100})["choices"]

    assert (text_of(choice), choice["finish_reason"], choice["stop_reason"]) == ("", "stop", END)


def test_template_kwargs_reach_the_template(server):
    def prompt_tokens(**extra):
        return server.post(CHAT, messages=HELLO, max_tokens=1, **extra)["usage"]["prompt_tokens"]

    assert prompt_tokens(chat_template_kwargs={"shout": True}) == prompt_tokens() + 1


def test_cached_tokens_are_reported_per_salt(server):
    def cached(salt):
        reply = server.post(COMPLETIONS, prompt="long " * 60, max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a") > 0, cached("a") > 0, cached("b") > 0] == [False, True, False]


def test_both_endpoints_report_the_same_logprobs(server):
    body = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
    rendered = "<bos>user: Hello<end>assistant: "

    chat = server.post(CHAT, messages=HELLO, logprobs=True, top_logprobs=2, **body)
    completion = server.post(COMPLETIONS, prompt=rendered, logprobs=2, **body)

    positions, columns = chat["choices"][0]["logprobs"]["content"], completion["choices"][0]["logprobs"]
    assert [position["token"] for position in positions] == columns["tokens"]
    assert [position["logprob"] for position in positions] == pytest.approx(
        columns["token_logprobs"], abs=1e-4
    )
    for position in positions:
        best, second = position["top_logprobs"]
        assert position["logprob"] == best["logprob"] >= second["logprob"]


def test_prompt_logprobs_cover_the_prompt(server):
    (choice,) = server.post(COMPLETIONS, prompt="Hi", max_tokens=1, prompt_logprobs=0)["choices"]

    first, *rows = choice["prompt_logprobs"]
    assert first is None
    assert [entry["decoded_token"] for row in rows for entry in row.values()] == ["H", "i"]


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        (CHAT, {"model": "other"}, 404, "other"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"content": "x"}]}, 400, "role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        (CHAT, {"chat_template": "x"}, 400, "chat_template"),
        (CHAT, {"tools": TOOLS}, 400, "--tool-call-parser"),
        (CHAT, {"tools": [{"function": {"name": "a b"}}]}, 400, "no space"),
        (CHAT, {"messages": HELLO * 32769}, 400, "32768"),
        (CHAT, {"tool_choice": "required"}, 400, "at least one tool"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "g"}}}, 400, "not in tools"),
        (CHAT, {"tools": [{"type": "function"}]}, 400, "tools.0.function"),
        (CHAT, {"response_format": {"type": "json_schema"}}, 400, "json_schema"),
        (CHAT, {"structured_outputs": {"regex": "("}, "stream": True}, 400, "regex"),
        (CHAT, {"structured_outputs": {"grammar": "start: <absent>"}}, 400, "absent"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, 400, "structural_tag"),
        (COMPLETIONS, {"max_tokens": 0}, 400, "max_tokens"),
        (COMPLETIONS, {"prompt": [1.5]}, 400, "prompt"),
        ("/tokenize", "{}", 400, "prompt or messages"),
        ("/detokenize", '{"tokens": [-1]}', 400, "token ids"),
        (CHAT, {"top_logprobs": 2}, 400, "logprobs"),
        (CHAT, {"temperature": float("nan")}, 400, "temperature"),
        (CHAT, {"max_tokens": CONTEXT + 1}, 400, str(CONTEXT)),
        (CHAT, {"n": 10**6}, 400, "sequences"),
        (COMPLETIONS, {"prompt": "x" * CONTEXT, "stream": True}, 400, "maximum context length"),
        (COMPLETIONS, {"prompt": []}, 400, "empty"),
        (COMPLETIONS, {"prompt": [10**30]}, 400, "token id"),
        (COMPLETIONS, {"prompt": "\ud800"}, 400, "Unicode"),
        (COMPLETIONS, {"logit_bias": {"5000": 1}}, 400, "logit_bias"),
        (COMPLETIONS, {"logprobs": 21}, 400, "max_logprobs"),
        (COMPLETIONS, {"best_of": 2}, 400, "best_of"),
        (COMPLETIONS, "{", 400, "JSON"),
        (COMPLETIONS, "[]", 400, "JSON object"),
        ("/v1/nothing", "{}", 404, "Not Found"),
    ],
)
def test_bad_request_gets_an_error_and_harms_nothing(server, path, body, status, named):
    content = body if isinstance(body, str) else json.dumps(BODIES[path] | body)

    reply = server.http.post(path, content=content, headers={"content-type": "application/json"})

    assert reply.status_code == reply.json()["error"]["code"] == status
    assert named in reply.json()["error"]["message"]
    assert server.post(COMPLETIONS, prompt="x", max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-300},
        {"top_p": 1e-300},
        {"top_k": 10**30},
        {"seed": -(10**30)},
        {"repetition_penalty": 1e-9},
    ],
)
def test_extreme_sampling_values_are_served(server, extreme):
    reply = server.post(COMPLETIONS, prompt="x", max_tokens=2, ignore_eos=True, **extreme)

    assert reply["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("stream", [True, False])
def test_client_that_hangs_up_gives_way_to_the_next(server, stream):
    millions_of_tokens = {"prompt": "x", "n": 4096, "max_tokens": CONTEXT, "ignore_eos": True}
    if stream:
        with server.http.stream("POST", COMPLETIONS, json=millions_of_tokens | {"stream": True}) as reply:
            next(events(reply))
    else:
        with pytest.raises(httpx.ReadTimeout):
            server.http.post(COMPLETIONS, json=millions_of_tokens, timeout=httpx.Timeout(30, read=1))

    assert server.http.post(COMPLETIONS, json={"prompt": "x"}, timeout=30).status_code == 200
    assert "Traceback" not in server.log.read_text()


def test_echo_scores_the_prompt_whole_or_streamed(server):
    body = {"prompt": "Hi", "echo": True, "logprobs": 1, "max_tokens": 2, "n": 2, "logit_bias": only("x")}

    first, second = server.post(COMPLETIONS, **body)["choices"]
    chunks = server.stream(COMPLETIONS, **body)

    assert first["text"] == second["text"] == streamed_text(chunks, 1) == "Hixx"
    assert first["logprobs"]["tokens"] == second["logprobs"]["tokens"] == ["<bos>", "H", "i", "x", "x"]
    streamed = [c["logprobs"] for chunk in chunks for c in chunk["choices"] if c["index"] == 1]
    scores = [score for part in streamed for score in part["token_logprobs"]]
    assert scores == pytest.approx(second["logprobs"]["token_logprobs"], abs=1e-4)


def test_stream_with_a_bulky_echo_is_complete(server):
    body = {
        "prompt": "x" * 500,
        "echo": True,
        "logprobs": 20,
        "max_tokens": 2,
        "n": 2,
        "logit_bias": only("x"),
    }

    *chunks, last = server.stream(COMPLETIONS, **body, stream_options={"include_usage": True})

    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert [(c["index"], len(c["logprobs"]["tokens"]), c["finish_reason"]) for c in choices] == [
        (index, 503, "length") for index in range(2)
    ]
    assert last["usage"]["completion_tokens"] == 4


def test_any_model_can_be_made_to_call_a_tool(server):
    parameters = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = [{"type": "function", "function": {"name": "switch", "parameters": parameters}}]

    reply = server.post(
        CHAT, messages=HELLO, tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=99
    )

    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) in ({"on": True}, {"on": False})


def test_metrics_count_what_was_served(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    names += ["inter_token_latency_seconds_count", "request_queue_time_seconds_count"]
    server.wait_until_idle()
    before = [server.metric(name) for name in names]

    server.post(COMPLETIONS, prompt="Hi", max_tokens=5, ignore_eos=True)

    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [3, 5, 1, 4, 1]


def test_openapi_page_describes_the_requests(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]

    assert {"messages", "tools", "structured_outputs"} <= schemas["ChatBody"]["properties"].keys()
    assert server.http.get("/docs").status_code == 200


def test_chat_command_keeps_the_conversation(server, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hello\n{'x' * CONTEXT}\nAgain\n"))
    before = server.metric("request_prompt_tokens_sum")

    assert main(["chat", "--url", str(server.http.base_url)]) == 0

    first, second = "<user: Hello>assistant: ", "<user: Hello>assistant: >user: Again>assistant: "
    assert server.metric("request_prompt_tokens_sum") - before >= len(first) + len(second)
    (refusal,) = capsys.readouterr().err.splitlines()
    assert "maximum context length" in refusal


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "absent"}, 404, "not_found_error", "absent"),
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens"),
        ({"n": 2}, 400, "invalid_request_error", "support n"),
        ({"tools": [{"type": "web_search_20250305"}]}, 400, "invalid_request_error", "web_search"),
        ({"system": "x" * CONTEXT}, 400, "invalid_request_error", f"tokens > {CONTEXT - 1} maximum"),
    ],
)
def test_messages_has_anthropics_errors(server, fields, status, kind, words):
    reply = server.http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 1, **fields})

    assert (reply.status_code, reply.json()["type"], reply.json()["error"]["type"]) == (status, "error", kind)
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "status", "code", "words"),
    [
        ({"model": "absent"}, 404, "model_not_found", "absent"),
        ({"input": "x" * CONTEXT}, 400, "context_length_exceeded", f"context length is {CONTEXT} tokens"),
        ({"input": "x" * 2**18}, 400, "context_length_exceeded", f"context length is {CONTEXT} tokens"),
        ({"previous_response_id": "resp_1"}, 404, None, "VLLM_ENABLE_RESPONSES_API_STORE=1"),
        ({"background": True}, 400, None, "background"),
    ],
)
def test_responses_has_openais_own_errors(server, fields, status, code, words):
    reply = server.http.post("/v1/responses", json={"input": "Hello", **fields})

    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
    assert words in reply.json()["error"]["message"]


def test_a_refused_max_tokens_does_not_read_as_a_full_context(server):
    reply = server.http.post(CHAT, json={"messages": HELLO, "max_tokens": CONTEXT + 1})

    assert reply.status_code == 400 and "maximum context length" not in reply.text


def test_an_unknown_field_is_served_and_named_once_in_the_log(server):
    for path, body in BODIES.items():
        server.post(path, **body, max_tokens=1, temprature=0)

    assert server.log.read_text().count("'temprature'") == 1
