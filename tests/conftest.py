import logging
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Importing the first would leave every test a single thread. The second has its own packages.
collect_ignore = ["preloaded.py", "serving/kserve_client.py"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Whether a test compiles depends on those before it, and must not change what it reads on stderr.
logging.getLogger("embedloom.kernels").setLevel(logging.ERROR)


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets that CONTRIBUTING.md describes."""
    folder = os.environ.get("EMBEDLOOM_TEST_DATA")
    if not folder:
        pytest.skip("EMBEDLOOM_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)
