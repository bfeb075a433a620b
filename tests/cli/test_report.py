"""A run's page, read as a browser would and held against scikit-learn."""

from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import embedloom as el
from embedloom import ranking
from tests import processes
from tests.cli.runs import train_arguments

MARKUP = '<script>alert("1")<img>&lt'


class Page(HTMLParser):
    """`rows` has, for each class of section, the cells of the table rows of each such section."""

    def __init__(self, run):
        super().__init__()
        self.tags, self.rows, self._cell = set(), {}, None
        self.source = (run / "report.html").read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert all(value.startswith("#") for name, value in attributes if name in ("href", "src"))
        if tag == "section":
            self._rows = []
            self.rows.setdefault(dict(attributes)["class"].split()[0], []).append(self._rows)
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._cell = ""

    def handle_data(self, text):
        if self._cell is not None:
            self._cell += text

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._rows[-1].append(self._cell.strip())
            self._cell = None


def make_log(rows, users, seed):
    random = np.random.default_rng(seed)
    item, user = (12 * random.random(rows) ** 2).astype(int), random.integers(users, size=rows)
    columns = {
        "user_id": [f"u{n}" for n in user],
        MARKUP: [f"i{n}" if n else MARKUP for n in item],
        "click": (random.random(rows) < np.where(item % 3, 0.15, 0.8)).astype(int),
        "rating": (user % 4 + 1 + random.normal(size=rows)).round(2),
    }
    return pd.DataFrame(columns)


LOG, TEST = make_log(1500, users=30, seed=0), make_log(500, users=40, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "run"
    settings = ["data.label=click,rating", "train.epochs=1", "train.batch_size=50"]
    ranking.train(LOG, TEST, folder, overrides=settings)
    return folder


def near(value):
    return pytest.approx(value, abs=1e-4)


def test_the_figures_are_those_of_the_runs_model(run):
    page, (clicks, ratings) = Page(run), el.Predictor(run).predict(TEST).values()
    click, rating = ({name: row for name, *row in rows} for rows in page.rows["metrics"])
    assert float(click["AUC"][0]) == near(roc_auc_score(TEST.click, clicks))
    assert float(click["Log loss"][0]) == near(log_loss(TEST.click, clicks))
    assert float(rating["RMSE"][0]) == near(root_mean_squared_error(TEST.rating, ratings))
    assert [rows[0][0] for rows in page.rows["importance"]] == [MARKUP, "user_id"]

    _, known, new = page.rows["new-ids"][1]
    seen = TEST.user_id.isin(LOG.user_id)
    for row, chosen in (known, seen), (new, ~seen):
        assert int(row[2]) == chosen.sum()
        assert float(row[3]) == near(root_mean_squared_error(TEST.rating[chosen], ratings[chosen]))

    top, chosen = page.rows["frequent"][0][1], TEST[MARKUP] == MARKUP
    assert top[:2] == [MARKUP, str(chosen.sum())]
    assert [*map(float, top[2:])] == near([TEST.click[chosen].mean(), clicks[chosen].mean()])


def test_the_baseline_is_as_good_as_logistic_regression(run):
    ids = ["user_id", MARKUP]
    peer = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression())
    theirs = log_loss(TEST.click, peer.fit(LOG[ids], LOG.click).predict_proba(TEST[ids]))
    ours = {name: row for name, *row in Page(run).rows["metrics"][0]}["Log loss"][1]
    assert theirs - 0.03 < float(ours) < theirs + 0.003


def test_the_share_of_unknown_ids_is_that_of_the_pages_new_ids(run):
    new = (~TEST.user_id.isin(LOG.user_id)).sum()
    assert ranking.evaluate(run, TEST)["unknown_id_share"] == near(new / (2 * len(TEST)))


def test_text_stays_text(run):
    page = Page(run)
    assert not page.tags & {"img", "script", "link", "iframe"}
    assert "&lt;script&gt;alert(&#34;1" in page.source


def test_held_out_rows_are_measured_before_they_are_learned(tmp_path):
    log = LOG.drop(columns="rating").assign(user_id=[f"u{n // 3}" for n in range(len(LOG))])
    result = ranking.train(log, None, tmp_path, overrides=["train.epochs=1"])
    page = Page(tmp_path)
    assert float(page.rows["metrics"][0][1][1]) == near(result["auc"])
    assert [row[2] for row in page.rows["new-ids"][0][1:]] == ["0", "300"]


def test_a_run_without_evaluation_has_its_loss_and_the_page_can_be_turned_off(tmp_path):
    log, settings = LOG[:200].drop(columns="rating"), ["train.epochs=1", "data.holdout=0"]
    ranking.train(log, None, tmp_path / "on", overrides=settings)
    assert Page(tmp_path / "on").rows.keys() == {"loss", "columns"}
    ranking.train(log, None, tmp_path / "off", overrides=[*settings, "report.page=false"])
    assert not (tmp_path / "off" / "report.html").exists()


def test_ranks_write_the_same_page_and_keep_the_same_texts(logs, command, tmp_path):
    one, three = tmp_path / "one" / "run", tmp_path / "three" / "run"
    command(*train_arguments(logs, one, "deterministic=true"))
    arguments = train_arguments(logs, three, "deterministic=true")
    processes.on_ranks(3, processes.commands, arguments).succeeded()
    assert Page(three).source == Page(one).source
    (ours,), (theirs,) = ((run / "ids").iterdir() for run in (one, three))
    assert ours.read_bytes() == theirs.read_bytes()
