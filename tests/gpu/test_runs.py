"""Click models from the command line: a run on the GPU is the run on the CPU."""

import shutil

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

import embedloom as el
from embedloom.ranking import DCNv2
from embedloom.training.run_folder import RunFolder
from tests import processes
from tests.cli.conftest import command as command
from tests.cli.runs import OWN_MODEL, assert_same_bits, records, train_arguments, weights, write_log
from tests.gpu.simulator import accelerator, watch
from tests.retrieval.support import sets

# Two tables, one of them pooled, and two steps: the interpreter is slow.
STEPS = ["data.columns.item_id.kind=ignore", "data.columns.price.buckets=false"]
STEPS += ["train.batch_size=12", "train.checkpoint_every=1", "record.steps=1-2"]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    write_log(folder / "train.csv", rows=24, users=8)
    write_log(folder / "test.csv", rows=20, seed=1, users=12)
    return folder


def train(logs, out, *settings):
    with pytest.raises(SystemExit, match=r"^0$"):
        processes.main(train_arguments(logs, out, *STEPS, *settings))
    return out


@pytest.fixture(scope="module")
def on_cpu(logs):
    return train(logs, logs / "cpu")


@pytest.fixture(scope="module")
def on_gpu(logs, device):
    return train(logs, logs / "gpu", f"device={device.type}")


def assert_same_run(run, reference):
    torch.testing.assert_close(weights(run), weights(reference), rtol=1e-3, atol=1e-4)
    figures = (records(each, "eval", "logloss", "rows")[-1] for each in (run, reference))
    np.testing.assert_allclose(*figures, rtol=1e-4)


def test_compare_finds_no_difference_but_the_device(command, on_gpu, on_cpu):
    result = command("compare", on_gpu, on_cpu, "--json")
    assert result["equal"]
    assert "device" in [setting["name"] for setting in result["settings"]]
    assert command("compare", on_gpu / "checkpoints", on_cpu / "checkpoints", "--json")["equal"]
    assert_same_run(on_gpu, on_cpu)


def test_a_step_waits_only_for_its_lookup_and_its_loss(logs, tmp_path, device):
    starts = []

    def note_start(module, _):
        if isinstance(module, DCNv2) and module.training:
            starts.append(traffic.waits)

    settings = "record.steps=", "train.checkpoint_every=", "train.precision=bf16", "model.name=dcn"
    with watch() as traffic, register_module_forward_pre_hook(note_start):
        train(logs, tmp_path / "run", f"device={device.type}", "train.batch_size=8", *settings)
    assert len(starts) == 3
    assert 0 < starts[2] - starts[0] <= 2 * 2, traffic.stacks[starts[0] : starts[2]]


@pytest.mark.parametrize("first", ["on_cpu", "on_gpu"])
def test_a_run_goes_on_where_it_did_not_start(
    command, request, logs, tmp_path, on_cpu, device, first
):
    run = shutil.copytree(request.getfixturevalue(first), tmp_path / "run")
    other = device.type if first == "on_cpu" else "cpu"
    command(*train_arguments(logs, run, *STEPS, f"device={other}"), "--resume-from", 1)
    assert_same_run(run, on_cpu)


@pytest.mark.parametrize("dtype", [None, "fp32", "int8"])
def test_scores_from_a_run_and_from_its_export(command, logs, tmp_path, on_gpu, device, dtype):
    model = tmp_path / "export" if dtype else on_gpu
    if dtype:
        command("export", on_gpu, "--out", model, "--dtype", dtype)

    def scores(*settings):
        out = tmp_path / "scores.parquet"
        command("predict", model, "--data", logs / "test.csv", "--out", out, *sets(*settings))
        return pq.read_table(out)["score"].to_numpy()

    with watch() as traffic:
        expected = scores()
    assert not traffic.waits, "where it was trained must not matter"
    if dtype == "fp32":
        predictor = el.Predictor(model, device=device)
        with watch() as traffic:
            found = predictor.predict(pyarrow.csv.read_csv(logs / "test.csv"))
    else:
        with watch() as traffic:
            found = scores(f"device={device.type}")
    assert traffic.waits
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_rows_beyond_the_gpus_budget(logs, tmp_path, device):
    settings = "tables.gpu_budget=1", "train.batch_size=24", "data.columns.price.buckets=true"
    with pytest.warns(UserWarning, match="than its gpu_budget holds"):
        run = train(logs, tmp_path / "run", f"device={device.type}", *settings)
    assert_same_run(run, train(logs, tmp_path / "cpu", *settings))


def test_a_device_that_is_not_there(command, logs, tmp_path, device):
    for name, cause in {"tpu": "not on 'tpu'", f"{device.type}:99": "last GPU"}.items():
        message = command(*train_arguments(logs, tmp_path / "run", f"device={name}"), status=2)
        assert cause in message
        assert "--set device=cpu" in message
    assert not any(tmp_path.iterdir())


def test_a_gpus_run_on_a_machine_without_one(command, logs, tmp_path, on_gpu, simulated):
    run = shutil.copytree(on_gpu, tmp_path / "run")
    config = (run / "config.toml").read_text().replace(f'"{simulated.type}"', '"cuda"')
    RunFolder(run).write_texts({"config.toml": config})
    (trained,) = records(run, "eval", "logloss")[-1]
    evaluated = command("eval", run, "--data", logs / "test.csv", "--json")
    assert evaluated["logloss"] == pytest.approx(trained, abs=1e-5)
    message = command(*train_arguments(logs, run), "--resume", status=2)
    assert "cannot use cuda" in message
    assert "--set device=cpu" in message


def test_a_full_gpu_gets_one_message(command, logs, tmp_path, device):
    def too_much(*_):
        raise torch.OutOfMemoryError

    line = train_arguments(logs, tmp_path / "run", f"device={device.type}")
    with register_module_forward_pre_hook(too_much):
        assert "set tables.gpu_budget" in command(*line, status=2)


def on_gpus(*lines):
    accelerator()
    processes.commands(*lines)


def test_more_ranks_than_gpus(logs, tmp_path, simulated):
    line = train_arguments(logs, tmp_path / "run", f"device={simulated.type}")
    ended = processes.on_ranks(2, on_gpus, line)
    assert ended.statuses == [2, 2]
    assert ended.err.count("2 ranks on this machine, each of which needs a GPU of its own") == 1


def test_two_ranks(command, logs, tmp_path, on_cpu, device):
    gpu, exact = f"device={device.type}", ["deterministic=true", "train.slices=2", OWN_MODEL]
    exact += ["train.steps=1", "record.steps=", "data.columns.tags.kind=ignore"]
    lines = [
        train_arguments(logs, tmp_path / "two", *STEPS, gpu),
        train_arguments(logs, tmp_path / "exact-two", *STEPS, gpu, *exact),
    ]
    if device.type != "cuda":  # as on two machines with one GPU each
        alone = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        processes.on_ranks(2, on_gpus, *lines, variables=alone).succeeded()
    elif torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    else:
        for line in lines:
            command(*line[:1], *line[2:], "--ranks", 2)
    assert command("compare", tmp_path / "two", on_cpu, "--json")["equal"]
    assert_same_bits(tmp_path / "exact-two", train(logs, tmp_path / "exact-one", gpu, *exact))
    assert not torch.are_deterministic_algorithms_enabled()
