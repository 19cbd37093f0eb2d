import subprocess
import sys

import pytest

import isobatch


def test_the_solver_and_the_controller_load_without_torch():
    modules = "isobatch, isobatch.files, isosweep.cli.commands, isosweep.controller.server, isosweep.agent.agent"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", [name for name in isobatch.__all__ if not name.isupper()])
def test_each_public_name_loads(name):
    assert getattr(isobatch, name).__name__ == name
