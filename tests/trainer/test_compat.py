"""Checks the `_compat` modules as a whole. The cases for each library's names are in the files beside this one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from isobatch import _compat
from isobatch.adapters.lightning import _compat as pl_compat


@pytest.mark.parametrize("compat", [_compat, pl_compat])
def test_every_name_has_a_case(compat):
    own = [name for name, value in vars(compat).items() if getattr(value, "__module__", "").startswith(compat.__name__)]
    source = "".join(file.read_text() for file in Path(__file__).parent.glob("test_compat*.py"))
    assert [name for name in own if not name.startswith("_") and not re.search(rf"_compat\.{name}[()]", source)] == []


def test_importing_it_loads_no_library_but_torch():
    libraries = {"lightning", "torchaudio", "torchmetrics", "transformers"}
    code = f"import sys, isobatch._compat; sys.exit(bool({libraries} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
