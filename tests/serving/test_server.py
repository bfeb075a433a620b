"""`embedloom serve`, as a process. The oracle is `embedloom predict` or a `Predictor` beside it."""

import gzip
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import embedloom as el
from embedloom.checkpoint.export import Store
from embedloom.cli import main
from embedloom.serving import export as exporting
from embedloom.serving.publish import publish
from tests import processes
from tests.serving.servers import Client, serving, wait_until
from tests.serving.support import ROOT, flip_a_bit, train

ROW = {"user_id": "u1", "item_id": 2**60 + 3, "price": 1.5, "tags": "a|b"}
EMPTY = {"shape": [5001, 0], "datatype": "INT64", "data": []}
INFER = "/v2/models/model/infer"
KSERVE = Path(os.environ.get("EMBEDLOOM_TEST_KSERVE", ROOT / ".venv/kserve"))


@pytest.fixture(scope="module")
def server(export, folder):
    with serving(folder / "log", export, "--max-bytes", 400_000, "--max-rows", 5001) as client:
        yield client


@pytest.fixture(scope="module")
def other(folder, train_file):
    exporting.export(train(folder / "other-run", train_file, "seed=5"), folder / "other")
    return folder / "other"


def tensors(columns, binary=True):
    arrays = {name: np.asarray(values) for name, values in columns.items()}
    return [
        triton.InferInput(name, own.shape, np_to_triton_dtype(own.dtype)).set_data_from_numpy(
            own, binary_data=binary
        )
        for name, own in arrays.items()
    ]


def test_tritons_client_gets_the_offline_scores(server, export, rows, rows_file, scores):
    client, expected = (
        triton.InferenceServerClient(f"127.0.0.1:{server.port}"),
        scores(export, rows_file),
    )
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("model")
    assert not client.is_model_ready("model", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    described = client.get_model_metadata("model")
    assert {own["name"] for own in described["inputs"]} == set(ROW)
    as_json = [triton.InferRequestedOutput("score", binary_data=False)]
    for inputs, options in [
        (tensors(rows), {}),
        (tensors(rows, binary=False), {"outputs": as_json, "model_version": "1"}),
        (tensors({n: rows[[n]] for n in ROW}), {"request_compression_algorithm": "gzip"}),
    ]:
        answer = client.infer("model", inputs, request_id="r7", **options)
        np.testing.assert_array_equal(answer.as_numpy("score"), expected)
        assert answer.get_response()["id"] == "r7"
    with pytest.raises(InferenceServerException, match="lacks 'price'"):
        client.infer("model", tensors(rows.drop(columns="price")))
    with pytest.raises(InferenceServerException, match=r"'item_id'.*too large to be exact"):
        client.infer("model", tensors(rows[:1].astype({"item_id": np.float32})))


@pytest.mark.skipif(not KSERVE.exists(), reason="`make servers` installs KServe's client")
def test_kserves_client_gets_the_offline_scores(server, export, rows_file, scores):
    program = Path(__file__).with_name("kserve_client.py")
    lines = subprocess.check_output(
        [sys.executable, "-P", program, f"http://127.0.0.1:{server.port}", rows_file],
        env={"PYTHONPATH": str(KSERVE)},
    ).splitlines()
    np.testing.assert_array_equal(list(map(json.loads, lines)), [scores(export, rows_file)] * 2)


def test_one_value_stands_for_every_row(server, export):
    items, predictor = [2**60 + 1, 2**60 + 3], el.Predictor(export)
    expected = predictor.predict(
        {name: [value] * 2 for name, value in ROW.items()} | {"item_id": items}
    )
    answer = server.ok("/predict", ROW | {"item_id": items})
    assert answer == {"score": pytest.approx(expected, abs=1e-6), "version": 1}
    client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
    one = {"user_id": np.array(["u1"], object), "price": [1.5], "item_id": items}
    for tags in [["a", "b"]], ["a|b"], ["a|b", "a|b"]:
        found = client.infer("model", tensors(one | {"tags": np.array(tags, object)}))
        np.testing.assert_allclose(found.as_numpy("score"), expected, atol=1e-6)
    assert len(server.ok("/predict", ROW | {"tags": ["a"] * 5002})["score"]) == 1
    missing = server.ok("/predict", ROW | {"price": float("nan")})["score"]
    assert missing == predictor.predict(ROW | {"price": None}).tolist()


def message(**changes):
    inputs = [{"name": n, "shape": [1], "datatype": "BYTES", "data": [v]} for n, v in ROW.items()]
    return {"inputs": [own | changes if own["name"] == "price" else own for own in inputs]}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/predict", ROW | {"price": "cheap"}, 400, "'price'"),
        ("/predict", ROW | {"price": float("inf")}, 400, "'price'"),
        ("/predict", ROW | {"user_id": [{"a": 1}]}, 400, "'user_id'"),
        ("/predict", ROW | {"user_id": "\ud800"}, 400, "not JSON"),
        ("/predict", ROW | {"price": [1, 2], "item_id": [1, 2, 3]}, 400, "'price'"),
        ("/predict", {"user_id": "u1"}, 400, "'item_id'"),
        ("/predict", b'"/etc/passwd"', 400, "Expected `object`"),
        ("/predict", b"[" * 100_000, 400, "not JSON"),
        ("/predict", ROW | {"item_id": [1] * 5002}, 413, "limit of 5,001"),
        (
            "/predict",
            ROW | {"item_id": [1] * 5000, "tags": "a|" * 9999},
            400,
            "more than the limit",
        ),
        ("/predict", ROW | {"tags": [None] + [[]] * 5001}, 413, "5,002 rows of 'tags'"),
        ("/predict", ROW | {"user": {"age": [1] * 5002}}, 413, "5,002 rows of 'user.age'"),
        ("/predict", ROW | {"user_id": "u" * 400_000}, 413, "limit of 400,000 bytes"),
        ("/recommend", {"history": []}, 404, "no retriever"),
        ("/predict", None, 405, "POST"),
        ("/v2/repository/models/x/load", {}, 404, "/docs"),
        ("/v2/models/..%2Fx/infer", message(), 404, ""),
        ("/v2/models/x/infer", message(), 404, "is 'model'"),
        (INFER, message(shape=[2]), 400, "'price'"),
        (INFER, message(shape=[10**12, 0], data=[]), 400, "'price'"),
        (INFER, {"inputs": [EMPTY | {"name": f"x{n}"} for n in range(101)]}, 400, "empty lists"),
        (INFER, message(datatype="BF16"), 400, "'price'"),
        (INFER, message(data=None, parameters={"binary_data_size": 8}), 400, "'price'"),
        (INFER, message(name="tags"), 400, "'tags': it is given twice"),
        (INFER, message() | {"outputs": [{"name": "x"}]}, 400, "but 'score'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named(server, path, body, status, words):
    found, answer = server.send(path, body)
    assert (found, words in answer["error"]) == (status, True), answer


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(list(ROW)), VALUES), st.lists(VALUES, max_size=2))
def test_no_value_fails_the_server(server, changes, data):
    assert server.send("/predict", ROW | changes)[0] in (200, 400)
    assert server.send(INFER, message(data=data, shape=[len(data)]))[0] in (200, 400)


def test_a_compressed_body_has_the_same_limit(server):
    body = gzip.compress(b" " * 10**7)
    assert server.send("/predict", body, {"Content-Encoding": "gzip"})[0] == 413


def test_metrics_and_docs(server):
    def counts():
        own = [
            server.metric(f"{n}_total", column=c)
            for c in ("user_id", "tags")
            for n in ("ids", "unknown_ids")
        ]
        return np.array(
            [*own, server.metric("request_seconds_count", route="predict", status="200")]
        )

    before = counts()
    server.ok("/predict", ROW | {"user_id": ["u1", "new", "newer", None], "tags": "a|b|z"})
    assert (counts() - before).tolist() == [3, 2, 3, 1, 1]
    assert 0 < server.metric("unknown_id_share", column="user_id") < 1
    assert 0 < server.metric("model_age_seconds") < 3600
    operation = server.ok("/openapi.json")["paths"]["/predict"]["post"]
    assert set(
        operation["requestBody"]["content"]["application/json"]["schema"]["required"]
    ) == set(ROW)
    assert "<code>user_id</code>" in server.ok("/docs")


def test_it_listens_on_loopback_alone(server):
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    listening = [own[1] for own in sockets if own[3] == "0A"]
    assert [own for own in listening if own.endswith(f":{server.port:04X}")] == [
        f"0100007F:{server.port:04X}"
    ]


def begin(port, body, headers=""):
    """Send all of a request but its last byte."""
    connection = socket.create_connection(("127.0.0.1", port))
    head = f"POST /predict HTTP/1.1\r\nHost: x\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body[:-1])
    return connection


def test_token_queue_and_drain(export, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDLOOM_TOKEN", "s3cret")
    with serving(tmp_path / "log", export, "--max-queue", 2, "--name", "ctr") as server:
        for path, body in ("/predict", ROW), ("/metrics", None), ("/v2/models/ctr", None):
            assert server.send(path, body)[0] == 401
            assert server.send(path, body, {"Authorization": "Bearer s3cre"})[0] == 401
            assert server.send(path, body, {"Authorization": "Bearer s3cret"})[0] == 200
        server.headers, body = {"Authorization": "Bearer s3cret"}, json.dumps(ROW).encode()
        slow = [begin(server.port, body, "Authorization: Bearer s3cret\r\n") for _ in range(3)]
        (refused,), _, _ = select.select(slow, [], [], 120)
        assert refused.recv(100).startswith(b"HTTP/1.1 429")
        slow.remove(refused)
        refused.close()
        os.kill(server.process.pid, signal.SIGTERM)
        wait_until(lambda: not Client(server.port).answers("/v2/health/live"))
        for connection in slow:
            connection.sendall(body[-1:])
            assert connection.recv(100).startswith(b"HTTP/1.1 200")
        server.process.join(60)
        assert server.process.exitcode == 0
    assert "s3cret" not in (tmp_path / "log").read_text()


def test_workers_swap_versions_under_load(export, other, rows, tmp_path):
    request, models = rows[:40].to_dict("list"), [export, other]
    expected = [el.Predictor(model).predict(request) for model in models]
    publish(export, store := tmp_path / "store")
    done = threading.Event()

    def load(port):
        client, seen = Client(port), []
        while not done.wait(0.01):
            answer = client.ok("/predict", request)
            np.testing.assert_array_equal(answer["score"], expected[(answer["version"] - 1) % 2])
            seen.append(answer["version"])
        return seen

    with serving(tmp_path / "log", store, "--workers", 2) as server, ThreadPoolExecutor() as pool:
        clients = [pool.submit(load, server.port) for _ in range(3)]
        try:
            for number in range(2, 7):
                publish(models[(number - 1) % 2], store)
                wait_until(lambda number=number: server.metric("model_version") == number)
        finally:
            done.set()
        seen = [client.result() for client in clients]
        assert all(own == sorted(own) and len(set(own)) > 1 for own in seen)
        wait_until(lambda: server.metric("request_seconds_count") == sum(map(len, seen)))

        children = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children")
        workers = children.read_text().split()
        base = str(store / Store(store).version(6).base.file.path)
        for worker in workers:
            maps = Path(f"/proc/{worker}/maps").read_text().splitlines()
            assert {line.split()[1] for line in maps if line.endswith(base)} == {"r--s"}
        os.kill(int(workers[0]), signal.SIGKILL)
        wait_until(lambda: set(children.read_text().split()) - set(workers))
        assert Client(server.port).ok("/predict", request)["version"] == 6
        os.kill(server.process.pid, signal.SIGTERM)
        server.process.join(60)
        assert server.process.exitcode == 0


def test_a_damaged_version_is_skipped(export, other, tmp_path, command):
    store, log = tmp_path / "store", tmp_path / "log"
    command("publish", export, "--to", store)
    command("publish", other, "--to", store)
    delta = store / Store(store).version(2).layers[-1].file.path
    flip_a_bit(delta, delta.stat().st_size - 9)
    with serving(log, store) as server:

        def serves(number, model):
            wait_until(lambda: server.ok("/predict", ROW)["version"] == number)
            scores = el.Predictor(model).predict(ROW).tolist()
            return server.ok("/predict", ROW)["score"] == scores

        assert serves(1, export)
        assert f"Version 2 is skipped, and 1 serves: {delta} was altered" in log.read_text()
        assert server.metric("skipped_versions_total") == 1
        command("publish", other, "--to", store)
        assert serves(3, other)
        command("rollback", store, "--to", 1)
        assert serves(1, export)
        shutil.rmtree(store)
        wait_until(lambda: server.metric("store_errors_total"))
        assert serves(1, export)
        command("publish", other, "--to", store)
        wait_until(lambda: serves(1, other))


def test_what_cannot_be_served_is_refused(export, own_run, server, tmp_path):
    for arguments, words in [
        ([tmp_path], "is not a run's folder"),
        ([export, export], "second ranker"),
        ([own_run], "OwnModel"),
        ([export, "--port", server.port], "already in use"),
        ([export, "--token", ""], "not empty"),
    ]:
        ended = processes.on_ranks(1, main, ["serve", *map(str, arguments)])
        assert (ended.statuses, words in ended.err) == ([2], True), ended.err
