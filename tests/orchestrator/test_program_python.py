"""Which Python a program's command finds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from isosweep import program_python
from isosweep.errors import InputError
from support.pythons import bare_environment


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """A user's environment, which is not in use yet. PATH leads to a Python that is in no environment."""
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SWEEP_PYTHON", "")
    (tmp_path / "system").mkdir()
    (tmp_path / "system" / "python").symlink_to(sys._base_executable)
    monkeypatch.setenv("PATH", str(tmp_path / "system"))
    monkeypatch.chdir(tmp_path)
    return bare_environment(tmp_path / "it's $theirs")


def test_with_no_environment_in_use_it_is_our_own(theirs):
    assert program_python.is_own(program_python.find())


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX", "NEITHER"])
def test_an_environment_on_the_path_comes_before_our_own(theirs, monkeypatch, variable):
    monkeypatch.setenv(variable, str(theirs.parent.parent))
    monkeypatch.setenv("PATH", f"{theirs.parent}:{os.environ['PATH']}")
    assert program_python.find() == str(theirs) and not program_python.is_own(str(theirs))


@pytest.mark.parametrize("receipt", ["uv-receipt.toml", "pipx_metadata.json"])
def test_a_tools_own_environment_is_only_the_last_resort(theirs, tmp_path, monkeypatch, receipt):
    (tmp_path / receipt).touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert program_python.find() == str(tmp_path / "system" / "python")
    (tmp_path / "system" / "python").unlink()
    assert program_python.is_own(program_python.find())


@pytest.mark.parametrize("choice", ["it's $theirs", "./it's $theirs/bin/python", "~/it's $theirs/"])
def test_the_choice_may_be_a_python_or_its_environment(theirs, tmp_path, monkeypatch, choice):
    monkeypatch.setenv("HOME", str(tmp_path))
    program_python.choose(choice)
    monkeypatch.chdir("/")
    assert program_python.find("python") == program_python.find("python3") == str(theirs)


def test_a_command_that_names_its_own_python_keeps_it(theirs):
    program_python.choose(str(theirs))
    assert program_python.find(sys.executable) == sys.executable


@pytest.mark.parametrize("choice", ["nowhere/python", "system/..", "it's $theirs/pyvenv.cfg"])
def test_a_choice_that_leads_to_no_program_is_refused(theirs, choice):
    with pytest.raises(InputError, match=r"There is no Python at .* Give --python"):
        program_python.choose(choice)


def start(shell_code, tmp_path, is_wrapped):
    environment = os.environ | program_python.search_variables(tmp_path / "the launchers", is_wrapped)
    environment |= program_python.lending_variables()
    return subprocess.run(["/bin/sh", "-c", shell_code], env=environment, capture_output=True, text=True).stdout.strip()


def test_python_starts_the_chosen_one_even_if_that_has_another_name(theirs, tmp_path):
    versioned = next(theirs.parent.glob("python3.*"))
    versioned.unlink()
    versioned.symlink_to(sys._base_executable)
    for name in ("python", "python3"):
        theirs.with_name(name).unlink()
    program_python.choose(str(versioned))
    assert start("python -c 'import sys; print(sys.executable)'", tmp_path, is_wrapped=False) == str(versioned)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_isobatch_is_lent_even_if_a_wrapper_replaces_the_python_path(theirs, tmp_path, is_wrapped):
    program_python.choose(str(theirs))
    printed = start("PYTHONPATH=. python3 -c 'import isobatch; print(isobatch.__file__)'", tmp_path, is_wrapped)
    assert (Path(printed).name == "__init__.py") == is_wrapped  # Without the launcher, the import fails.


@pytest.mark.parametrize("is_chosen", [False, True])
def test_an_environment_that_a_wrapper_activates_as_conda_does_runs_the_script(
    theirs, tmp_path, monkeypatch, is_chosen
):
    base, activated = (bare_environment(tmp_path / name) for name in ("base", "activated"))
    for name, value in {"PATH": str(base.parent), "CONDA_PREFIX": str(tmp_path / "base"), "CONDA_SHLVL": "1"}.items():
        monkeypatch.setenv(name, value)
    program_python.choose(str(theirs) if is_chosen else None)
    # conda puts the new folder first only if no environment is active, and otherwise in the active one's place.
    activate = (
        f"if [ $CONDA_SHLVL = 0 ]; then PATH={activated.parent}:$PATH; else PATH=${{PATH%:*}}:{activated.parent}; fi"
    )
    assert start(f"{activate}; python -c 'import sys; print(sys.executable)'", tmp_path, True) == str(activated)
