"""No client can take the server from another: other sites, memory and threads, on a bare application."""

import asyncio
import threading
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI, Request, Response

from snugllm._errors import QueueFullError, RequestError
from snugllm._frontend.prompts import Prompts
from snugllm._server import budget
from snugllm._server.app import _guarded
from snugllm._server.bodies import BoundedRoute
from snugllm._server.budget import Budget, Claim
from snugllm._server.errors import add_error_handlers
from snugllm._server.guards import RefuseOtherSites
from snugllm._server.options import ServerOptions
from snugllm._server.responder import run_for


def client_of(route, **options):
    app = FastAPI()
    app.router.route_class = BoundedRoute
    add_error_handlers(app)
    app.post("/")(route)
    transport = httpx.ASGITransport(_guarded(app, ServerOptions(**options)))
    return httpx.AsyncClient(transport=transport, base_url="http://192.0.2.7")


def reply_to(origin, **options):
    headers = {"origin": origin, "authorization": "Bearer key"}
    return asyncio.run(client_of(lambda: "ok", **options).post("/", headers=headers))


@pytest.mark.parametrize(
    "origin",
    [
        "http://localhost:3000",
        "https://tauri.localhost",
        "http://127.0.0.2",
        "http://[::1]:80",
        "http://192.0.2.7:8000",
        "vscode-webview://1a2b",
        "app://obsidian.md",
        "file://",
        "https://listed.example",
    ],
)
def test_local_pages_and_desktop_apps_need_no_key(origin):
    assert reply_to(origin, allowed_origins=["https://listed.example"]).status_code == 200


@pytest.mark.parametrize(
    "origin",
    [
        "http://site.example:8000",
        "HTTPS://site.example",
        "http://localhost.site.example",
        "http://127.0.0.1.site.example",
        "http://192.0.2.8",
        "http://[",
        "site.example:8000",
        "null",
    ],
)
def test_other_sites_need_a_key_or_a_listing(origin):
    refusal = reply_to(origin)

    assert refusal.status_code == 403 and "--allowed-origins" in refusal.json()["error"]["message"]
    assert reply_to(origin, api_key=["key"]).status_code == 200
    assert reply_to(origin, allowed_origins=["*"]).status_code == 200


def test_the_servers_own_page_passes_on_a_socket_for_both_ip_versions():
    scope = {"server": ("::ffff:192.0.2.7", 80), "headers": [(b"origin", b"http://192.0.2.7")], "path": "/"}

    assert RefuseOtherSites(lambda *_: "passed", ())(scope, None, None) == "passed"


@pytest.mark.parametrize(
    ("path", "status"), [("/", 200), ("/llm/", 200), ("/llm/llm/", 404), ("/llmx/", 404)]
)
def test_a_proxy_may_strip_the_root_path_or_leave_it(path, status):
    client = client_of(lambda: "ok", root_path="/llm", api_key=["key"])

    replies = [asyncio.run(client.post(path, headers={"x-api-key": key})) for key in ("key", "wrong")]

    assert [reply.status_code for reply in replies] == [status, 401]


def test_large_requests_leave_room_for_smaller_ones():
    shared, size = Budget(), budget.MAX_HELD_BYTES // 16
    claims = [Claim(shared) for _ in range(9)]
    for claim in claims[:7]:
        claim.take(size)

    with pytest.raises(QueueFullError):
        claims[7].take(size)
    claims[8].take(size // 2)
    claims += [Claim(shared) for _ in range(60)]
    for claim in claims[9:]:
        claim.take(2**25)

    for claim in claims:
        claim.release()
        claim.record(size)
    assert shared.held == 0


def test_large_bodies_queue_and_are_refused_while_small_ones_pass(monkeypatch):
    monkeypatch.setattr(budget, "MAX_HELD_BYTES", 2**26)
    go, running = threading.Event(), []

    def work(body):
        if body:
            running.append(body)
            assert go.wait(30)
        return Response(body.get("text"))

    async def echo(body: dict, request: Request):
        return await run_for(request, lambda: work(body))

    async def scenario():
        client, text = client_of(echo), "a" * 2**21
        large = [asyncio.create_task(client.post("/", json={"text": text})) for _ in range(4)]
        (refused, *_), _ = await asyncio.wait(large, return_when=asyncio.FIRST_COMPLETED)
        assert refused.result().status_code == 429
        assert (await client.post("/", json={})).status_code == 200
        assert len(running) <= 1
        go.set()
        assert text in [reply.text for reply in await asyncio.gather(*large)]
        assert (await client.post("/", json={"text": text})).text == text

    asyncio.run(scenario())


def test_no_work_is_done_for_a_client_that_has_left():
    async def left():
        return {"type": "http.disconnect"}

    async def scenario():
        await run_for(Request({"type": "http", "claim": Claim(Budget())}, left), pytest.fail)

    with pytest.raises(RequestError, match="closed the connection"):
        asyncio.run(scenario())


def test_a_request_that_a_shutdown_drops_gets_a_503():
    started = asyncio.Event()

    async def never():
        started.set()
        await asyncio.Event().wait()

    async def scenario():
        request = asyncio.create_task(client_of(never).post("/"))
        await started.wait()
        request.cancel()
        return await request

    assert asyncio.run(scenario()).status_code == 503


@pytest.mark.parametrize(
    "text, bytes_per_token, named",
    [("\U0001f9ed" * 2**20, 1, "1048576 tokens"), (" " * (2**23 + 1), 32, "8388608 bytes")],
    ids=["tokens", "bytes"],
)
def test_a_huge_text_is_refused_before_it_is_tokenised_whole(text, bytes_per_token, named):
    def encode(part, add_special_tokens):
        assert len(part) <= 2**16
        return range(len(part.encode()) // bytes_per_token)

    prompts = Prompts(SimpleNamespace(tokenizer=SimpleNamespace(encode=encode)), ServerOptions())

    with pytest.raises(RequestError, match=named):
        prompts.encode(text, True, most=2**20)


def test_small_requests_stay_on_a_few_threads_however_many_others_have_started():
    """Each thread keeps the memory of its largest work, so a server that used them all would keep growing."""
    shared, all_busy = Budget(), threading.Barrier(16)

    async def download():
        async with (claim := Claim(shared)).turn(slow=True):
            await claim.run(all_busy.wait)

    async def scenario():
        await asyncio.gather(*(download() for _ in range(all_busy.parties)))
        return await asyncio.gather(*(Claim(shared).run(threading.get_ident) for _ in range(200)))

    assert len(set(asyncio.run(scenario()))) <= 4
