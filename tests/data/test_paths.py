import os

import boto3
import pytest
from moto.server import ThreadedMotoServer

from embedloom import InputError, to_keys
from embedloom.data import DataConfig, Dataset, infer_schema
from embedloom.data.batch import concatenate
from tests.data.support import assert_same, read
from tests.data.test_formats import FORMATS, parquet


def users(path):
    return read(path).ids[:, 0].tolist()


@pytest.fixture
def parts(save, tmp_path):
    for user, name in enumerate(["a/part-2.csv", "a/part-10.csv", "a/z/part-1.csv", "b[1].txt"]):
        save(f"label,uid\n1,{user}\n", name)
    for name in ("_SUCCESS", ".part-2.csv.crc", "_temporary/0/part-3.csv", "README.md"):
        save(b"\0junk", f"a/{name}")
    save("", "a/part-0.csv")
    save("label,uid\n", "a/part-1.csv")
    return tmp_path


def test_folders_globs_and_lists(parts, monkeypatch):
    assert users(parts / "a") == [0, 1, 2]
    assert users(parts / "b[1].txt") == [3]
    assert users([parts / "b[1].txt", parts / "a/z"]) == [3, 2]
    monkeypatch.chdir(parts)
    assert users(".") == users("*") == [0, 1, 2, 3]
    assert users("a/*.csv") == [0, 1]
    assert users("**/*.csv") == [0, 1, 2]


def test_wildcards_in_a_url(parts):
    assert users(f"file://{parts}/a/part-[0-9].csv") == [0]
    assert users(f"file://{parts}/a/part-??.csv") == [1]
    assert users(f"file://{parts}/b%5B1%5D.txt") == [3]


def test_paths_without_data(parts):
    (parts / "empty").mkdir()
    os.mkfifo(parts / "pipe")
    for path, cause in [
        (parts / "absent", "absent: no such file or folder"),
        (parts / "*.orc", "no file matches"),
        (parts / "empty", "holds no data files"),
        (parts / "pipe", "not a regular file"),
        ("odps://project/table", "MaxCompute"),
        ("nowhere://x/y", "cannot open the nowhere:// path"),
    ]:
        with pytest.raises(InputError, match=cause):
            infer_schema(path)


def test_hive_partitions_are_columns(save, tmp_path):
    for city in ("New%20York", "Oslo", "__HIVE_DEFAULT_PARTITION__"):
        save(parquet([{"label": 1, "uid": 5}]), f"log/dt=2024-01-31/city={city}/part-0.parquet")
    schema = infer_schema(tmp_path / "log")
    kinds = {column.name: column.kind for column in schema.columns}
    assert kinds == {"label": "label", "uid": "id", "dt": "time", "city": "id"}
    assert read(tmp_path / "log", schema).ids[:, 0].equal(to_keys(["New York", "Oslo", None]))
    assert read(tmp_path / "log/dt=2024-01-31/city=Oslo", schema).ids[0, 0] == to_keys("Oslo")


def test_partition_values_stay_text_and_must_be_utf8(save, tmp_path):
    for shop in ("007", "7", "a+b%3Dc", ""):
        save("label\n1\n", f"log/shop%20id={shop}/part-0.csv")
    keys = read(tmp_path / "log").ids[:, 0].tolist()
    assert sorted(keys) == sorted(to_keys(["007", 7, "a+b=c", None]).tolist())
    save("label\n1\n", "log/shop%20id=Z%FCrich/part-0.csv")
    with pytest.raises(InputError, match="Z%FCrich' does not decode to UTF-8"):
        read(tmp_path / "log")


@pytest.fixture
def store(monkeypatch):
    """An S3 server on loopback. The clients are told everything, so they look nowhere else."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummysecret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    address = "{}:{}".format(*server.get_host_and_port())
    client = boto3.Session().client("s3", endpoint_url=f"http://{address}")
    client.create_bucket(Bucket="logs")
    query = f"endpoint_override={address}&scheme=http&region=us-east-1"
    yield client, lambda path: f"s3://dummy:dummysecret@logs/{path}?{query}"
    server.stop()


def test_an_object_store(store, shop):
    client, url = store
    for index, name in enumerate(["parquet", "csv gzip", "tfrecord", "orc"]):
        content = FORMATS[name](shop.rows[30 * index :][:30])
        client.put_object(Bucket="logs", Key=f"day/part-{index}", Body=content)
    client.put_object(Bucket="logs", Key="day/_SUCCESS", Body=b"{}")
    client.put_object(Bucket="logs", Key="bad.csv", Body=b"label,uid\n1,1\n2,1\n")
    assert_same(read(url("day")), shop.batch)
    assert_same(read(url("day/part-*"), shop.schema), shop.batch)
    assert_same(read(url("day/part-[0-9]"), shop.schema), shop.batch)
    assert_same(read(url("d?y/part-?"), shop.schema), shop.batch)
    assert_same(read(url("day/part-[!23]"), shop.schema), shop.batch[:60])
    remote = Dataset(url("day"), shop.schema, DataConfig(shuffle_rows=40)).batches(8, training=True)
    assert sorted(concatenate(list(remote)).ids.tolist()) == sorted(shop.batch.ids.tolist())
    for path, cause in [("bad.csv", ", line 3, column 'label'"), ("absent", ": no such file")]:
        with pytest.raises(InputError, match=f"^s3://logs/{path}{cause}") as caught:
            read(url(path))
        assert "dummysecret" not in str(caught.value)
