"""One combined optimizer against one of torch's. tests/peers has the slower trainers."""

import copy
import io

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import embedloom as el
from embedloom.compare import assert_same
from tests.nn.twins import (
    SIZE,
    adagrad,
    assert_alike,
    assert_same_outcome,
    batches,
    train,
    twins,
    with_native_table,
)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("over", ["model", "groups"])
def test_schedule_clipping_and_loss_scaling(native, over):
    plain, ours = twins()
    ours, norms = with_native_table(plain) if native else ours, []
    for model in ours, plain:
        optimizer, scaler = adagrad(model), torch.amp.GradScaler("cpu")
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=9, cycle_momentum=False)
        for number, pair in enumerate(batches(8).split(2)):
            for ids in pair:
                scaler.scale(model(ids) * (1e38 if number == 1 else 1)).backward()
            scaler.unscale_(optimizer)
            grouped = [p for group in optimizer.param_groups for p in group["params"]]
            norm = nn.utils.clip_grad_norm_(
                grouped if over == "groups" else model.parameters(), 0.2
            )
            norms.append(norm.nan_to_num(0, 0))
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            model.zero_grad()
        assert scaler.get_scale() == 2**15
    assert_close(norms[:4], norms[4:])
    assert_close(ours.item(torch.arange(SIZE)), plain.item.weight)
    assert_close(ours.top.weight, plain.top.weight)


def by_state_dict(folder, model, optimizer, new_model, new_optimizer):
    buffer = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], buffer)
    of_model, of_optimizer = torch.load(io.BytesIO(buffer.getvalue()))
    new_model.load_state_dict(of_model)
    new_optimizer.load_state_dict(of_optimizer)
    return new_model, new_optimizer


def by_checkpoint(folder, model, optimizer, new_model, new_optimizer):
    el.save(folder, model, [optimizer])
    el.load(folder, new_model, [new_optimizer])
    return new_model, new_optimizer


def by_copy(folder, model, optimizer, *_):
    return copy.deepcopy((model, optimizer))


@pytest.mark.parametrize("carry", [by_state_dict, by_checkpoint, by_copy])
def test_training_goes_on_from_a_saved_state(tmp_path, carry):
    (plain, ours), new = twins(), twins()[1]
    optimizers = adagrad(plain), adagrad(ours)
    for model, optimizer in zip((plain, ours), optimizers, strict=True):
        train(model, optimizer)
    new, optimizer = carry(tmp_path, ours, optimizers[1], new, adagrad(new))
    for model, own in (plain, optimizers[0]), (new, optimizer):
        for group in own.param_groups:
            group["lr"] = 0.3
        train(model, own)
    assert_alike(new, plain)


def test_it_can_be_recorded(tmp_path):
    for name, model in zip(("plain", "ours"), twins("weight"), strict=True):
        with el.record(tmp_path / name, model, [optimizer := adagrad(model)], steps="1-4"):
            train(model, optimizer)
    assert_same(tmp_path / "ours", tmp_path / "plain")


def test_mistakes_speak_up():
    model = twins()[1]
    with pytest.raises(el.InputError, match="combine takes optimizers"):
        el.optim.combine(model)
    with pytest.raises(el.InputError, match="same table"):
        el.optim.combine(el.optim.SGD(model), el.optim.Adam(model))
    mixed = el.optim.combine(torch.optim.Adam(model.parameters()), el.optim.Adagrad(model))
    with pytest.raises(ValueError, match="cycle_momentum"):
        lr_scheduler.OneCycleLR(mixed, 0.1, total_steps=3)


class Lit(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, ids):
        return self.model(ids)

    def configure_optimizers(self):
        optimizer = adagrad(self)
        return [optimizer], [{"scheduler": lr_scheduler.StepLR(optimizer, 2), "interval": "step"}]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"gradient_clip_val": 0.1},
        {"gradient_clip_val": 0.003, "gradient_clip_algorithm": "value", "precision": "bf16-mixed"},
    ],
    ids=["norm", "value, bf16"],
)
def test_lightnings_automatic_optimization_with_a_resume(tmp_path, options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = options | quiet | {"accelerator": "cpu", "enable_checkpointing": False}

    def use(model):
        first = pl.Trainer(max_epochs=1, accumulate_grad_batches=2, **options)
        first.fit(Lit(copy.deepcopy(model)), batches(6))
        first.save_checkpoint(tmp_path / "saved.ckpt")
        second = pl.Trainer(max_epochs=2, accumulate_grad_batches=2, **options)
        second.fit(Lit(model), batches(6), ckpt_path=tmp_path / "saved.ckpt")
        assert second.global_step == 6

    assert_same_outcome(use)
