"""The code, commands and configs in the docs work as they are printed, in their order."""

import contextlib
import doctest
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from embedloom.ranking import RankingConfig
from embedloom.training.settings import load_config
from tests.docs import props, shell
from tests.processes import ROOT

# `make test-release` names the pages of an earlier revision here.
SOURCE = Path(os.environ.get("EMBEDLOOM_TEST_DOCS", ROOT)).resolve()
PAGES = sorted([*SOURCE.glob("*.md"), *SOURCE.glob("docs/*.md")])
NEEDS_A_GPU = {"gpu.md"}
GOES_ON_FROM_TRAINING = {"serving.md", "other-checkpoints.md"}


def blocks(page):
    return re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (own_model,) = (text for page in PAGES for _, text in blocks(page) if "class Pooled" in text)
    with contextlib.chdir(folder):
        props.write_all(own_model)
    return folder


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p) and p.name not in NEEDS_A_GPU], ids=lambda p: p.name
)
def test_a_page_can_be_followed(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "home"))
    monkeypatch.delitem(sys.modules, "my_models", raising=False)
    if page.name in GOES_ON_FROM_TRAINING:
        props.trained_runs()
    if page.name == "live.md":
        props.days()
    names = {}
    for language, text in blocks(page):
        if language == "sh":
            shell.run(text)
        elif language == "toml":
            (tmp_path / "config.toml").write_text(text)
            load_config(RankingConfig, [tmp_path / "config.toml"])
        elif text.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(text, names, page.name, None, None)
            doctest.DebugRunner().run(session)
        else:
            exec(compile(text, page.name, "exec"), names)


def test_links_lead_somewhere():
    for page in [*PAGES, *SOURCE.glob("docs/*/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page.name, path, anchor)
