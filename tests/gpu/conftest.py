import pytest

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
