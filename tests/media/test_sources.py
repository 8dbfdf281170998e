"""Where a URL may lead. Every address here is the test's own server, which `localhost` names too."""

import os

import pytest

from snugllm._errors import ConfigError, RequestError
from snugllm._frontend.media import urls
from snugllm._frontend.media.urls import Sources

ALLOWED = Sources(["127.0.0.1"])


def test_data_urls_need_no_option():
    assert Sources().read("data:image/png;base64,aGVs\nbG8=") == b"hello"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png,hello", "must look like"),
        ("data:image/png;base64,aGVsb", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("cat.png", "no data, http"),
        ("", "no data, http"),
    ],
)
def test_a_malformed_url(url, cause):
    with pytest.raises(RequestError, match=cause):
        Sources().read(url)


def test_nothing_is_fetched_by_default(site):
    with pytest.raises(RequestError, match="not in allowed_media_domains"):
        Sources().read(f"{site.url}/cat")
    assert not site.asked


def test_an_allowed_host_is_fetched_through_its_redirects(site):
    site.files["/a%20cat"] = b"purr"
    assert ALLOWED.read(f"{site.url}/a cat") == ALLOWED.read(f"{site.url}/to?/a%20cat") == b"purr"


def test_a_redirect_must_lead_to_an_allowed_host_too(site, tmp_path):
    site.files["/cat"] = b"purr"
    elsewhere = f"{site.url}/to?http://localhost:{site.server_port}/cat"
    with pytest.raises(RequestError, match="'localhost' is not in allowed_media_domains"):
        ALLOWED.read(elsewhere)
    assert "/cat" not in site.asked
    assert Sources(["127.0.0.1", "LocalHost"]).read(elsewhere) == b"purr"
    (tmp_path / "cat").write_text("purr")
    with pytest.raises(RequestError, match="not a plain http"):
        Sources(["127.0.0.1"], tmp_path).read(f"{site.url}/to?{(tmp_path / 'cat').as_uri()}")


def test_a_url_with_a_user_name_is_refused(site):
    with pytest.raises(RequestError, match="not a plain http"):
        ALLOWED.read(f"http://someone@127.0.0.1:{site.server_port}/cat")
    assert not site.asked


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/none", "status 404"),
        ("/loop", "redirects over 5"),
        ("/large", "is over"),
        ("/held", "TimeoutError"),
        ("/drip", "TimeoutError"),
    ],
)
def test_a_download_that_goes_wrong(site, monkeypatch, path, cause):
    monkeypatch.setattr(urls, "MAX_FILE_BYTES", 100)
    monkeypatch.setattr(urls, "FETCH_SECONDS", 0.1 if cause == "TimeoutError" else 60)
    site.files["/large"] = bytes(101)
    with pytest.raises(RequestError, match=cause):
        ALLOWED.read(site.url + path)


def test_files_are_read_only_under_the_allowed_folder(tmp_path, monkeypatch):
    inside, outside = tmp_path / "media", tmp_path / "media-private"
    for folder in inside, outside:
        folder.mkdir()
        (folder / "a cat").write_text("purr")
    (inside / "link").symlink_to(outside / "a cat")
    (inside / "large").write_bytes(bytes(101))
    os.mkfifo(inside / "pipe")
    monkeypatch.setattr(urls, "MAX_FILE_BYTES", 100)

    allowed = Sources(folder=inside)
    assert allowed.read((inside / "a cat").as_uri()) == b"purr"
    with pytest.raises(RequestError, match="set allowed_local_media_path"):
        Sources().read((inside / "a cat").as_uri())
    for name, cause in {
        "../media-private/a cat": "outside",
        "../media-private/absent": "outside",
        "link": "outside",
        "absent": "not a file",
        "pipe": "not a file",
        "large": "is over",
        "nul%00": "Cannot read",
    }.items():
        with pytest.raises(RequestError, match=cause):
            allowed.read(f"file://{inside}/{name}")


@pytest.mark.parametrize("domains", [["http://localhost"], ["localhost:80"], ["*"], [""], 5])
def test_a_domain_that_could_never_match_is_refused(domains):
    with pytest.raises(ConfigError, match="must list host names"):
        Sources(domains)
