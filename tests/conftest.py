import os

import pytest

# Set before anything imports these libraries, and inherited by every process that a test starts.
for name in [name for name in os.environ if name.startswith(("WANDB_", "SWEEP_"))]:
    del os.environ[name]
os.environ.update(WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def label_cache(tmp_path_factory):
    """One cache for all workers of the run, which also makes them race for it."""
    base = tmp_path_factory.getbasetemp()
    os.environ["ISOBATCH_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture
def shell(tmp_path):
    from support.shell import Shell

    with Shell(tmp_path) as shell:
        yield shell


@pytest.fixture
def wandb_server():
    from support.wandb_server import WandbServer

    with WandbServer() as server:
        yield server
