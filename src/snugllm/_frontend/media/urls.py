"""Gets the bytes that a URL names. Beyond data URLs, it goes only where the options allow."""

import binascii
import http.client
import os
import re
import reprlib
import urllib.request
from pathlib import Path
from urllib.parse import quote, unquote, urljoin, urlsplit

from snugllm._errors import ConfigError, RequestError
from snugllm._frontend.media.deadline import DeadlineHandler
from snugllm._version import __version__

MAX_FILE_BYTES = 32 * 2**20
FETCH_SECONDS = 10.0
_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_HOST = re.compile(r"[\w.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]+", re.ASCII | re.IGNORECASE)
# Without user names, backslashes and escapes, no two parsers can disagree about which host this is.
_AUTHORITY = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\])(:\d+)?", re.ASCII | re.IGNORECASE)


class Sources:
    def __init__(self, domains: object = None, folder: object = None) -> None:
        self._domains = _checked_domains(domains)
        self._folder = _checked_folder(folder)

    def read(self, url: str) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            header, _, payload = url.partition(",")
            if not header.lower().endswith(";base64"):
                raise RequestError("A data URL must look like data:image/png;base64,... Encode it that way.")
            return decode_base64(payload)
        try:
            if scheme in ("http", "https"):
                return self._download(url)
            if scheme == "file":
                return self._read_file(url)
        except RequestError:
            raise
        except (OSError, ValueError, RuntimeError, http.client.HTTPException) as error:
            # Only its kind, since its text may quote what the other side sent.
            cause = type(getattr(error, "reason", error)).__name__
            raise RequestError(
                f"Cannot read {_shown(url)} ({cause}). Check it, or send a data URL."
            ) from None
        raise RequestError(f"{_shown(url)} is no data, http, https or file URL. Send one of those.")

    def _read_file(self, url: str) -> bytes:
        if self._folder is None:
            raise RequestError("Local files are not read. Send a data URL, or set allowed_local_media_path.")
        parts = urlsplit(url)
        path = Path(unquote(parts.path)).resolve()
        if parts.netloc not in ("", "localhost") or not path.is_relative_to(self._folder):
            raise RequestError(f"{_shown(url)} is outside allowed_local_media_path. Send a data URL.")
        if not path.is_file():  # opening a pipe would wait for ever
            raise RequestError(f"{_shown(url)} is not a file. Check the path.")
        _check_size(path.stat().st_size)
        return path.read_bytes()

    def _download(self, url: str) -> bytes:
        # With only these handlers, it follows no redirect by itself.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(DeadlineHandler(FETCH_SECONDS))
        opener.addheaders = [("User-Agent", f"snugllm/{__version__}")]
        for _ in range(_MAX_REDIRECTS + 1):
            url = quote(url, safe="%/:?#[]@!$&'()*+,;=")
            self._check_host(url)
            with opener.open(url) as reply:
                if reply.status == 200:
                    return _body(reply)
                if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                    raise RequestError(f"{_shown(url)} answered with status {reply.status}. Check the URL.")
                url = urljoin(url, reply.headers["Location"])
        raise RequestError(f"The URL redirects over {_MAX_REDIRECTS} times. Send its final address.")

    def _check_host(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not _AUTHORITY.fullmatch(parts.netloc):
            raise RequestError(f"{_shown(url)} is not a plain http or https URL. Send a data URL.")
        if parts.hostname not in self._domains:
            raise RequestError(
                f"The host {_shown(parts.hostname)} is not in allowed_media_domains. "
                "Send a data URL, or list it there."
            )


def decode_base64(text: str) -> bytes:
    _check_size(len(text) // 4 * 3)
    try:
        return binascii.a2b_base64(text)
    except ValueError:
        raise RequestError("The data is not valid base64. Encode the whole file again.") from None


def _body(reply: http.client.HTTPResponse) -> bytes:
    _check_size(reply.length or 0)
    body = bytearray()
    while part := reply.read1(2**16):
        body += part
        _check_size(len(body))
    return bytes(body)


def _check_size(count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise RequestError(f"The file is over {MAX_FILE_BYTES // 2**20} MiB. Send a smaller one.")


def _shown(text: object) -> str:
    return f"{text!r:.120}"


def _checked_domains(domains: object) -> frozenset[str]:
    hosts = [domains] if isinstance(domains, str) else domains or ()
    if not isinstance(hosts, list | tuple | set) or not all(
        isinstance(host, str) and _HOST.fullmatch(host) for host in hosts
    ):
        raise ConfigError(
            "allowed_media_domains must list host names such as example.org, with no scheme, port or "
            f"wildcard, not {reprlib.repr(domains)}."
        )
    return frozenset(host.lower() for host in hosts)


def _checked_folder(folder: object) -> Path | None:
    if folder is None or folder == "":
        return None
    if not isinstance(folder, str | os.PathLike) or not (path := Path(folder).expanduser()).is_dir():
        raise ConfigError(f"allowed_local_media_path must be a folder that exists, not {folder!r}.")
    return path.resolve()
