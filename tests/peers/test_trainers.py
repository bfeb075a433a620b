"""A combined optimizer under accelerate and Hugging Face's `Trainer`, against plain torch."""

import copy

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import embedloom as el
from tests.nn.twins import (
    NEW_KEY,
    SIZE,
    adagrad,
    assert_alike,
    assert_same_outcome,
    batches,
    twins,
    with_native_table,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)


def accelerated(model, folder, precision):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision=precision)
    optimizer = adagrad(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    norms = []

    def train():
        for ids in batches(6):
            with accelerator.accumulate(model):
                accelerator.backward(model(ids))
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()

    train()
    accelerator.save_state(folder)
    train()
    accelerator.load_state(folder)
    train()
    assert_close(norms[3:6], norms[6:])
    assert min(norms) > 0.1
    return norms


@pytest.mark.parametrize(("tie", "precision"), [(None, "bf16"), ("weight", "no")])
def test_accelerate(tmp_path, tie, precision):
    assert_same_outcome(lambda model: accelerated(model, tmp_path, precision), tie)


def test_accelerate_with_a_table_that_was_not_converted(tmp_path):
    ours = with_native_table(plain := twins()[0])
    assert_close(accelerated(ours, tmp_path, "no"), accelerated(plain, tmp_path, "no"))
    assert_close(ours.item(torch.arange(SIZE)), plain.item.weight)


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        return {"loss": self.model(input_ids)}


def with_trainer(model, folder, data=None):
    """Train a copy for six steps, and then the model itself from the checkpoint of the third."""
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=0.1,
        max_steps=6,
        warmup_steps=2,
        save_steps=3,
        logging_steps=1,
    )
    rows = [
        {"input_ids": ids, "labels": ids}
        for ids in (batches(8) if data is None else data).flatten(0, 1)
    ]
    first = copy.deepcopy(model)
    Trainer(first, arguments, train_dataset=rows, optimizers=(adagrad(first), None)).train()
    trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(adagrad(model), None))
    trainer.train(str(folder / "checkpoint-3"))
    assert_close(model.state_dict(), first.state_dict())
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    assert min(norms) > 0.1
    return torch.tensor(norms)


@pytest.mark.parametrize("tie", [None, "weight"])
def test_hugging_faces_trainer(tmp_path, tie):
    assert_same_outcome(lambda model: with_trainer(WithLoss(model), tmp_path), tie)


def test_hugging_faces_trainer_with_new_keys(tmp_path):
    model = twins()[1]
    with_trainer(WithLoss(model), tmp_path, batches(8) * NEW_KEY[0, 0])
    assert model.item.num_keys > SIZE


def test_a_transformers_model_with_a_tied_head(tmp_path):
    sizes = {"vocab_size": SIZE, "n_positions": 3, "n_embd": 8, "n_layer": 1, "n_head": 1}
    plain = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    ours = el.convert(copy.deepcopy(plain))
    assert_close(with_trainer(ours, tmp_path / "ours"), with_trainer(plain, tmp_path / "plain"))
    assert_alike(ours, plain, atol=1e-4, rtol=0)
    el.revert(ours).save_pretrained(tmp_path / "back")
    assert_alike(ours, GPT2LMHeadModel.from_pretrained(tmp_path / "back", use_kernels=False))
