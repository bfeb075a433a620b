"""What the server of processes.py loads once for all of its children."""

import gc
import logging

import pytest  # noqa: F401
import torch
import torch._dynamo  # torch's optimizers import it

import embedloom as el
import embedloom.ranking.following
import embedloom.ranking.runs
import embedloom.retrieval
import embedloom.serving.batch
import embedloom.serving.export

logging.getLogger("embedloom.kernels").setLevel(logging.ERROR)  # as in conftest.py
torch.set_num_threads(1)  # Its threads would not survive a fork.
el.Embedding(1, name="first")(torch.arange(2))  # Numba sets itself up at the first kernel.
gc.freeze()  # Or each child's first collection would copy every page.
