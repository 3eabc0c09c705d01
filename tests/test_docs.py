"""Runs the manual's Python blocks, and checks its relative links and anchors."""

import collections
import re
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import h5py
import numpy as np
import pytest
import scipy.io
from markdown_it import MarkdownIt

from tests.factories import IMAGE_SIZE, render_test_room, run_cli, save_array

REPOSITORY = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in REPOSITORY.glob("docs/*.md"))]
# The blocks of this page form a config file and a script, which need subprocesses.
EXTERNAL_TESTS = {"docs/extending.md": "tests/extension/test_manual.py"}
# These pages compile the network.
INTEGRATION_PAGES = {"README.md", "docs/architecture.md", "docs/prediction.md"}


def parse_markdown(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def extract_python_blocks(path):
    """Pads each block with newlines, so that tracebacks show the page's line numbers."""
    return [
        "\n" * (token.map[0] + 1) + token.content
        for token in parse_markdown(path)
        if token.type == "fence" and token.info.strip().lower().startswith("py")
    ]


def extract_links(path):
    """Returns the URLs of the page's links and images."""
    return [
        child.attrs["href" if child.type == "link_open" else "src"]
        for token in parse_markdown(path)
        for child in token.children or ()
        if child.type in ("link_open", "image")
    ]


def extract_anchors(path):
    """Returns the anchors that GitHub generates for the page's headings."""
    tokens, counts = parse_markdown(path), collections.Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            counts[re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")] += 1
    return {f"{slug}-{i}" if i else slug for slug, count in counts.items() for i in range(count)}


def find_broken_links(path):
    broken_links = []
    for link in extract_links(path):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = path.parent / unquote(url.path) if url.path else path
        if not target.exists() or (
            url.fragment and unquote(url.fragment) not in extract_anchors(target)
        ):
            broken_links.append(link)
    return broken_links


# Each setup function writes a page's input files to the working directory, and returns the
# variables that the page uses without defining them.


def set_up_model(request):
    shutil.copytree(request.getfixturevalue("ray_model"), "model")
    save_array(Path("image.jpg"), render_test_room().image)
    return {}


def set_up_export(request):
    set_up_model(request)
    assert run_cli("export", "model", "--output=exported", "--size={}x{}".format(*IMAGE_SIZE)) == 0
    return {}


def set_up_metric_inputs(request):
    sample = render_test_room()
    images = [(0.9 * sample.boundary, sample.boundary)]
    return {"predicted": 2 * sample.depth, "target": sample.depth, "images": images}


def set_up_nyud_files(request):
    samples = [render_test_room(index) for index in range(3)]
    scipy.io.savemat("splits.mat", {"trainNdxs": [[1], [3]], "testNdxs": [[2]]})
    with h5py.File("nyu_depth_v2_labeled.mat", "w") as file:
        file["images"] = np.stack([sample.image.T for sample in samples])
        file["depths"] = np.stack([sample.depth.T for sample in samples])
    return {}


SETUP_FUNCTIONS = {
    "README.md": set_up_model,
    "docs/metrics.md": set_up_metric_inputs,
    "docs/prediction.md": set_up_export,
    "docs/relative.md": set_up_nyud_files,
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.integration] if page in INTEGRATION_PAGES else [])
        for page in PAGES
        if page not in EXTERNAL_TESTS and extract_python_blocks(REPOSITORY / page)
    ],
)
def test_python_blocks_run(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = SETUP_FUNCTIONS[page](request) if page in SETUP_FUNCTIONS else {}
    for block in extract_python_blocks(REPOSITORY / page):
        exec(compile(block, REPOSITORY / page, "exec"), namespace)


@pytest.mark.parametrize("page", sorted({*EXTERNAL_TESTS, *INTEGRATION_PAGES, *SETUP_FUNCTIONS}))
def test_listed_page_has_python_blocks(page):
    assert extract_python_blocks(REPOSITORY / page)


@pytest.mark.parametrize(("page", "test_file"), EXTERNAL_TESTS.items())
def test_excluded_page_has_external_test(page, test_file):
    assert page in (REPOSITORY / test_file).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    assert find_broken_links(REPOSITORY / page) == []


def test_link_check_detects_missing_files_and_anchors(tmp_path):
    (path := tmp_path / "a.md").write_text(
        "# The `top_k` flag's use\n## Data\n## Data\n```\n# Comment\n```\n"
        "[a](#the-top_k-flags-use) [b](a.md#data-1) [c](#comment) [d](b.md) ![e](c.png)\n"
    )
    assert find_broken_links(path) == ["#comment", "b.md", "c.png"]
