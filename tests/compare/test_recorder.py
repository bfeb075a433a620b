import copy
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import embedloom as el
from embedloom.compare import assert_same, compare
from embedloom.compare.recording.format import Recording
from tests.compare.runs import IDS, Model, Run, batch_of, loss_of, place_of

VERSION_1 = Path(__file__).parents[1] / "release/formats/recording-1"


def items_of(path, step):
    (snapshot,) = Recording(path).read(step).values()
    items = (item for item in snapshot.items if item.kind != "argument" or item.name == "numbers")
    return {(item.stage, item.name): item.parts for item in items}


def test_what_is_stored_is_what_plain_torch_computes(tmp_path):
    run = Run(Model(plain=True), torch.optim.Adagrad).train([1])
    before, batch = copy.deepcopy(run.model), batch_of(2)
    loss = loss_of(before, batch)
    loss.backward()
    items = items_of(run.record(tmp_path, range(2, 3)), 2)

    keys, counts = batch["tags"].unique(return_counts=True)
    assert len(keys) < IDS
    for stage, column, expected in [
        ("input", "count", counts),
        ("lookup", "weight", before.tags.weight[keys]),
        ("gradient", "weight", before.tags.weight.grad[keys]),
        ("update", "weight", run.model.tags.weight[keys]),
        ("update", "slot.sum", run.sparse.state[run.model.tags.weight]["sum"][keys]),
    ]:
        assert torch.equal(items[stage, "tags"]["key"], keys)
        assert torch.equal(items[stage, "tags"][column], expected)
    assert items["loss", "loss"]["0"] == loss
    assert torch.equal(items["input", "numbers"]["0"], batch["numbers"])
    assert torch.equal(items["start", "top.0.bias"]["weight"], before.top[0].bias)
    assert torch.equal(items["gradient", "top.0.bias"]["weight"], before.top[0].bias.grad)
    assert torch.equal(items["update", "top.0.bias"]["weight"], run.model.top[0].bias)


@pytest.mark.parametrize(
    ("sparse", "theirs", "ours"),
    [
        (False, torch.optim.SGD, el.optim.SGD),
        (True, torch.optim.SparseAdam, el.optim.Adam),
        (True, lambda p, lr: torch.optim.Adagrad(p, lr, eps=1e-6), el.optim.Adagrad),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_move_from_plain_torch_changes_nothing(tmp_path, sparse, theirs, ours):
    plain = Model(plain=True, sparse=sparse)
    moved = Run(el.convert(copy.deepcopy(plain)), ours)
    plain = Run(plain, theirs)
    # In lockstep, so each recorder must tell its own loss from the other's.
    with plain.recording(tmp_path / "plain"), moved.recording(tmp_path / "moved"):
        for step in range(1, 11):
            plain.train([step])
            moved.train([step])
    result = compare(tmp_path / "moved", tmp_path / "plain")
    assert result.equal
    assert len(result.cells) == 1 + 5 * 10


def test_a_plain_table_pairs_with_ours_at_the_same_path(tmp_path):
    plain, own = Model(plain=True), Model(name="items", padding_idx=0)
    for name in "item", "tags":
        getattr(own, name).assign(range(IDS), getattr(plain, name).weight)
    golden = Run(plain, torch.optim.SGD).record(tmp_path / "plain")
    assert_same(Run(own, el.optim.SGD).record(tmp_path / "own"), golden, tables=["items"])


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16}, {"admit_after": 2, "max_keys": 12}]
)
def test_recording_changes_no_bit(tmp_path, options):
    states = []
    for path in tmp_path, None:
        run = Run(Model(**options))
        with run.recording(path, steps=[2, 3, 5]):
            run.train(range(1, 7))
        slots = [optimizer.state_dict()["state"] for optimizer in run.optimizers]
        states.append([run.model.state_dict(), *slots, torch.get_rng_state()])
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert Recording(tmp_path).steps == [2, 3, 5]


def test_other_steps_copy_nothing_and_the_end_leaves_no_trace(tmp_path, monkeypatch):
    run, backward = Run(), torch.autograd.backward
    with run.recording(tmp_path, steps=[3]):
        with monkeypatch.context() as patch:
            patch.setattr("embedloom.compare.recording.recorder.StepCapture", None)
            patch.setattr("embedloom.compare.recording.capture.copy_vectors", None)
            run.train([1, 2])
        run.train([3])
        assert Recording(tmp_path).steps == [3]  # Whole, although the run goes on.
        assert not run.model.item.observers
        assert not run.model._forward_pre_hooks
        assert torch.autograd.backward is backward
    assert not run.dense._optimizer_step_pre_hooks
    assert not run.sparse._optimizer_step_post_hooks


def accumulate(run, batch):
    for rows in slice(None, 24), slice(24, None):
        (loss_of(run.model, batch, rows) / 2).backward()
    run.dense.step()
    run.sparse.step()


def with_closure(run, batch):
    run.sparse.step(lambda: loss_of(run.model, batch).backward())
    run.dense.step()


def with_scaler(run, batch):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(run.model, batch)).backward()
    scaler.step(run.dense)
    scaler.step(run.sparse)


def with_checkpointing(run, batch):
    checkpoint(loss_of, run.model, batch, use_reentrant=False).backward()
    run.dense.step()
    run.sparse.step()


def with_evaluation(run, batch):
    with torch.no_grad():
        loss_of(run.model.eval(), batch_of(99))
    with torch.device("cpu"):
        loss_of(run.model.train(), batch).backward()
    run.dense.step()
    run.sparse.step()


def compiled(run, batch):
    loss_of(torch.compile(run.model, backend="eager"), batch).backward()
    run.dense.step()
    run.sparse.step()


@pytest.mark.parametrize(
    "step", [accumulate, compiled, with_closure, with_scaler, with_checkpointing, with_evaluation]
)
def test_other_ways_to_take_the_same_step(tmp_path, step):
    run = Run()
    with run.recording(tmp_path / "test"):
        for number in 1, 2:
            step(run, batch_of(number))
            run.model.zero_grad()
    assert_same(tmp_path / "test", Run().record(tmp_path / "golden", range(1, 3)))


def test_an_optimizer_that_sits_a_step_out_does_not_shift_the_count(tmp_path):
    run = Run()
    with run.recording(tmp_path / "test", steps=[1, 2, 3]):
        run.train([1])
        loss_of(run.model, batch_of(2)).backward()
        run.sparse.step()
        run.model.zero_grad()
        run.train([3])
    golden = Run().record(tmp_path / "golden", range(1, 4))
    assert place_of(compare(tmp_path / "test", golden)) == (2, "gradient", "top.2.bias")
    assert_same(tmp_path / "test", golden, stages=["input"])


def test_a_step_that_crashes_is_kept_as_far_as_it_got(tmp_path):
    run, backward = Run(faults={(2, "after"): lambda run: 1 / 0}), torch.autograd.backward
    with pytest.raises(ZeroDivisionError):
        run.record(tmp_path)
    assert {stage for stage, _ in items_of(tmp_path, 2)} == {"input", "lookup", "loss"}
    assert torch.autograd.backward is backward


def test_config_and_environment_are_kept(tmp_path):
    Run().record(tmp_path, range(1, 2), config={"data": {"path": Path("a"), "rate": torch.nan}})
    settings = Recording(tmp_path).read(1)[0].settings
    assert (settings["config.data.path"], settings["config.data.rate"]) == ("a", "nan")
    assert (settings["torch"], settings["embedloom"]) == (torch.__version__, el.__version__)
    assert (settings["device"], settings["ranks"]) == ("cpu", 1)
    assert settings["threads"] == torch.get_num_threads()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": range(3)}, "count from 1"),
        ({"steps": []}, "one at least"),
        ({"steps": 10}, "whole numbers"),
        ({"steps": "5-1"}, "rising ranges"),
        ({"optimizers": []}, "optimizers"),
        ({"path": __file__}, "cannot record"),
    ],
)
def test_bad_arguments_leave_an_earlier_recording_alone(tmp_path, options, message):
    run = Run()
    run.record(tmp_path, range(1, 2))
    arguments = {"path": tmp_path, "model": run.model, "optimizers": run.optimizers} | options
    with pytest.raises(el.InputError, match=message), el.record(**arguments):
        pass
    assert Recording(tmp_path).steps == [1]


def flip_a_bit(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize("name", ["rank-0.jsonl", "rank-0-step-00000002.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [None, flip_a_bit, lambda d: b"", lambda d: d[:-1], lambda d: d[: d.rfind(b"\n", 0, -1) + 1]],
)
def test_damage_is_refused_with_the_name_of_the_file(command, tmp_path, name, damage):
    path = shutil.copytree(VERSION_1, tmp_path / "copy") / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert str(path) in command("compare", path.parent, VERSION_1, status=2)


def test_a_recording_that_is_still_being_written_is_refused(tmp_path):
    run = Run()
    with run.recording(tmp_path):
        run.train([1])
        with pytest.raises(el.InputError, match="still going"):
            compare(tmp_path, tmp_path)


def test_a_later_version_asks_for_an_upgrade(tmp_path):
    (tmp_path / "rank-0.jsonl").write_text('{"format": "embedloom-recording", "version": 2}\n')
    with pytest.raises(el.InputError, match="upgrade"):
        compare(tmp_path, VERSION_1)


def test_version_1_still_compares(tmp_path):
    assert_same(Run().record(tmp_path, range(1, 3)), VERSION_1)


def test_resuming_after_the_last_step_leaves_the_recording_complete(tmp_path):
    run = Run()
    run.record(tmp_path, range(1, 3))
    with run.recording(tmp_path, steps=range(1, 3), first_step=3):
        run.train([3])
        assert_same(tmp_path, VERSION_1)  # As a kill here would leave it.


def test_a_second_recorder_is_refused_and_touches_nothing(tmp_path):
    run = Run()
    with run.recording(tmp_path, steps=range(1, 3)):
        run.train([1])
        with pytest.raises(el.InputError, match="another process is recording"):
            Run(Model(seed=1)).record(tmp_path)
        run.train([2])
    assert_same(tmp_path, VERSION_1)
    assert not list(tmp_path.glob(".*"))
