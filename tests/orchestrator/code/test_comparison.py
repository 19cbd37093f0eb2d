import shutil
from pathlib import Path

import pytest

from isobatch.recipes import hubert
from isosweep.code import comparison
from isosweep.code.checks import code_warnings
from isosweep.recipes import BUILT_IN_RECIPES
from support.service import sweep

HUBERT = Path(hubert.__file__).parent
FILES = {
    "project/__init__.py": "raise SystemExit('it was imported')\n",
    "project/recipe.py": "import json, torch\nimport helpers\ndef build(config):\n    from .layers import attention\n",
    "project/layers/__init__.py": "",
    "project/layers/attention.py": "HEADS = 4\n",
    "project/notes.py": "",
    "helpers.py": "from project import recipe\n",
}


@pytest.fixture
def launched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return comparison.digests(sweep(recipe="project.recipe:build"))


def test_it_covers_what_the_recipe_imports_of_the_users_own(launched):
    assert list(launched) == ["helpers", "project", "project.layers", "project.layers.attention", "project.recipe"]
    assert comparison.digests(sweep(recipe="project.absent:build")) is None


def test_guarded_imports_count_even_after_one_that_cannot_work(launched):
    Path("helpers.py").write_text("try:\n    from . import absent\nexcept ImportError:\n    import project.notes\n")
    assert "project.notes" in comparison.digests(sweep(recipe="project.recipe:build"))


def test_the_built_in_recipe_is_known_by_the_version_of_its_results():
    """After an edit, store the new digest, and raise `results_version` if any trial's value can have changed."""
    assert comparison.package_digest(HUBERT) == BUILT_IN_RECIPES["hubert"].unedited_digest
    assert comparison.digests(sweep(recipe="hubert")) == {"isobatch.recipes.hubert": "results-1"}


def test_an_edit_to_the_built_in_recipe_or_other_results_are_a_difference(tmp_path):
    launched = comparison.digests(sweep(recipe="hubert"))
    copy = shutil.copytree(HUBERT, tmp_path / "isobatch/recipes/hubert")
    assert comparison.difference(launched, tmp_path) is None
    assert comparison.difference({"isobatch.recipes.hubert": "results-0"}, tmp_path) is not None
    with (copy / "network/encoder.py").open("a") as file:
        file.write("EDITED = True")
    assert comparison.difference(launched, tmp_path).text == f"{copy} differs from the launcher's copy"


def test_a_changed_or_missing_file_is_named_and_line_endings_are_no_change(launched):
    Path("project/layers/attention.py").write_bytes(b"\xef\xbb\xbfHEADS = 4\r\n\r\n")
    Path("project/notes.py").write_text("unrelated = True")
    assert comparison.difference(launched) is None
    Path("project/layers/attention.py").write_text("HEADS = 8\n")
    assert comparison.difference(launched).text.endswith("attention.py differs from the launcher's copy")
    Path("helpers.py").unlink()
    assert "there is no module helpers" in comparison.difference(launched).text


PROGRAM = {
    "train.py": "import helpers\n",
    "helpers.py": "",
    "package/__init__.py": "",
    "package/__main__.py": "from . import train\n",
    "package/train.py": "import helpers\n",
    "run.sh": '#!/bin/sh\n. .venv/bin/activate\n# not unused.py\nexec python train.py "$@"\n',
    "scripts/outer": '#!/bin/bash\nbash "$(dirname "$0")/inner.sh"\n',
    "scripts/inner.sh": "torchrun --nproc-per-node 2 -m package.train\n",
    "unused.py": "",
    ".venv/bin/activate": "#!/bin/sh\n",
}


@pytest.mark.parametrize(
    ("program", "command"),
    [
        (None, ["python", "-m", "train"]),
        ("train", ["${env}", "${interpreter}", "-m", "${program}", "${args}"]),
        (None, ["python", "-m", "package"]),
        (None, ["python", "-m", "torch.distributed.run", "-m", "package.train"]),
        (None, ["bash", "run.sh"]),
        ("run.sh", ["${program}"]),
        (None, ["scripts/outer"]),
        (None, ["sh", "-c", "nice python train.py; echo done"]),
    ],
)
def test_a_module_or_a_wrapper_is_followed_to_the_users_own_code(tmp_path, monkeypatch, program, command):
    monkeypatch.chdir(tmp_path)
    for name, text in PROGRAM.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    wrapped = sweep(recipe=None, program=program, command=command, parameters={"x": {"value": 1}})
    launched = comparison.digests(wrapped)
    assert "./helpers.py" in launched and not list(code_warnings(wrapped))
    assert all(name.startswith("./") and "unused" not in name and "venv" not in name for name in launched)
    Path("helpers.py").write_text("changed = True")
    assert comparison.difference(launched).text == "helpers.py differs from the launcher's copy"


def test_a_command_whose_code_cannot_be_found_gets_a_warning():
    (warning,) = code_warnings(sweep(recipe=None, command=["make", "train", "${args}"]))
    assert "the agents' code is not checked" in warning


@pytest.mark.parametrize(
    "source, training, is_suggested",
    [
        ("import pytorch_lightning as pl\npl.Trainer()", {}, True),
        ("from lightning.pytorch.cli import LightningCLI", {}, True),
        ("import lightning\nlightning.Trainer()", {"replace_trainer": False}, False),
        ("import isobatch, lightning\nisobatch.Trainer()", {}, False),
        ("from transformers import Trainer", {}, False),
    ],
)
def test_replace_trainer_is_suggested_for_a_lightning_script(tmp_path, monkeypatch, source, training, is_suggested):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(source)
    warnings = code_warnings(sweep(recipe=None, program="train.py", training=training))
    assert any("replace_trainer: true" in warning for warning in warnings) == is_suggested
