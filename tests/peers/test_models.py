"""Models from three libraries, each trained by its own trainer, with and without `convert`.

A library's function builds a model, calls `prepare(model)` for its optimizer, trains, and returns
the scores of held-out rows and the library's own metric. `prepare` holds the changed lines.
"""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader

import embedloom as el

pytestmark = pytest.mark.filterwarnings("ignore")

USERS, ITEMS, LENGTH, DIM, TRAIN = 60, 80, 6, 8, 1536


@functools.cache
def log():
    """Users like the items of their own group, of four. Item 0 is padding."""
    random, rows = np.random.default_rng(0), 2048
    user, item = random.integers(1, USERS, rows), random.integers(1, ITEMS, rows)
    liked = random.integers(1, ITEMS // 4, (rows, LENGTH + 1)) * 4 + user[:, None] % 4
    length = random.integers(2, LENGTH + 1, rows)
    chance = 0.1 + 0.4 * (item % 2) + 0.4 * (user % 4 == item % 4)
    return {
        "user": user,
        "item": item,
        "price": random.random(rows, np.float32),
        "hist_item": liked[:, 1:] * (np.arange(LENGTH) < length[:, None]),
        "length": length,
        "next": liked[:, 0],
        "click": (random.random(rows) < chance).astype(np.float32),
    }


def deepctr(name, prepare):
    from deepctr_torch import inputs, models

    columns = [inputs.SparseFeat("user", USERS, DIM), inputs.SparseFeat("item", ITEMS, DIM)]
    columns.append(inputs.DenseFeat("price", 1))
    options = {"l2_reg_embedding": 0.1, "init_std": 0.1}
    if name in ("DIN", "DIEN"):
        history = inputs.SparseFeat("hist_item", ITEMS, DIM, embedding_name="item")
        columns.append(inputs.VarLenSparseFeat(history, LENGTH, length_name="length"))
        model = getattr(models, name)(columns, ["item"], dnn_hidden_units=(16,), **options)
    else:
        model = getattr(models, name)(columns, columns, dnn_hidden_units=(16,), **options)
    model.compile(prepare(model) or "adam", "binary_crossentropy")
    train, test = ({n: v[rows] for n, v in log().items()} for rows in np.s_[:TRAIN, TRAIN:])
    model.fit(train, train["click"], batch_size=128, epochs=2, verbose=0)
    scores = model.predict(test)[:, 0]
    return scores, "AUC", roc_auc_score(test["click"], scores)


def rechub(name, prepare):
    from torch_rechub import trainers
    from torch_rechub.basic import features, initializers
    from torch_rechub.models import matching, ranking
    from torch_rechub.utils.data import TorchDataset

    init, mlp = {"initializer": initializers.RandomNormal(0, 0.1)}, {"dims": [16]}
    user = features.SparseFeature("user", USERS, DIM, **init)
    item = features.SparseFeature("item", ITEMS, DIM, **init)
    history = features.SequenceFeature("hist_item", ITEMS, DIM, "concat", shared_with="item")
    every = [user, item, features.DenseFeature("price")]
    model = {
        "DeepFM": lambda: ranking.DeepFM(every, [user, item], mlp),
        "DCNv2": lambda: ranking.DCNv2(every, 2, mlp, low_rank=4),
        "FiBiNet": lambda: ranking.FiBiNet([user, item], mlp),
        "DIN": lambda: ranking.DIN([user], [history], [item], mlp, mlp),
        "DSSM": lambda: matching.DSSM([user], [item], mlp, mlp),
        "STAMP": lambda: matching.STAMP(history, 0.05, 0.1),
        "NARM": lambda: matching.NARM(history, 16, 0.1, 0.1),
    }[name]()
    is_next_item = name in ("STAMP", "NARM")
    labels = log()["next" if is_next_item else "click"]
    train, test = (
        DataLoader(TorchDataset({n: v[rows] for n, v in log().items()}, labels[rows]), 128)
        for rows in np.s_[:TRAIN, TRAIN:]
    )
    options = {"n_epoch": 2, "regularization_params": {"embedding_l2": 1e-4}}
    if optimizer := prepare(model):
        options["optimizer_fn"] = lambda parameters, **_: optimizer
    if is_next_item or name == "DSSM":
        trainer = trainers.MatchTrainer(model, mode=2 * is_next_item, **options)
    else:
        trainer = trainers.CTRTrainer(model, **options)
    trainer.fit(train)
    model.load_state_dict(torch.load("model.pth"))
    scores = np.array(trainer.predict(model, test))
    if is_next_item:
        return scores, "hit@10", (scores.argsort()[:, -10:] == labels[TRAIN:, None]).any(1).mean()
    return scores, "AUC", roc_auc_score(labels[TRAIN:], scores)


def recbole(name, prepare):
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.utils import get_model, get_trainer, init_seed

    Path("log").mkdir(exist_ok=True)
    pairs = enumerate(zip(log()["user"][:900], log()["next"], strict=False))
    lines = [f"{user}\t{item}\t{time}\n" for time, (user, item) in pairs]
    Path("log/log.inter").write_text(
        "user_id:token\titem_id:token\ttimestamp:float\n" + "".join(lines)
    )
    Path("log/log.user").write_text("user_id:token\n" + "".join(f"{n}\n" for n in range(1, USERS)))
    Path("log/log.item").write_text("item_id:token\n" + "".join(f"{n}\n" for n in range(4, ITEMS)))
    settings = {
        "data_path": ".",
        "load_col": None,
        "use_gpu": False,
        "epochs": 2,
        "train_batch_size": 128,
        "MAX_ITEM_LIST_LENGTH": LENGTH,
        "clip_grad_norm": {"max_norm": 0.5},
        **dict.fromkeys(["embedding_size", "hidden_size", "inner_size"], DIM),
        "mlp_hidden_size": [16],
        "metrics": ["Hit"],
        "valid_metric": "Hit@10",
    }
    if name not in ("DIN", "BPR", "NeuMF"):
        settings["train_neg_sample_args"] = None
    # It gives NumPy back the aliases of version 1, by names that version 2 has dropped as well.
    Config.compatibility_settings = lambda self: None
    config = Config(name, "log", config_dict=settings)
    init_seed(0, reproducibility=False)
    train, valid, test = data_preparation(config, create_dataset(config))
    model = get_model(name)(config, train._dataset)
    optimizer = prepare(model)
    trainer = get_trainer(config["MODEL_TYPE"], name)(config, model)
    trainer.optimizer = optimizer or trainer.optimizer
    trainer.fit(train, valid, verbose=False)
    model.load_state_dict(torch.load(trainer.saved_model_file, weights_only=False)["state_dict"])
    hits = trainer.evaluate(test, load_best_model=False)["hit@10"]
    with torch.no_grad():
        return model.eval().predict(test._dataset[:]).numpy(), "hit@10", hits


def settings_for(model):
    """A bias before a batch norm has only rounding for a gradient, which a small `eps` blows up."""
    has_norm = any(isinstance(module, torch.nn.BatchNorm1d) for module in model.modules())
    return {"lr": 0.05, "eps": 1e-4 if has_norm else 1e-10}


def adagrad(model):
    """Adagrad is the same whether it is lazy or not."""
    return torch.optim.Adagrad(model.parameters(), **settings_for(model))


def converted_with_adagrad(model):
    el.convert(model)
    return el.optim.combine(adagrad(model), el.optim.Adagrad(model, **settings_for(model)))


def converted(model):
    el.convert(model)


def nudged(prepare):
    """Move every value of the plain embeddings to the next float32, up or down."""

    def nudge(model):
        random = torch.Generator().manual_seed(0)
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                rows = module.weight.data
                rows.copy_(
                    rows.nextafter(rows * 2 * torch.randint(2, rows.shape, generator=random))
                )
        return prepare(model)

    return nudge


def gap(scores, expected):
    """The largest difference, as a share of the largest score."""
    return np.abs(scores - expected).max() / np.abs(expected).max()


LIBRARIES = {
    "DeepCTR-Torch": (deepctr, ["DeepFM", "xDeepFM", "DCN", "AutoInt", "WDL", "DIN", "DIEN"]),
    "torch-rechub": (rechub, ["DeepFM", "DCNv2", "FiBiNet", "DIN", "DSSM", "STAMP", "NARM"]),
    "RecBole": (recbole, ["SASRec", "BERT4Rec", "GRU4Rec", "STAMP", "DIN", "BPR", "NeuMF"]),
}


@pytest.mark.parametrize(
    ("library", "name"), [(key, name) for key, (_, names) in LIBRARIES.items() for name in names]
)
def test_a_converted_model_trains_to_the_same_scores(library, name, record_property):
    def run(prepare):
        models = []
        torch.manual_seed(0)
        result = LIBRARIES[library][0](name, lambda model: models.append(model) or prepare(model))
        return *result, el.nn.tables_of(models[0])

    (plain, metric, expected, _), (ours, _, value, tables) = (
        run(adagrad),
        run(converted_with_adagrad),
    )
    assert min(table.clock for table in tables.values()) > 0
    with_own, converted_with_own = run(lambda model: None)[0], run(converted)[0]
    gaps = gap(ours, plain), gap(converted_with_own, with_own)
    # Some models blow rounding up. The measure of that is a plain run whose rows start a bit apart.
    noises = gap(run(nudged(adagrad))[0], plain), gap(run(nudged(lambda model: None))[0], with_own)
    shown = [f"{own:.0e} ({noise:.0e})" for own, noise in zip(gaps, noises, strict=True)]
    cells = library, name, metric, f"{expected:.4f}", f"{value:.4f}", *shown
    record_property("row", f"| {' | '.join(cells)} |")
    assert gap(with_own, plain) > 0.05  # So training matters more than the gaps.
    for own, noise in zip(gaps, noises, strict=True):
        assert own < min(max(1e-5, 5 * noise), 0.02), (gaps, noises)
