"""What is found in the Python that would run a program, before any trial."""

import sys
from dataclasses import replace
from importlib import metadata

import pytest

from isosweep.code import python_check
from isosweep.code.python_check import check_python
from isosweep.code.requirements import find_requirements
from support.folders import write
from support.pythons import bare_environment, install_package
from support.service import sweep

THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
SUPPORTED = {"torch": "2.8.0+cu126", "lightning": "2.5.0.post0", "numpy": "1.26.4"}
REPLACED = {"training": {"replace_trainer": True}}


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """Make an environment with those packages, and choose it."""

    def make(**versions):
        python = bare_environment(tmp_path / "theirs", **versions)
        monkeypatch.setenv("SWEEP_PYTHON", str(python))
        return python

    return make


def check(project, script, **keys):
    write(project, {"train.py": script, "run.sh": "python train.py"})
    spec = sweep(**{"recipe": None, "program": "train.py", "training": {}} | keys)
    return check_python(spec, find_requirements(spec, []).imports)


def test_it_has_the_versions_of_what_the_code_imports_and_of_nothing_else(project, theirs):
    python = theirs(at_the_top="1.0", in_a_function="2.0", guarded="3.0", by_a_helper="4.0", unused="5.0")
    install_package(python, "Other_Name", "6.0", module="imported_name")
    write(project, {"helper.py": "import by_a_helper"})
    script = "import os, helper, at_the_top.part, imported_name\ndef later():\n    import in_a_function, absent\n"
    found = check(project, script + "try:\n    import guarded\nexcept ImportError:\n    pass")
    assert (found.problem, found.warning) == (None, None)
    versions = {"at-the-top": "1.0", "in-a-function": "2.0", "guarded": "3.0", "by-a-helper": "4.0"}
    assert found.packages == {"python": THIS_PYTHON, "other-name": "6.0", **versions}
    assert found.is_current()
    install_package(python, "at_the_top", "1.1")
    assert not found.is_current()


def test_real_packages_are_found_under_the_names_that_pip_knows(project):
    found = check(project, "import sklearn, yaml, lightning", command=[sys.executable, "${program}"])
    expected = {name: metadata.version(name) for name in ("scikit-learn", "pyyaml", "lightning", "torch")}
    assert found.packages == {"python": THIS_PYTHON, **expected}


def test_a_folder_of_data_is_not_taken_for_the_package_of_that_name(project, theirs):
    theirs(their_datasets="4.0")
    write(project, {"their_datasets/raw/download.py": ""})
    assert check(project, "import their_datasets").packages["their-datasets"] == "4.0"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"torch": "2.7.1"}, "torch 2.7.1 is too old"),
        ({"lightning": "2.4.0"}, "lightning 2.4.0 is too old"),
        ({"lightning": None, "pytorch_lightning": "1.9.5"}, "lightning 1.9.5 is too old"),
        ({"numpy": None}, "needs numpy"),
    ],
)
def test_the_trainer_refuses_what_it_does_not_support_and_a_plain_script_does_not(project, theirs, changed, message):
    python = theirs(**{name: version for name, version in (SUPPORTED | changed).items() if version})
    problem = check(project, "import pytorch_lightning", **REPLACED).problem
    assert message in problem and str(python) in problem
    assert check(project, "import torch").problem is None


@pytest.mark.parametrize("lightning", [{}, {"lightning": "1.9.5"}])
@pytest.mark.parametrize("script", ["import torch", "from transformers import Trainer"])
def test_a_script_that_does_not_use_lightning_needs_none(project, theirs, lightning, script):
    theirs(torch="2.8.0", numpy="1.26.4", transformers="5.0.0", accelerate="1.10.0", **lightning)
    found = check(project, script, training={"replace_trainer": True, "devices": 2})
    assert (found.problem, found.warning) == (None, None)
    assert ("accelerate" in found.packages) == ("transformers" in script)
    assert "lightning" in check(project, "import lightning", **REPLACED).problem


def test_a_script_that_imports_our_trainer_is_checked_too(project, theirs):
    theirs(**SUPPORTED | {"torch": "2.1.0"})
    assert "too old" in check(project, "import isobatch, lightning").problem
    assert check(project, "from isobatch import scale_lr").problem is None


@pytest.mark.parametrize(
    ("version", "keys", "message"),
    [
        ((3, 8), {}, "reporting a metric needs 3.9"),
        ((3, 9), REPLACED, "trainer needs 3.10"),
        ((3, 10), {"training": {"replace_trainer": True, "devices": 2}}, "3.11 or newer for several devices"),
    ],
)
def test_an_old_python_is_refused_for_what_it_cannot_do(project, theirs, monkeypatch, version, keys, message):
    theirs(**SUPPORTED)
    inspect = python_check.inspect_python
    monkeypatch.setattr(python_check, "inspect_python", lambda *given: replace(inspect(*given), version=version))
    assert message in check(project, "import lightning", **keys).problem


def test_unshipped_code_is_refused_only_for_want_of_its_framework(project, theirs):
    theirs()
    assert "imports torch, which" in check(project, "import torch").problem
    found = check(project, "import added_at_run_time")
    assert found.problem is None and "may import added_at_run_time" in found.warning


def test_a_wrapper_is_refused_only_if_the_user_has_said_which_python_it_starts(project, theirs, monkeypatch):
    python = theirs(**SUPPORTED | {"torch": "2.1.0"})
    keys = {"command": ["bash", "run.sh"], "program": None, **REPLACED}
    assert "too old" in check(project, "", **keys).problem
    monkeypatch.delenv("SWEEP_PYTHON")
    monkeypatch.setenv("PATH", str(python.parent))
    found = check(project, "", **keys)
    assert (found.problem, found.packages) == (None, None) and "too old" in found.warning


def test_the_python_after_an_unknown_macro_is_checked_since_a_trial_leaves_that_macro_out(project):
    assert "python2.1 does not start" in check(project, "", command=["${unknown}", "python2.1", "${program}"]).problem


def test_a_python_that_does_not_start_is_named(project):
    assert "python2.1 does not start" in check(project, "", command=["python2.1", "${program}"]).problem


def test_a_file_that_would_shadow_lightning_is_named(project, theirs):
    theirs(**SUPPORTED)
    write(project, {"lightning.py": ""})
    assert check(project, "import pytorch_lightning", **REPLACED).problem.startswith("lightning.py has the name")
    assert check(project, "import lightning", **REPLACED).problem is None
    assert check(project, "").problem is None
