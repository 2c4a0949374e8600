"""The docs' links lead somewhere, and the files that they name exist."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FILES_THAT_THE_READER_WRITES = {"runners/cpu/ops/limit.py"}


def tokens_of(page):
    return MarkdownIt("js-default").parse(page.read_text())


def inline_tokens_of(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def anchors_of(page):
    """GitHub's anchor for a heading is its text in lower case, with hyphens for spaces and no other punctuation."""
    tokens = tokens_of(page)
    headings = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(child.content for child in heading.children) for heading in headings]
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def resolves(link, page):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or url.fragment in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    links = [token.attrs[key] for token in inline_tokens_of(page) for key in ("href", "src") if key in token.attrs]
    assert [link for link in links if not resolves(link, page)] == []


@pytest.mark.parametrize("name", ["architecture.md", "kernels.md"])
def test_every_path_that_a_page_names_exists(name):
    spans = {token.content for token in inline_tokens_of(ROOT / "docs" / name) if token.type == "code_inline"}
    paths = {span for span in spans if re.fullmatch(r"\w[\w/]*(/|\.\w+)", span) and re.search(r"/|\.py$", span)}
    assert paths
    assert [path for path in sorted(paths - FILES_THAT_THE_READER_WRITES) if not (ROOT / path).exists()] == []


def test_every_entry_of_the_package_listing_exists():
    listing = next(token.content for token in tokens_of(ROOT / "docs" / "architecture.md") if token.type == "fence")
    folders = [ROOT]  # the one that holds the entries of each depth
    paths = []
    for indent, names in re.findall(r"^( *)(\S+)", listing.replace(", ", ","), re.MULTILINE):
        depth = len(indent) // 2
        paths += [folders[depth] / name for name in names.split(",")]
        folders[depth + 1 :] = [paths[-1]]
    assert ROOT / "runners" / "cpu" in paths
    assert [path for path in paths if not path.exists()] == []
