import gc
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from support.site import light_imports

light_imports.install()
pytest.register_assert_rewrite("support.sweep_machine")
# Set before anything imports these libraries, and inherited by every process that a test starts.
for name in [name for name in os.environ if name.startswith(("WANDB_", "SWEEP_"))]:
    del os.environ[name]
os.environ.update(WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
SITE = str(Path(__file__).parent / "support" / "site")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), SITE]))


def hide_lasting_objects_from_collector():
    """The trainer collects garbage when memory runs out. Each collection would scan all that earlier tests imported."""
    if len(gc.get_objects()) > 50_000:
        gc.collect()
        gc.freeze()


def seed_generators():
    """Give a test the same random numbers whichever tests ran before it."""
    random.seed(0)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)


def pytest_runtest_setup(item):
    hide_lasting_objects_from_collector()
    seed_generators()
    if item.get_closest_marker("simulated_gpu") and "SIMULATED_GPUS" not in os.environ:
        pytest.skip("needs the simulated GPU: run `make test-gpu`")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def pytest_addoption(parser):
    parser.addoption("--require-services", action="store_true", help="A skipped service test fails.")
    parser.addoption("--cold-start", action="store_true", help="No process of a test shares its imports.")
    parser.addoption("--lowest", help="The `sweep` command of an environment with the lowest declared versions.")


def pytest_configure(config):
    """Make the folder through which processes share their imports. Its servers exit when it is deleted."""
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    if sys.platform == "linux" and not is_worker and not config.getoption("cold_start"):
        folder = tempfile.TemporaryDirectory(prefix="imports-")
        config.add_cleanup(folder.cleanup)
        os.environ["TEST_IMPORT_SERVERS"] = folder.name


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("service") and item.config.getoption("require_services"):
        report.outcome, report.longrepr = "failed", f"a service test was skipped: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def label_cache(tmp_path_factory):
    """One cache for all workers of the run, which also makes them race for it."""
    base = tmp_path_factory.getbasetemp()
    os.environ["ISOBATCH_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    os.environ["KF_RULE_CACHE_DIR"] = f"{os.environ['ISOBATCH_CACHE']}-scanner"  # Each shell has a new home folder.


@pytest.fixture(autouse=True)
def own_environment():
    """Lightning keeps its seed in the environment, from where it would reach the processes of later tests."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def own_accelerate_state():
    """Accelerate keeps the first precision and device that a process asks for, and so do Hugging Face's Trainers."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(scope="session")
def postgres():
    from support.postgres import Postgres

    if not Postgres.is_installed():
        pytest.skip("needs PostgreSQL's server programs")
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.service)])
def database(request, tmp_path):
    from isosweep.storage.database import Database

    is_file = request.param == "sqlite"
    return Database(str(tmp_path / "sweeps.db") if is_file else request.getfixturevalue("postgres").new_database())


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """A SQLite file with our tables and Optuna's. Making those is most of the work of starting a controller."""
    from isosweep.controller.controller import opened
    from isosweep.storage.database import Database

    folder = tmp_path_factory.mktemp("empty")
    with opened(Database(str(folder / "sweeps.db")), folder, lease_seconds=30):
        return folder / "sweeps.db"


@pytest.fixture
def service(tmp_path, database, empty_database, monkeypatch):
    from support.service import Service

    if database.file is not None and not database.file.exists():
        shutil.copyfile(empty_database, database.file)
    monkeypatch.setenv("WANDB_MODE", "offline")
    with Service(tmp_path, database) as service:
        yield service


@pytest.fixture
def network():
    from support.network import Network

    if not Network.is_allowed():
        pytest.skip("needs root and iproute2, to make network namespaces")
    with Network() as network:
        yield network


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


@pytest.fixture
def s3(tmp_path):
    from support.s3 import S3

    with S3(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def wheel_bin(tmp_path_factory):
    from support import wheel

    return wheel.install(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def installed_shell(shell, wheel_bin):
    """A shell whose `sweep` and `python` are those of a wheel that is installed outside the checkout."""
    shell.use_environment(wheel_bin)
    return shell
