"""The command, its text and JSON, and the page as a browser shows it."""

import math
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch

from embedloom.compare import assert_same, compare
from embedloom.compare.report import as_html
from tests.compare.runs import EVERY_BATCH, Model, Run

HOSTILE = '</title></style>"><script>document.title="run"</script><img src=x>\x1b[2J'


def spoil(value):
    return lambda run: run.model.item.assign([EVERY_BATCH], torch.full((1, 6), value))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, faults in {
        "golden": {},
        "<b>test": {(3, "before"): spoil(1.0)},
        "nan": {(1, "before"): spoil(math.nan)},
    }.items():
        run = Run(Model(name=HOSTILE), faults=faults)
        run.record(folder / name / "record", range(1, 5), config={HOSTILE: name})
        run.save(folder / name / "checkpoints/step-00000004")
    return folder / "<b>test", folder / "golden"


def test_the_text_leads_with_the_first_difference(command, runs):
    lines = command("compare", *runs, status=1).splitlines()
    assert lines[0] == f"First difference: step 3, lookup, {HOSTILE!r}"
    assert lines[2] == f"  Keys: {EVERY_BATCH}."
    assert "jump" in lines[3]
    rows = [line.split() for line in lines if line[:1].isdigit()]
    assert len(rows) == 1 + 5 * 4
    assert rows[12][:3] + rows[12][4:6] == ["3", "lookup", "jump", "6", "6"]
    assert lines[-1].endswith('"<b>test" in TEST, "golden" in GOLDEN')
    assert all(line.isprintable() for line in lines)


def test_json_and_exit_status(command, runs):
    test, golden = runs
    result = command("compare", test.with_name("nan"), golden, "--json", status=1)
    first = result["first_difference"]
    assert result["equal"] is False
    assert [first[n] for n in ("step", "stage", "name", "keys")] == [1, "lookup", HOSTILE, [7]]
    for flags in ["--steps", "1-2"], ["--stage", "input"], ["--atol", "100"], ["--rtol", "1e30"]:
        result = command("compare", test, golden, "--json", *flags, status=0)
        assert (result["equal"], result["first_difference"]) == (True, None)
    assert "NaN or infinite in both" in command("compare", *[test.with_name("nan")] * 2, status=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--exact", "--rtol", "0.1"], "takes no rtol"),
        (["--atol", "nan"], "finite"),
        (["--stage", "forward"], "no stage 'forward'"),
        (["--table", "tag"], "neither run has a table 'tag'"),
        (["--steps", "1..3"], "as in 1-10,50"),
        (["--ranks", "5"], "no values to compare"),
        (["--html", "/nowhere/page.html"], "folder that exists"),
    ],
)
def test_bad_usage(command, runs, flags, message):
    assert message in command("compare", *runs, *flags, status=2)


def test_paths_of_the_wrong_kind(command, runs, tmp_path):
    test, golden = runs
    assert "does not exist" in command("compare", tmp_path / "x", golden, status=2)
    assert "is not the folder of" in command("compare", tmp_path, golden, status=2)
    assert "two of a kind" in command("compare", test / "record", golden / "checkpoints", status=2)
    assert "Only one run has a recording" in command(
        "compare", test, golden / "checkpoints", status=1
    )


def test_the_assertion_holds_the_report(runs):
    with pytest.raises(AssertionError, match="First difference: step 3, lookup"):
        assert_same(*runs)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, **dict(attrs)})

    def handle_data(self, data):
        self.text += data

    def having(self, name):
        return [element for element in self.elements if name in element.get("class", "").split()]

    def check_inert(self):
        assert not {e["tag"] for e in self.elements} & {"script", "img", "link", "iframe"}
        anchors = {f"#{element['id']}" for element in self.elements if "id" in element}
        assert {element["href"] for element in self.elements if "href" in element} <= anchors


@pytest.mark.parametrize("inside", ["record", "checkpoints"])
@pytest.mark.parametrize("name", ["golden", "nan", "<b>test"])
def test_every_outcome_has_a_page(runs, name, inside):
    page = Page(as_html(compare(runs[0].with_name(name) / inside, runs[1] / inside)))
    page.check_inert()
    assert bool(page.having("equal")) == (name == "golden")
    assert not any("nan" in element.get("points", "") for element in page.elements)


def test_the_page_in_a_browser(command, runs, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    path, picture = tmp_path / "page.html", tmp_path / "page.png"
    command("compare", *runs, "--html", path, status=1)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    shown = [chromium, *flags, "--dump-dom", f"--screenshot={picture}", path.as_uri()]
    page = Page(
        subprocess.run(shown, capture_output=True, text=True, check=True, timeout=120).stdout
    )

    page.check_inert()
    assert f"First difference: step 3, lookup, {HOSTILE!r}" in page.text
    assert "<b>test" in page.text
    assert [cell["title"] for cell in page.having("first")] == ["step 3, lookup: jump"]
    assert len(page.having("h0")) == 1 + 5 * 2 + 2  # All before step 3, and the later inputs.
    curves = [e["class"].split()[1] for e in page.having("series") if e["tag"] == "g"]
    assert curves == ["lookup", "loss", "gradient", "update", "GOLDEN", "TEST"]
    assert picture.stat().st_size > 20_000  # A blank one takes a few thousand bytes.
