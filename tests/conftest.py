import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def gpu():
    """The real one if there is one, else the emulator."""
    from emulator import EmulatedGpu
    from tidegate.kernels.gpu_device import Gpu

    device = Gpu() if torch.cuda.is_available() else EmulatedGpu()
    yield device
    device.close()
