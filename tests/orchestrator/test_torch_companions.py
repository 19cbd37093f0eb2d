"""Finding a torchvision or torchaudio that does not match torch, in a Python that has only small stand-ins for them."""

import pytest

from isosweep.torch_companions import mismatches
from support.pythons import bare_environment


@pytest.fixture
def python(tmp_path):
    return bare_environment(tmp_path)


def install(python, name, version, requires=(), code=""):
    folder = next(python.parents[1].glob("lib/*/site-packages"))
    (folder / f"{name}.py").write_text(f"__version__ = {version!r}\nprint('noise', end='')\n{code}")
    (folder / f"{name}-{version}.dist-info").mkdir()
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    (folder / f"{name}-{version}.dist-info" / "METADATA").write_text("\n".join(lines))


@pytest.mark.parametrize(
    ("torch", "requirement"),
    [("2.8.0+cu128", "torch==2.8.0"), ("2.8.0a0+5228986", "torch"), ("2.15.0.dev20270101", "torch>=2.11")],
)
def test_a_companion_that_matches_or_is_absent_is_no_problem(python, torch, requirement):
    install(python, "torch", torch)
    assert mismatches(python) == []
    install(python, "torchvision", "0.23.0", [requirement, "numpy>9", "torch<2; extra == 'old'"])
    assert mismatches(python) == []


def test_one_that_asks_for_another_torch_is_named_even_if_it_loads(python):
    install(python, "torch", "2.8.0")
    install(python, "torchaudio", "2.11.1", ["torch (>=2.11)"])
    (message,) = mismatches(python)
    assert f"torchaudio 2.11.1 does not match torch 2.8.0 in {python}: it needs torch>=2.11." in message
    assert "`pip install torchaudio torch==2.8.0`" in message


@pytest.mark.parametrize(
    ("code", "reason"),
    [("raise OSError('libc10_cuda.so: cannot open')", "libc10_cuda.so"), ("import os; os._exit(139)", "ends Python")],
)
def test_one_of_another_build_is_found_by_importing_it(python, code, reason):
    install(python, "torch", "2.8.0+cpu")
    install(python, "torchvision", "0.23.0", ["torch==2.8.0"], code)
    install(python, "torchaudio", "2.8.0", ["torch==2.8.0"], code)
    vision, audio = mismatches(python)
    assert vision.startswith("torchvision 0.23.0") and reason in vision and reason in audio
    assert "torchaudio torch==2.8.0 --index-url https://download.pytorch.org/whl/cpu`" in audio


def test_a_broken_torch_or_a_file_in_the_present_folder_is_not_blamed_on_them(python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    install(python, "torch", "2.8.0", code="import os; assert not os.path.exists('broken')")
    (tmp_path / "torchaudio.py").write_text("raise OSError")
    assert mismatches(python) == []
    (tmp_path / "broken").touch()
    install(python, "torchvision", "0.22.1", ["torch==2.7.1"], "import torch")
    assert mismatches(python) == []


@pytest.mark.slow
def test_doctor_names_a_torchaudio_that_nothing_else_imports(shell):
    (shell.folder / "broken").mkdir()
    (shell.folder / "broken" / "torchaudio.py").write_text("raise OSError('libc10_cuda.so: cannot open')")
    problems = shell.json("doctor", env={"PYTHONPATH": str(shell.folder / "broken")}, status=1)["problems"]
    assert "does not match torch" in problems[-1] and "libc10_cuda.so" in problems[-1]
