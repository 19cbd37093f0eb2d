"""`isosweep.launch` and `load` in real interpreters and a real Jupyter kernel, from an installed wheel."""

import json
import re
import signal

import nbformat
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient import NotebookClient

from support.paths import REPOSITORY
from support.shell import eventually

pytestmark = pytest.mark.slow

DETACHED = """
import pathlib, time
import numpy, wandb
import isosweep
from helpers import shifted

def train(config=None):
    with wandb.init(config=config):
        while pathlib.Path(HOLD).exists():
            time.sleep(0.05)
        wandb.log({"loss": shifted(wandb.config.x)})

HOLD = str(pathlib.Path("hold").absolute())
search = {"name": "py", "method": "grid", "metric": {"name": "loss"}, "parameters": {"x": {"values": numpy.arange(2)}}}
sweep = isosweep.launch(search, port=0, function=train)
try:
    sweep.wait(timeout=0.1)
except TimeoutError:
    print("state", sweep.status().state)
"""
LOADED = """
import json, pathlib, isosweep
sweep = isosweep.load("py")
pathlib.Path("hold").unlink()
sweep.wait()
frame = sweep.dataframe()
print(json.dumps([sweep.best().value, list(frame["x"]), list(frame["value"]), sweep.study().best_params]))
"""
BLOCKING = """
import isosweep, toy
search = {"name": "toy", "method": "grid", "metric": {"name": "val_loss"}, "training": {"validations": 3}}
search["parameters"] = {"notional_batch": {"value": 24}}
sweep = isosweep.launch(search, 1, 0, toy.build, set={"lr": 1e-2, "training.budget.updates": 6})
print("value", sweep.best().value, sweep.best().attempts)
"""


def python(shell, code):
    return shell.start_command("python", "-c", code)


@pytest.mark.xdist_group("wheel")
def test_the_notebook_runs_in_a_real_kernel(installed_shell, wheel_bin):
    shell = installed_shell
    notebook = nbformat.read(REPOSITORY / "docs" / "notebook.ipynb", as_version=4)
    argv = [str(wheel_bin / "python"), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager = KernelManager(transport="ipc", ip=str(shell.folder / "k"))
    manager._kernel_spec = KernelSpec(argv=argv)
    client = NotebookClient(notebook, km=manager, resources={"metadata": {"path": shell.folder}})
    updates = []
    original = client._update_display_id
    client._update_display_id = lambda key, message: (
        updates.append(json.dumps(message["content"])),
        original(key, message),
    )
    client.execute(env=shell.env | {"WANDB_MODE": "disabled"}, cleanup_kc=True)

    _, launched, printed, plotted, loaded = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]
    assert any("is running" in update for update in updates) and "finished: 12 complete" in str(launched)
    trials = shell.json("trials")
    assert f"reached {min(trial['value'] for trial in trials):.4f}" in printed[0].text
    assert all(trial["updates"] == 4 * -(-2000 // trial["params"]["notional_batch"]) for trial in trials)
    assert "image/png" in plotted[0].data
    assert "for a budget of 4 epochs" in loaded[0].data["text/html"]


@pytest.mark.xdist_group("wheel")
def test_a_detached_function_runs_on_an_agent_in_an_empty_folder_after_python_has_ended(installed_shell):
    shell = installed_shell
    shell.env["WANDB_MODE"] = "offline"
    shell.script("helpers.py", "def shifted(x):\n    return 5 - x\n")
    (shell.folder / "hold").touch()
    assert "state running" in python(shell, DETACHED).wait()
    (shell.folder / "helpers.py").unlink()
    (shell.folder / "empty").mkdir()
    agent = shell.start("agent", "--exit-when-done", cwd=shell.folder / "empty")
    output = python(shell, LOADED).wait()
    assert json.loads(output.splitlines()[-1]) == [4, [0, 1], [5, 4], {"x": 1}] and "trial 1 complete" in output
    agent.wait()

    assert [(sweep["name"], sweep["bytes"] > 0) for sweep in shell.json("list")] == [("py", True)]
    shell.run("backup", "copy")
    shell.run("delete", "py", "--yes")
    assert shell.json("list") == [] and shell.json("best", env={"SWEEP_HOME": "copy"})["value"] == 4


@pytest.mark.long
def test_an_interrupted_launch_saves_and_the_same_call_continues(shell):
    shell.env["WANDB_MODE"] = "disabled"
    (shell.folder / "hold").touch()
    first = python(shell, BLOCKING)
    eventually(lambda: (shell.folder / "held").exists() or first.process.poll() is not None)
    first.process.send_signal(signal.SIGINT)
    eventually(lambda: any("asked to stop" in log.read_text() for log in shell.home.glob("logs/agent-*")))
    (shell.folder / "hold").unlink()
    first.wait(-signal.SIGINT)
    _, value, attempts = python(shell, BLOCKING).wait().splitlines()[-1].split()
    undisturbed = shell.json("train", shell.toy_sweep({"lr": {"value": 0.01}}))
    assert (float(value), attempts) == (pytest.approx(undisturbed["value"], rel=1e-5), "2")


def test_the_manuals_example_finds_the_minimum(shell):
    shell.env["WANDB_MODE"] = "disabled"
    code = re.search(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs" / "python.md").read_text())[1]
    python(shell, code).wait()
    trials = shell.json("trials")
    assert [trial["value"] for trial in trials] == [(trial["params"]["x"] - 0.3) ** 2 for trial in trials] != []
