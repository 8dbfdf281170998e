import functools
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.media_models import save_media_model


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the model of a shape."""
    return functools.cache(lambda shape: save_media_model(tmp_path_factory.mktemp(shape), shape))


class _Site(BaseHTTPRequestHandler):
    """Serves `files`. /to?URL redirects, and /loop does so for ever. /held and /drip wait for `release`."""

    def do_GET(self):
        self.server.asked.append(self.path)
        path, _, target = self.path.partition("?")
        if path == "/held":
            self.server.release.wait(60)
        if path == "/drip":
            return self.drip_a_header()
        if path in ("/to", "/loop"):
            self.send_response(302)
            self.send_header("Location", target or path)
        else:
            self.send_response(200 if path in self.server.files else 404)
        with suppress(OSError):
            self.end_headers()
            self.wfile.write(self.server.files.get(path, b""))

    def drip_a_header(self):
        with suppress(OSError):
            self.wfile.write(b"HTTP/1.0 404 Not Found\r\nServer: ")
            for _ in range(500):
                self.wfile.write(b".")
                self.server.release.wait(0.01)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    """A web server of the test's own, on loopback."""
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Site) as server:
        server.files, server.asked, server.release = {}, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.release.set()
        server.shutdown()
