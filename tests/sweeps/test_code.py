from pathlib import Path

import pytest

from isosweep.sweepfile import code
from support.service import sweep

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
    return code.digests(sweep(recipe="project.recipe:build"))


def test_it_covers_what_the_recipe_imports_of_the_users_own(launched):
    assert list(launched) == ["helpers", "project", "project.layers", "project.layers.attention", "project.recipe"]
    assert code.digests(sweep(recipe="project.absent:build")) is None
    assert {"isobatch.recipes.hubert.network.encoder", "isobatch.keyed"} <= code.digests(sweep(recipe="hubert")).keys()


def test_a_changed_or_missing_file_is_named_and_line_endings_are_no_change(launched):
    Path("project/layers/attention.py").write_bytes(b"\xef\xbb\xbfHEADS = 4\r\n\r\n")
    Path("project/notes.py").write_text("unrelated = True")
    assert code.difference(launched) is None
    Path("project/layers/attention.py").write_text("HEADS = 8\n")
    assert code.difference(launched).text.endswith("attention.py differs from the launcher's copy")
    Path("helpers.py").unlink()
    assert "there is no module helpers" in code.difference(launched).text
