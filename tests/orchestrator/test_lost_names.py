"""What happens when a release of a library has dropped a private name that isosweep uses."""

import os

import pytest
import wandb

from isosweep import private_names
from isosweep.tracking.wandb_client import why_offline

FEATURES = {name: value for name, value in vars(private_names).items() if isinstance(value, private_names.Feature)}
DROPPING = """
import sys
from importlib.machinery import PathFinder

class Finder:
    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == {module!r} else None
        if spec is not None:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: load(module) or exec({change!r}, vars(module))
        return spec

sys.meta_path.insert(0, Finder())
"""


def change_library(shell, module, change):
    """Have each process of the shell run that code in the module, as it is imported."""
    (shell.folder / "site").mkdir()
    (shell.folder / "site" / "sitecustomize.py").write_text(DROPPING.format(module=module, change=change))
    shell.env["PYTHONPATH"] = os.fspath(shell.folder / "site")


@pytest.mark.parametrize("name", FEATURES)
def test_the_installed_libraries_have_every_name(name):
    assert FEATURES[name].problem() is None


def test_without_wandbs_settings_runs_are_kept_offline(monkeypatch):
    monkeypatch.delattr(wandb.Settings, "update_from_env_vars")
    assert f"wandb {wandb.__version__} has no wandb.Settings.update_from_env_vars" in why_offline()


@pytest.mark.slow
def test_a_name_that_trials_need_stops_the_agent(shell):
    name = "_ModelCheckpoint__resolve_ckpt_dir"
    change_library(shell, "lightning.pytorch.callbacks.model_checkpoint", f"del ModelCheckpoint.{name}")
    refusal = " ".join(shell.run("agent", status=1).stderr.split())
    assert f"{name}, so no trial can run. Upgrade isosweep, or install lightning 2." in refusal


@pytest.mark.slow
def test_a_name_of_wandbs_costs_only_the_sweeps_page(shell, wandb_server):
    change_library(shell, "wandb.sdk.wandb_settings", "del Settings.model_fields['x_graphql_timeout_seconds']")
    shell.env |= wandb_server.env
    launched = shell.run("launch", shell.toy_sweep(), "--agents=1", "--port=0")
    (problem,) = shell.json("doctor", status=1)["problems"]
    assert f"wandb {wandb.__version__} has no" in problem and "no page for their sweep" in problem
    assert problem in " ".join((launched.stdout + launched.stderr).split())
    assert [trial["state"] for trial in shell.json("trials")] == ["complete"] * 2
    assert (len(wandb_server.runs), len(wandb_server.sweeps)) == (2, 0)
