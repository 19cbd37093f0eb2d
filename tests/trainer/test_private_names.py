"""The trainer refuses a library that is too old, or that lacks one of the private names that it uses."""

import re
import subprocess
import sys

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

import isobatch
from isobatch import private_names
from support.training import ours


@pytest.fixture(autouse=True)
def checks_again():
    private_names.require_supported_libraries.cache_clear()


def test_the_installed_libraries_have_every_name():
    assert private_names.missing_names() == []


@pytest.mark.parametrize(("library", "version"), [(torch, "2.7.1+cu126"), (lightning, "2.4.0")])
def test_an_old_library_is_refused(monkeypatch, library, version):
    trainer_class = isobatch.Trainer
    private_names.require_supported_libraries.cache_clear()
    monkeypatch.setattr(library, "__version__", version)
    with pytest.raises(isobatch.UsageError, match=f"{library.__name__} {version[:5]}.* is too old"):
        trainer_class()


@pytest.mark.parametrize(
    ("library", "owner", "name"),
    [
        (torch, torch._C, "_storage_Use_Count"),
        (torchmetrics, torchmetrics.Metric, "_reduce_states"),
        (lightning, _SignalConnector, "register_signal_handlers"),
    ],
)
def test_a_lost_name_is_refused_with_the_version_and_the_remedy(monkeypatch, library, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(isobatch.UsageError) as caught:
        ours()
    message = str(caught.value)
    assert message.startswith(f"{library.__name__} {library.__version__} has no") and f".{name}, so" in message
    assert f"install {library.__name__} " in message


def test_a_lost_module_class_key_or_attribute_of_instances_is_found():
    names = {
        "torch.gone": "a b",
        "torch:Gone()": "a",
        "torch.nn:Module()": "_buffers _gone",
        "torch.nn:Module": "_buffers",
        "sys:modules": "torch gone",
    }
    missing = ["torch.gone", "torch.Gone", "torch.nn.Module._gone", "torch.nn.Module._buffers", "sys.modules.gone"]
    assert private_names.missing_names(names) == missing


def test_a_lost_name_of_lightnings_does_not_stop_the_core(monkeypatch):
    monkeypatch.delattr(_SignalConnector, "register_signal_handlers")
    assert private_names.library_problems(private_names.TORCH_ONLY) == []
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    (problem,) = private_names.library_problems(private_names.TORCH_ONLY)
    assert "_storage_Use_Count" in problem


@pytest.mark.slow
def test_a_name_that_is_needed_to_import_the_trainer_is_explained_too():
    code = "import lightning, torch; del torch._C._has_storage; from isobatch import Trainer"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert re.search(r"UsageError: .* has no torch._C._has_storage", stderr)
