"""Keys, origins, TLS and limits, on a server started with many flags."""

import asyncio
import json
import shutil
import socket
import ssl
import subprocess

import pytest
from support.server import CHAT, COMPLETIONS, events, serving
from support.toy import only

from snugllm._errors import UploadTimeoutError
from snugllm._server import bodies, limits
from snugllm._server.budget import Budget, Claim
from snugllm._server.errors import status_of

KEY = {"authorization": "Bearer second"}
JSON = {"content-type": "application/json"}
ORIGIN = "https://app.example"
ENDLESS = {"prompt": "x", "max_tokens": 1000, "ignore_eos": True, "stream": True}
SMALL = "--device=cpu", "--kv-cache-memory-bytes=8M"
CONFIG = """
api-key: [first, second]
allowed_origins: '["https://app.example"]'
max-num-queued-reqs: 64
max-num-seqs: 2
chat-template: "{% for m in messages %}{{ mark }}{{ m.role }}{% endfor %}"
default-chat-template-kwargs: {mark: "#"}
override-generation-config: {max_new_tokens: 3}
tool-call-parser: hermes
enable-auto-tool-choice: true
served-model-name: 'a "name"'
"""


@pytest.fixture(scope="module")
def server(toy_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "flags.yaml").write_text(CONFIG)
    with serving(folder / "log", toy_model, *SMALL, f"--config={folder}/flags.yaml", headers=KEY) as running:
        yield running
    assert "Traceback" not in running.log.read_text()


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer secon", "Basic second", "Bearer second2"])
def test_only_probes_and_metrics_are_open(server, header):
    closed = [*server.http.get("/openapi.json").json()["paths"], "/docs", "/openapi.json", "/health/", "/x"]

    replies = {path: server.http.get(path, headers={"authorization": header}) for path in closed}

    assert {path for path, reply in replies.items() if reply.status_code != 401} == {
        "/health",
        "/ping",
        "/metrics",
    }
    assert replies["/tokenize"].json()["error"]["code"] == 401


def test_each_key_opens(server):
    assert server.http.get("/version", headers={"authorization": "bearer first"}).status_code == 200


def test_the_key_may_come_as_anthropics_clients_send_it(server):
    replies = [
        server.http.get("/version", headers={"authorization": "", "x-api-key": k}) for k in ("first", "x")
    ]

    assert [reply.status_code for reply in replies] == [200, 401]


def test_probes_answer_as_in_vllm(server):
    probes = ("HEAD", "/health"), ("GET", "/ping"), ("POST", "/ping")

    assert {server.http.request(*probe, headers={"authorization": ""}).status_code for probe in probes} == {
        200
    }


def test_the_log_has_each_request_but_no_secret(server):
    server.http.post(f"{COMPLETIONS}?key=hidden", json={"prompt": "hidden", "model": "hidden"})
    server.http.get("/a%0Aforged", headers={"authorization": "Bearer hidden", "x-forwarded-for": "a\tforged"})

    log = server.log.read_text()
    assert f'"POST {COMPLETIONS} HTTP/1.1" 404' in log and '"GET /a%0Aforged HTTP/1.1" 401' in log
    assert "hidden" not in log and "\nforged" not in log


@pytest.mark.parametrize("head", [b"a: " + b"b" * 70_000, b"a: b\r\n" * 300 + b"\r\n"], ids=["long", "many"])
def test_a_head_over_its_limits_is_refused(server, head):
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port), 30) as client:
        client.sendall(b"GET /health HTTP/1.1\r\n" + head)

        assert client.recv(99).startswith(b"HTTP/1.1 431")


def test_only_listed_origins_pass_a_preflight(server):
    def allowed(origin):
        headers = {"origin": origin, "access-control-request-method": "POST", "authorization": ""}
        return server.http.options(CHAT, headers=headers).headers.get("access-control-allow-origin")

    assert [allowed(ORIGIN), allowed("https://other.example")] == [ORIGIN, None]


def test_template_and_defaults_come_from_the_flags(server):
    def prompt(**fields):
        tokens = server.post("/tokenize", messages=[{"role": "developer", "content": ""}], **fields)["tokens"]
        return server.post("/detokenize", tokens=tokens)["prompt"]

    assert [prompt(), prompt(chat_template_kwargs={"mark": "*"})] == ["<bos>#system", "<bos>*system"]
    assert server.post(COMPLETIONS, prompt="x", ignore_eos=True)["usage"]["completion_tokens"] == 3


def test_auto_works_once_a_parser_is_named(server):
    tools = [{"type": "function", "function": {"name": "f"}}]

    reply = server.post(CHAT, messages=[{"role": "user", "content": ""}], tools=tools, logit_bias=only("x"))

    assert reply["choices"][0]["message"]["content"] == "xxx"


def test_full_queue_answers_429_until_a_client_leaves(server):
    with server.http.stream("POST", COMPLETIONS, json=ENDLESS | {"n": 64}) as reply:
        chunks = events(reply)
        next(chunks)
        refusal = server.http.post(COMPLETIONS, json={"prompt": "x"})
        load = [
            server.metric(f"num_requests_{state}", model_name='a "name"') for state in ("running", "waiting")
        ]
    server.wait_until_idle()

    assert refusal.status_code == refusal.json()["error"]["code"] == 429
    assert load == [2, 62]
    assert server.metric("kv_cache_usage_perc") == 0
    assert server.post(COMPLETIONS, prompt="x")["choices"]


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        (lambda: {"prompt": "x" * limits.MAX_BODY_BYTES}, 413, "bytes"),
        (lambda: {"prompt": "x" * (limits.MAX_BODY_BYTES - 100)}, 400, "maximum context length"),
        (lambda: {"prompt": [""] * limits.MAX_JSON_PARTS}, 413, "strings"),
        (lambda: {"prompt": [5] * 50_000}, 400, "maximum context length"),
        (lambda: {"prompt": ["x"] * (limits.MAX_SEQUENCES + 1)}, 400, "sequences"),
        (lambda: {"n": 65}, 400, "--max-num-queued-reqs"),
        (lambda: {"prompt": ["x" * 1000] * 4, "n": 1000, "prompt_logprobs": 9}, 400, "prompt logprobs"),
        (lambda: {"stop": ["x"] * (limits.MAX_STOP_STRINGS + 1)}, 400, "stop"),
        (lambda: {"stop": "x" * (limits.MAX_STOP_LENGTH + 1)}, 400, "stop"),
        (lambda: {"logit_bias": dict.fromkeys(range(limits.MAX_LISTED_TOKENS + 1), 1)}, 400, "at most"),
        (lambda: {"structured_outputs": {"json": {"title": "x" * 2**20}}}, 400, "schema"),
    ],
)
def test_request_over_a_limit_is_refused(server, fields, status, named):
    reply = server.http.post(COMPLETIONS, json={"prompt": "x"} | fields())

    assert reply.status_code == reply.json()["error"]["code"] == status
    assert named in reply.json()["error"]["message"]


def test_a_call_that_was_cut_off_does_not_count_against_later_ones(server):
    texts = ['{"path": "a', json.dumps({"code": "[" * 100})]
    calls = [{"function": {"name": "f", "arguments": text}} for text in texts]

    assert server.post("/tokenize", messages=[{"role": "assistant", "tool_calls": calls}])["tokens"]


def test_json_within_a_calls_arguments_is_limited_too(server):
    calls = [{"function": {"name": "f", "arguments": json.dumps([[]] * (limits.MAX_JSON_PARTS // 2))}}] * 2

    reply = server.http.post(CHAT, json={"messages": [{"role": "assistant", "tool_calls": calls}]})

    assert reply.status_code == 413
    assert "arguments" in reply.json()["error"]["message"]


def test_body_of_unstated_length_is_limited_too(server):
    parts = (b" " * 2**20 for _ in range(limits.MAX_BODY_BYTES // 2**20 + 1))

    assert server.http.post(COMPLETIONS, content=parts, headers=JSON).status_code == 413


def test_reader_that_never_reads_holds_up_nobody(server):
    body = json.dumps(ENDLESS | {"n": 2, "logprobs": 20})
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: x\r\nauthorization: {KEY['authorization']}\r\n"
    before = server.metric("request_success_total", finished_reason="length")
    with socket.socket() as stuck:
        stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stuck.connect((server.http.base_url.host, server.http.base_url.port))
        stuck.sendall(
            f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        stuck.recv(1)

        server.post(COMPLETIONS, prompt="x", ignore_eos=True)  # it needs one of the two slots
        server.wait_until_idle()

        assert server.metric("request_success_total", finished_reason="length") == before + 3


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes its certificate with openssl")
def test_tls(toy_model, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
    flags = f"--ssl-keyfile={key}", f"--ssl-certfile={certificate}"

    with serving(
        tmp_path / "log", toy_model, *SMALL, *flags, verify=ssl.create_default_context(cafile=certificate)
    ) as server:
        assert server.http.base_url.scheme == "https"
        assert server.stream(COMPLETIONS, prompt="x", max_tokens=2)


def test_a_body_that_never_arrives_is_given_up_on(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_UPLOAD_SECONDS", 0)
    scope = {"type": "http", "headers": [], "claim": Claim(Budget())}
    request = bodies._BoundedRequest(scope, lambda: asyncio.Event().wait())

    with pytest.raises(UploadTimeoutError) as caught:
        asyncio.run(request.body())

    assert status_of(caught.value) == 408
