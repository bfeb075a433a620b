"""Retrieval over HTTP, alone and before a ranker. The oracle is the two classes, called in turn."""

import numpy as np
import pandas as pd
import pytest
import tritonclient.http as triton

import embedloom as el
from embedloom import ranking
from embedloom.retrieval import Retriever
from embedloom.serving.publish import publish
from tests.retrieval.conftest import fitted, world  # noqa: F401
from tests.retrieval.support import ITEMS
from tests.serving.servers import serving
from tests.serving.test_server import tensors

HISTORY = ["g1-2", "g1-3", "gone"]


@pytest.fixture(scope="module")
def ranker(folder):
    random = np.random.default_rng(0)
    log = pd.DataFrame(
        {
            "item_id": random.choice(ITEMS, 300),
            "seen": ["|".join(random.choice(ITEMS, 3)) for _ in range(300)],
            "city": random.choice(["Oslo", "Lima"], 300),
            "click": random.integers(2, size=300),
            "like": random.integers(2, size=300),
        }
    )
    log.to_csv(folder / "ranker.csv", index=False)
    settings = ["data.label=click,like", "data.columns.seen.candidate=item_id", "model.name=din"]
    ranking.train(
        str(folder / "ranker.csv"), None, folder / "ranker", overrides=[*settings, "data.holdout=0"]
    )
    return folder / "ranker"


def test_a_retriever_serves_from_a_store(fitted, tmp_path):  # noqa: F811
    publish(fitted, tmp_path / "store")
    retriever = Retriever(fitted)
    with serving(tmp_path / "log", tmp_path / "store") as server:
        timed = {"times": [None, 1_700_000_000, 1_700_000_060], "now": "2023-11-14T22:15:20Z"}
        assert retriever.retrieve(HISTORY, **timed) != retriever.retrieve(HISTORY)
        for options in {}, timed, {"top": 3, "exclude_seen": True, "where": {"category": "g2"}}:
            ids, scores = retriever.retrieve(HISTORY, **options)
            answer = server.ok("/recommend", {"history": HISTORY, **options})
            assert answer == {"ids": ids, "scores": pytest.approx(scores), "version": 1}
        assert server.metric("unknown_id_share", column="history") == pytest.approx(1 / 3)
        client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
        inputs = tensors({"history": np.array(HISTORY, object)})
        found = client.infer("model", inputs, parameters={"top": 4}).as_numpy("ids")
        assert [own.decode() for own in found] == retriever.retrieve(HISTORY, top=4).ids
        for body, status, words in [
            ({"history": "g1-2"}, 400, "history"),
            ({"history": [], "topp": 3}, 400, "topp"),
            ({"history": [], "where": {"colour": "red"}}, 400, "colour"),
            ({"history": [], "top": 10**9}, 413, "limit"),
        ]:
            found, answer = server.send("/recommend", body)
            assert (found, words in answer["error"]) == (status, True), answer
        assert server.send("/predict", {})[0] == 404


def test_a_ranker_orders_what_is_retrieved(fitted, ranker, tmp_path):  # noqa: F811
    ids = Retriever(fitted).retrieve(HISTORY, top=3).ids
    rows = {"item_id": ids, "seen": ["|".join(HISTORY)] * 3, "city": ["Oslo"] * 3}
    scores = el.Predictor(ranker).predict(rows)
    request = {"history": HISTORY, "features": {"city": "Oslo"}, "candidates": 3, "top": 2}
    with serving(tmp_path / "log", fitted, ranker) as server:
        assert server.ok("/predict", rows).keys() == {"score_click", "score_like", "version"}
        for name, options in ("score_click", {}), ("score_like", {"by": "score_like"}):
            answer, best = server.ok("/recommend", request | options), np.argsort(-scores[name])[:2]
            assert answer["ids"] == [ids[place] for place in best]
            np.testing.assert_allclose(answer["scores"], scores[name][best], atol=1e-6)
        assert server.ok("/recommend", request | {"allow": []})["ids"] == []
        assert "'city'" in server.send("/recommend", {"history": HISTORY})[1]["error"]
