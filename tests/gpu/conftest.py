import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def exact_arithmetic():
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def card():
    """Give the simulated card's controls, and afterwards make it large and empty again."""
    from support.simulated_gpu import device

    yield device
    device.set_room(8 * 2**30)
