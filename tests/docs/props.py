"""The files that the pages take for granted, as small as they can be."""

import gzip
import shutil
from pathlib import Path

import torch

import embedloom as el
from embedloom import ranking
from embedloom.interop import easyrec, mxrec
from embedloom.retrieval import training
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.tdm import torcheasyrec
from tests.cli import runs
from tests.retrieval import support


def write_all(own_model):
    """Into the current folder. `own_model` is the source of my_models.py."""
    Path("my_models.py").write_text(own_model)
    _click_logs()
    _events()
    _foreign_checkpoints()


def _click_logs():
    lines = runs.write_log(Path("log.csv")).read_text().splitlines()
    log = "".join(line.rpartition(",")[0] + "\n" for line in lines)  # without the tags
    for name in "train", "test", "other":
        Path(f"{name}.tsv.gz").write_bytes(gzip.compress(log.replace(",", "\t").encode()))
    Path("users.csv").write_text("user_id,age\n" + "".join(f"u{n},{20.5 + n}\n" for n in range(30)))
    Path("items.csv").write_text("item_id,genre\n" + "".join(f"i{n},g{n % 3}\n" for n in range(12)))
    row = "\t".join(["{}", *map(str, range(13)), *["05db9164"] * 26]) + "\n"
    for folder, text in {
        "clicks": log,
        "logs": log.replace("label", "liked"),
        "requests": log.replace("label", "request_id"),
        "criteo/train": row.format(0) * 9 + row.format(1),
        "criteo/test": row.format(0) + row.format(1),
    }.items():
        Path(folder).mkdir(parents=True)
        Path(folder, "part-0").write_text(text)


def days():
    """In place of the other pages' logs."""
    shutil.rmtree("logs")
    for seed, day in enumerate(["monday", "tuesday", "wednesday"]):
        Path("logs", day).mkdir(parents=True)
        runs.write_log(Path("logs", day, "part-0"), seed=seed)


def trained_runs():
    ranking.train("clicks", None, Path("runs/first"))
    ranking.train("clicks", None, Path("runs/own"), overrides=["model.name=my_models:Pooled"])
    shutil.copytree("runs/first", "runs/criteo")


def _events():
    walks = support.sequences(users=20) | {"buyer": ["85123A", "71053", "g0-1"]}
    support.write_log(Path("events.csv"), walks)
    Path("new.csv").write_text("item_id,similar\nnew,85123A|g0-1\n")
    training.init(Path("their/run"), data="events.csv")
    torcheasyrec.write_tree(Catalogue.load(Path("their/run")), Path("their/tree"), ",")


def _foreign_checkpoints():
    table = el.Embedding(dim=16, name="input_layer__item__embedding_weights")
    table(torch.arange(5))
    el.save("theirs", table)
    easyrec.export_easyrec(Path("theirs"), Path("model/model.ckpt-1000-embedding"), fixed_size=True)
    mxrec.export_mxrec(Path("theirs"), Path("saved-model/sparse-model-1000"))
