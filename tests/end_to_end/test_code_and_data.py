"""Agents that lack a package or have other data take no trial until that is mended."""

import pytest

from support.folders import git, write
from support.shell import eventually

pytestmark = pytest.mark.slow

SCRIPT = """
from pathlib import Path
import isosweep, rare_package
from mine.reading import total
isosweep.report(loss=total(Path("data")))
"""


@pytest.mark.xdist_group("wheel")
def test_a_package_and_then_the_data_are_named_before_any_trial_is_spent(installed_shell):
    shell = installed_shell
    shell.env |= {"WANDB_MODE": "disabled", "SWEEP_LEASE_SECONDS": "4"}
    reading = "def total(folder):\n    return sum(int(file.read_text()) for file in folder.iterdir())\n"
    files = {"train.py": SCRIPT, "src/mine/reading.py": reading, "data/a": "1", "data/b": "2", ".gitignore": "data\n"}
    project = write(shell.folder / "project", files)
    git(project, "init")
    file = shell.folder / shell.program_sweep("s", "train.py", {"x": [1]}, ship_code=True, same_data="data")
    assert "imports rare_package" in shell.run("launch", file, "--agents=1", cwd=project, status=2).stderr
    launch = shell.start("launch", file, "--port=0", cwd=project)
    launch.wait_for("Trials start")
    write(project, {"src/mine/reading.py": "raise SystemExit('the edited code ran')"})

    machine = write(shell.folder / "machine", {"data/a": "9", "data/c": "2", "libraries/other.py": ""})
    agent = shell.start("agent", "--exit-when-done", cwd=machine, env={"PYTHONPATH": str(machine / "libraries")})
    for process in (agent, launch):
        process.wait_for("the code imports rare_package")
    write(machine, {"libraries/rare_package.py": ""})
    for process in (agent, launch):
        process.wait_for("data/b is missing; data/a has other contents; data/c is extra")
    eventually(lambda: shell.json("agents")[0]["state"] == "mismatched")
    assert shell.json("trials") == []

    write(machine, {"data/a": "1"})
    (machine / "data" / "c").rename(machine / "data" / "b")
    agent.wait()
    launch.wait()
    assert [(trial["value"], trial["attempts"]) for trial in shell.json("trials")] == [(3, 1)]
