"""The docs point only at what exists."""

import re

import pytest
from support.paths import REPO

PAGES = sorted([*REPO.glob("*.md"), *REPO.glob("docs/*.md")])
FILES = [
    path.as_posix()
    for top in ("src", "tests", "benchmarks", "examples")
    for path in (REPO / top).rglob("*.*")
]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_source_files_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    for name in re.findall(r"`([\w/]+\.(?:py|cu|cuh))`", text):
        assert name == "argparse.py" or any(file.endswith(f"/{name}") for file in FILES), (
            name
        )  # a sample text
