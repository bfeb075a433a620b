"""A reverted model in ONNX Runtime."""

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import embedloom as el
from tests.nn.test_tracing import EveryKind, inputs, trained
from tests.nn.twins import NEW_KEY, adagrad, batches, train, twins

pytestmark = pytest.mark.filterwarnings("ignore")


def run_in_onnx(model, example, given, dynamo):
    names = [f"input{number}" for number in range(len(example))]
    if dynamo:
        sizes = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC} for _ in names]}
    else:
        sizes = {"dynamic_axes": {name: [0] for name in names}}
    torch.onnx.export(model, example, "model.onnx", input_names=names, dynamo=dynamo, **sizes)
    feed = {name: values.numpy() for name, values in zip(names, given, strict=True)}
    return torch.from_numpy(onnxruntime.InferenceSession("model.onnx").run(None, feed)[0])


@pytest.mark.parametrize("dynamo", [True, False])
def test_every_kind_of_table(dynamo):
    model, unseen = trained(EveryKind(admit_after=2, fallback=True)).eval(), inputs(9, seed=0)
    assert_close(run_in_onnx(el.revert(model), inputs(4, 1), unseen, dynamo), model(*unseen))


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_converted_model_with_old_new_and_unknown_ids(dynamo):
    model = twins("weight")[1]
    train(model, adagrad(model), data=[*batches(), NEW_KEY])
    ids = torch.cat([NEW_KEY, NEW_KEY + 1, -NEW_KEY, NEW_KEY % 7])
    plain = el.revert(model.eval())
    plain.forward = plain.scores
    assert_close(run_in_onnx(plain, (ids[:3] * 0,), (ids,), dynamo), model.scores(ids))


@pytest.mark.parametrize("dynamo", [True, False])
def test_without_revert_the_export_says_to_revert(dynamo):
    with pytest.raises(Exception, match=r"el\.revert"):
        run_in_onnx(twins()[1].eval(), (batches()[0],), (batches()[0],), dynamo)
