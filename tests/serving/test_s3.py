"""Stores, checkpoints and runs in a real S3 server. The oracle is the same work in a folder."""

import functools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import numpy as np
import pytest
import torch

import embedloom as el
from embedloom import checkpoint, storage
from embedloom.checkpoint.export import Checkpoint, Export, Store
from embedloom.checkpoint.export.publishing import publish_weights
from embedloom.serving.server.metrics import Metrics
from embedloom.serving.server.versions import Follower
from embedloom.storage import s3
from tests import processes
from tests.serving.servers import MINIO, SECRET, S3Server, serving, wait_until
from tests.serving.support import SMALL, flip_a_bit
from tests.serving.test_store import (
    CONTENTS,
    assert_kills_leave_a_whole_version,
    assert_serves,
    change,
    new_model,
    publish,
)

pytestmark = pytest.mark.skipif(not MINIO, reason="`make servers` installs MinIO")


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def url(minio, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMBEDLOOM_CACHE", str(tmp_path / "cache"))
    yield f"s3://models/{tmp_path.name}"
    assert not Path("s3:").exists()


def objects(url):
    client, prefix = boto3.Session().client("s3"), url.removeprefix("s3://models/") + "/"
    listed = client.list_objects_v2(Bucket="models", Prefix=prefix).get("Contents", [])
    bodies = {own["Key"]: client.get_object(Bucket="models", Key=own["Key"]) for own in listed}
    return {key.removeprefix(prefix): own["Body"].read() for key, own in bodies.items()}


def another_machine(monkeypatch):
    monkeypatch.setenv("EMBEDLOOM_CACHE", os.environ["EMBEDLOOM_CACHE"] + "+")


def test_a_store_is_published_pruned_and_rolled_back(url, tmp_path, monkeypatch):
    model, random = new_model(), np.random.default_rng(0)
    for number in 1, 2, 3, 4:
        change(model, random)
        result = publish(model, url, tmp_path / "a", keep=2, full=number == 2)
        assert (result["version"], result["delta"]) == (number, number > 2)
        another_machine(monkeypatch)
        assert_serves(Export(url), model)
    store = Store(url)
    needed = {file.path for number in (3, 4) for file in store.version(number).files}
    manifests = {"store.json", "versions/00000003.json", "versions/00000004.json"}
    assert objects(url).keys() == needed | manifests
    assert store.roll_back() == (4, 3)
    assert not checkpoint.verify(url)


def test_a_run_trains_resumes_and_is_served(url, command, train_file, rows, tmp_path, monkeypatch):
    settings = [
        *SMALL,
        "train.checkpoint_every=2",
        "train.checkpoint_deltas=1",
        "train.keep_last=1",
    ]
    flags = ["--train", train_file, "--eval", train_file, *(f"--set={own}" for own in settings)]
    for out in f"{url}/run", "run":
        command("train", *flags, "--out", out, "--set", "train.steps=4")
        another_machine(monkeypatch)
        assert f"{out} already holds a run" in command("train", *flags, "--out", out, status=2)
        command("train", *flags, "--out", out, "--set", "train.steps=8", "--resume")
    expected, stored = el.Predictor("run").predict(rows[:5]), objects(f"{url}/run")
    kept = {name.split("/")[1] for name in stored if name.startswith("checkpoints/")}
    assert kept == {path.name for path in Path("run/checkpoints").iterdir()}
    assert not any(SECRET.encode() in body for body in stored.values())
    command("checkpoint", "verify", f"{url}/run")
    command("export", f"{url}/run", "--out", f"{url}/export")
    command("publish", f"{url}/run", "--to", f"{url}/store")
    for name in "run", f"run/checkpoints/{max(kept)}", "export", "store":
        np.testing.assert_array_equal(el.Predictor(f"{url}/{name}").predict(rows[:5]), expected)
    another_machine(monkeypatch)
    with serving(tmp_path / "log", f"{url}/store") as server:
        command("publish", f"{url}/export", "--to", f"{url}/store")
        request = rows[:5].to_dict("list")
        wait_until(lambda: server.ok("/predict", request)["version"] == 2)
        assert server.ok("/predict", request)["score"] == expected.tolist()
    processes.on_ranks(
        2,
        processes.commands,
        [
            "train",
            *flags,
            "--out",
            f"{url}/run",
            "--resume",
            "--set=train.steps=10",
            "--set=train.epochs=2",
        ],
    ).succeeded()
    assert checkpoint.describe(f"{url}/run")["ranks"] == 2


def test_a_server_fetches_a_damaged_copy_again(url, command, export):
    command("publish", export, "--to", url)
    command("publish", export, "--to", url, "--full")
    store = Store(url)
    copy = store.folder.root / store.version(2).base.file.path
    flip_a_bit(copy, copy.stat().st_size - 9)
    follower = Follower(url, None, Metrics())
    assert follower.served.version == 1
    wait_until(follower.poll, 20)
    assert follower.served.version == 2


def test_a_delta_outlives_a_save_over_its_base(url, monkeypatch):
    model, random = new_model(), np.random.default_rng(1)
    el.save(f"{url}/base", model)
    change(model, random)
    el.save(f"{url}/delta", model, since=f"{url}/base")
    another_machine(monkeypatch)
    el.save(f"{url}/base", new_model(5))
    checkpoint.merge(f"{url}/delta", f"{url}/full")
    for name in "delta", "full":
        el.load(f"{url}/{name}", loaded := new_model(0))
        keys = model["item"].keys()
        assert loaded["item"].num_keys == len(keys)
        assert torch.equal(loaded["item"](keys), model["item"](keys))
    assert len(el.read_table(f"{url}/base", "item")[0]) == 5
    with pytest.raises(el.InputError, match="both in S3"):
        el.save("delta", model, since=f"{url}/base")


def test_errors_name_the_cause_and_no_credential(url, command, export, monkeypatch):
    assert "NoSuchBucket" in command("publish", export, "--to", "s3://absent/x", status=2)
    assert "does not exist" in command("publish", f"{url}/absent", "--to", "x", status=2)
    in_url = command("publish", export, "--to", f"s3://key:{SECRET}@models/x", status=2)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"wrong-{SECRET}")
    wrong = command("publish", export, "--to", url, status=2)
    assert ("not in the URL" in in_url, "403" in wrong) == (True, True)
    assert SECRET not in in_url + wrong
    assert "not a URL" in command("init", "--recipe", "recsdk-dlrm", "--out", f"{url}/a", status=2)


def test_writers_on_two_machines_take_turns(url, monkeypatch):
    monkeypatch.setattr(s3, "LEASE_SECONDS", 3.0)
    with storage.open_folder(url).locked():
        another_machine(monkeypatch)
        with pytest.raises(el.InputError, match="another process"), storage.mirrored(url):
            pass
    with storage.mirrored(url) as folder:
        (folder / "a").write_text("b")
    assert objects(url) == {"a": b"b"}


def publish_until_killed(environment, step, url, path):
    """Dies as it is about to send its request number `step`."""
    os.environ.update(environment)
    steps = iter(range(1000))

    def count(event, arguments):
        data = arguments[1] if event == "http.client.send" else None
        is_write = type(data) is bytes and data.startswith((b"PUT /", b"POST /", b"DELETE /"))
        if is_write and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    publish_weights(Store(url), Checkpoint(path), CONTENTS, keep=1, full=True)


def test_a_publisher_killed_at_any_request_loses_no_version(url, tmp_path):
    publisher = functools.partial(publish_until_killed, dict(os.environ))
    assert_kills_leave_a_whole_version(url, tmp_path, objects, publisher)


def test_a_server_killed_in_mid_write_loses_no_version(url, minio, tmp_path, monkeypatch):
    old, new = new_model(), new_model(600_000)  # large enough to go in parts
    publish(old, url, tmp_path / "old")
    el.save(tmp_path / "new", new)
    parts = minio.folder / "data/.minio.sys/multipart"
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(publish_weights, Store(url), Checkpoint(tmp_path / "new"), CONTENTS)
        wait_until(lambda: any(parts.glob("*")) or work.done())
        minio.kill()
        error = work.exception()
    try:
        assert isinstance(error, el.InputError)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "20")
        with ThreadPoolExecutor(1) as pool:  # This one starts while the server is down.
            reading = pool.submit(Export, url)
            minio.start()
    finally:
        if minio.process.poll() is not None:
            minio.start()
    assert_serves(reading.result(), old)
    assert publish_weights(Store(url), Checkpoint(tmp_path / "new"), CONTENTS)["version"] == 2
    assert not checkpoint.verify(url)
    another_machine(monkeypatch)
    assert_serves(Export(url, 1), old)
    assert Export(url).sources["item"].num_keys == 600_000
