import hashlib
import io
import json
import os
import sys
import threading
import zipfile
from importlib import import_module

import pytest

from isosweep.code.archive import MANIFEST_FILE
from isosweep.code.code_copy import fetch_copy
from isosweep.code.python_check import check_python
from isosweep.code.shipment import make_shipment
from isosweep.errors import InputError, SweepError
from isosweep.protocol.records import Imports
from support.folders import git, write
from support.service import sweep

SCRIPT = """
import os, numpy, needed_a
from mine import model
try:
    import not_needed, plots
except ImportError:
    pass
def later():
    import perhaps
if __name__ == "__main__":
    import needed_b, added_to_the_path
"""


def program_sweep(**keys):
    return sweep(**{"recipe": None, "program": "train.py", "ship_code": True} | keys)


def ship(state, function=None, **keys):
    return make_shipment(program_sweep(**keys), function, state)


def fetch(state_dir, content, sweep_key="1" * 16):
    return fetch_copy(state_dir, sweep_key, hashlib.sha256(content).hexdigest(), lambda: [content])


@pytest.fixture
def state(tmp_path):
    (tmp_path / "state").mkdir()
    return tmp_path / "state"


def test_the_packages_are_those_that_the_script_is_sure_to_import(project, state):
    files = {"train.py": SCRIPT, "plots.py": "import for_plots", "unused.py": "import for_unused"}
    files |= {"src/mine/model.py": "from . import layers", "src/mine/layers.py": "import needed_c.sub"}
    write(project, files | {"lib/added_to_the_path.py": ""})
    manifest = ship(state).manifest
    assert manifest.packages == ["needed_a", "needed_b", "needed_c", "numpy"]
    assert (manifest.optional_packages, manifest.import_dirs) == (["perhaps"], ["src"])
    assert "imports needed_a, needed_b, needed_c, which" in check_python(program_sweep(), Imports(), manifest).problem

    write(project, {"run.sh": "conda activate other\npython train.py"})
    wrapped = {"command": ["bash", "run.sh"], "program": None}
    check = check_python(program_sweep(**wrapped), Imports(), ship(state, **wrapped).manifest)
    assert check.problem is None and "needed_a" in check.warning


def test_the_copy_has_the_files_and_their_modes_and_links_the_agents_own_data(project, state, tmp_path, monkeypatch):
    write(project, {"train.py": "", "run.sh": "", "data/a": "launcher", ".env": "", ".gitignore": "data"})
    (project / "run.sh").chmod(0o700)
    git(project, "init")
    shipment = ship(state)
    os.utime(project / "train.py", (0, 0))
    assert ship(state).digest == shipment.digest

    monkeypatch.chdir(
        write(
            tmp_path / "agent",
            {"data/a": "agent", "train.py": "other", "new.py": "", "more/b": "", "numpy/__init__.py": ""},
        )
    )
    copy = fetch(state, shipment.content)
    copy.link_local_files(["../project", "/etc"])
    assert {path.name for path in copy.folder.iterdir()} == {*shipment.project.files, MANIFEST_FILE, "data", "more"}
    assert [(copy.folder / name).read_text() for name in ("data/a", "train.py")] == ["agent", ""]
    assert [os.access(copy.folder / name, os.X_OK) for name in ("run.sh", "train.py")] == [True, False]


@pytest.mark.parametrize(
    "member, manifest, message",
    [
        ("../../escaped", {}, "leads out"),
        ("/tmp/escaped", {}, "leads out"),
        ("a", {"not_shipped": ["../escaped"]}, "leads out"),
        ("a", {"version": 2}, "newer isosweep"),
    ],
)
def test_an_unsound_archive_leaves_nothing(project, state, member, manifest, message):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(member, "x")
        archive.writestr(MANIFEST_FILE, json.dumps({"version": 1} | manifest))
    with pytest.raises(SweepError, match=message):
        fetch(state, stream.getvalue())
    assert list(state.rglob("*")) == [state / "projects"]
    with pytest.raises(SweepError, match="damaged"):
        fetch_copy(state, "1" * 16, "0" * 64, lambda: [stream.getvalue()])


def test_what_trials_write_in_a_copy_stays_for_their_sweep_and_reaches_no_other(project, state):
    write(project, {"train.py": ""})
    content = ship(state).content
    (fetch(state, content).folder / "cache").touch()
    assert (fetch(state, content).folder / "cache").exists()
    assert not (fetch(state, content, sweep_key="2" * 16).folder / "cache").exists()


def test_a_needed_file_that_is_not_shipped_stops_the_launch(project, state):
    write(project, {"train.py": "import local", "local.py": f"API_KEY = '{'1f' * 20}'"})
    with pytest.raises(InputError, match=r"Trials need local.py.*line 1 seems to hold a key"):
        ship(state)
    git(write(project, {".gitignore": "local.py"}), "init")
    with pytest.raises(InputError, match=r"git add --force local.py"):
        ship(state)
    with pytest.raises(InputError, match=r"program: train.py"):
        ship(state, program=str(project / "train.py"))


def test_a_function_names_its_packages_and_what_cannot_be_pickled(project, state):
    import scipy.special

    manifest = ship(state, lambda: scipy.special.erf(1), ship_code=False).manifest
    assert "scipy" in manifest.packages and not manifest.is_project
    older = manifest.model_copy(update={"python_version": "3.9"})
    assert "pickled by Python 3.9" in check_python(program_sweep(), Imports(), older).problem
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be pickled.*lock"):
        ship(state, lambda: lock, ship_code=False)


def test_a_package_that_only_a_config_names_is_imported_from_the_copy(project, state):
    write(project, {"train.py": "", "pyproject.toml": "", "src/mine/__init__.py": "", "src/mine/sub/__init__.py": ""})
    assert ship(state).manifest.import_dirs == ["src"]


def test_data_is_left_out_only_if_it_is_too_large_and_must_lie_inside(project, state):
    write(project, {"train.py": "", "data/a": ""})
    assert "data/a" in ship(state, same_data=["data"]).project.files
    os.truncate(project / "data/a", 2**30)
    assert ship(state, same_data=["data"]).manifest.not_shipped == ["data"]
    with pytest.raises(InputError, match="leads nowhere"):
        ship(state, same_data=["../data"])


def test_a_function_brings_the_modules_that_only_this_process_can_import(project, state, monkeypatch):
    source = "def train():\n    import inside_the_body\n"
    monkeypatch.syspath_prepend(write(project.parent / "above", {"only_here.py": source}))
    shipment = ship(state, import_module("only_here").train, ship_code=False)
    assert (shipment.manifest.packages, shipment.manifest.optional_packages) == (["cloudpickle"], ["inside_the_body"])
    del sys.modules["only_here"]


def test_a_config_that_the_code_names_and_that_holds_a_secret_gives_a_warning(project, state, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "made-up-0f9e8d7c6b5a")
    configs = {f"conf/{name}.yaml": "key: made-up-0f9e8d7c6b5a" for name in ("base", "unused")}
    write(project, configs | {"train.py": 'CONFIG_NAME = "base"'})
    (warning,) = ship(state).warnings
    assert warning.startswith("trials seem to read conf/base.yaml")


def test_the_projects_own_package_counts_even_if_another_copy_is_installed(project, state, tmp_path, monkeypatch):
    package = {"src/two_copies/__init__.py": "from . import model", "src/two_copies/model.py": ""}
    monkeypatch.syspath_prepend(write(tmp_path / "other", package) / "src")
    write(project, package | {"train.py": "import two_copies", ".gitignore": "model.py"})
    with pytest.raises(InputError, match=r"Trials need src/two_copies/model\.py"):
        ship(state)
