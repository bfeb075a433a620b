import pytest
import torch
from torch.utils._pytree import tree_map_only

from embedloom.nn import TableModule
from embedloom.tables import Table
from tests.gpu.simulator import accelerator

# Before any test module can import Triton.
_DEVICE = accelerator()


@pytest.fixture(scope="session")
def device():
    """The GPU, or else the simulated one."""
    return _DEVICE


@pytest.fixture(scope="session")
def simulated(device):
    """The simulated device, for what only it can show."""
    if device.type == "cuda":
        pytest.skip("needs the simulated device")
    return device


@pytest.fixture
def tables_on_the_gpu(device, monkeypatch):
    """For a test that was written for the CPU: tensors cross over at each call of a module."""
    move, call = Table.move_to, TableModule.__call__

    def call_across(module, *args, **kwargs):
        assert all(table.device == device for table in module.tables.values())
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(device), (args, kwargs))
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, call(module, *args, **kwargs))

    monkeypatch.setattr(Table, "move_to", lambda table, _: move(table, device))
    monkeypatch.setattr(TableModule, "__call__", call_across)


def pytest_collection_modifyitems(items):
    """The interpreter has time to try each optimizer with two dims, one in each place."""

    def is_kept(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return "dim" not in given or (given["dim"], given["place"]) in [(8, "gpu"), (33, "host")]

    if _DEVICE.type != "cuda":
        items[:] = [i for i in items if i.path.name != "test_contract.py" or is_kept(i)]
