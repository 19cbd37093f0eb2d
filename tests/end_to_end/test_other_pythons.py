"""Scripts run in environments that have nothing of ours, and the versions of their packages are compared."""

import pytest

from support.folders import write
from support.pythons import bare_environment
from support.shell import eventually

pytestmark = pytest.mark.slow

SCRIPT = """
import importlib.util
import isobatch, isosweep, their_library
assert not importlib.util.find_spec("optuna"), "the agent's other packages are not lent"
isosweep.report(loss=float(their_library.__version__), is_agents_copy=hasattr(isobatch, "scale_lr"))
"""


def library_versions(trials):
    return [(trial["value"], trial["packages"]["their-library"]) for trial in trials]


def test_each_trial_has_its_versions_and_the_launch_and_the_report_show_a_difference(shell):
    older = bare_environment(shell.folder / ".older", their_library="1.0", isobatch="0.0.1")
    newer = bare_environment(shell.folder / ".newer", their_library="2.0")
    file = shell.program_sweep("s", shell.script("train.py", SCRIPT), {"copy": [1, 2, 3]})
    launch = shell.start("launch", file, "--port=0", "--python", older)
    assert "warning" not in shell.run("agent", "--count=1", "--name=same", "--python", older).stdout
    other = shell.run("agent", "--exit-when-done", "--name=other", "--python", ".newer")
    assert "their-library 2.0, where the launcher has 1.0" in other.stdout
    assert launch.wait().count("other has their-library 2.0, where the launcher has 1.0") == 1

    trials = shell.json("trials")
    assert library_versions(trials) == [(1, "1.0"), (2, "2.0"), (2, "2.0")]
    assert all(trial["metrics"]["is_agents_copy"] for trial in trials)
    difference = "their-library 1.0 (trial 0) and 2.0 (trials 1, 2)"
    shell.run("report")
    assert difference in (shell.folder / "report.html").read_text() and difference in shell.run("best").stdout
    assert shell.json("train", file, "--python", newer)["packages"] == trials[1]["packages"]


def test_under_a_wrapper_the_versions_are_those_of_the_python_that_it_starts(shell):
    bare_environment(shell.folder / ".chosen", their_library="1.0")
    bare_environment(shell.folder / ".activated", their_library="2.0")
    wrapper = 'if [ "$1" = --own=True ]; then . .activated/bin/activate; else export PYTHONPATH=.; fi\npython train.py'
    write(shell.folder, {"train.py": SCRIPT, "run.sh": wrapper})
    file = shell.program_sweep("s", None, {"own": [False, True]}, command=["bash", "run.sh", "${args}"])
    launched = shell.run("launch", file, "--port=0", "--agents=1", "--python=.chosen")
    assert library_versions(shell.json("trials")) == [(1, "1.0"), (2, "2.0")]
    assert "has their-library 2.0, where trial 0 has 1.0" in launched.stdout + launched.stderr


def test_an_unsupported_version_costs_no_trial(shell):
    python = bare_environment(shell.folder / ".theirs", torch="2.1.0", lightning="2.5.0", numpy="2.0.0")
    script = shell.script("train.py", "import isosweep\nisosweep.report(1.0)")
    file = shell.program_sweep("s", script, {"copy": [1]}, training={"replace_trainer": True})
    for command in (["launch", file, "--agents=1", "--port=0"], ["train", file]):
        assert "torch 2.1.0 is too old" in shell.run(*command, "--python", python, status=2).stderr
    assert "There is no Python at nowhere" in shell.run("agent", "--python=nowhere", status=2).stderr

    launch = shell.start("launch", file, "--port=0")
    agent = shell.start("agent", "--python", python)
    agent.wait_for("Taking no trial of s")
    eventually(lambda: "torch 2.1.0 is too old" in launch.output)
    assert shell.json("trials") == []


def test_a_lightning_that_does_not_load_costs_no_trial_and_doctor_names_the_cause(shell):
    python = bare_environment(
        shell.folder / ".theirs", torch="2.8.0", lightning="2.5.0", numpy="2.0", torchvision="0.1"
    )
    site_packages = next(shell.folder.glob(".theirs/lib/*/site-packages"))
    broken = "raise RuntimeError('operator torchvision::nms does not exist')"
    write(site_packages, {"torchvision/__init__.py": broken, "lightning/__init__.py": "import torchvision"})
    file = shell.program_sweep("s", shell.script("train.py", ""), {"copy": [1]}, training={"replace_trainer": True})
    cause = "torchvision 0.1 does not match torch 2.8.0"
    assert cause in shell.run("launch", file, "--agents=1", "--port=0", "--python", python, status=2).stderr
    report = shell.json("doctor", "--python", python, status=1)
    assert "lightning 2.5.0" in report["scripts"] and [cause in problem for problem in report["problems"]] == [True]
