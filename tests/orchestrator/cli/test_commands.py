"""Checks that each command imports only what it needs, and prints readably."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from isobatch import PROTOCOL
from isosweep.analysis.formatting import clean_log
from isosweep.cli.commands import app
from isosweep.errors import InputError
from support.commands import Commands


def modules_after(code):
    """Return the names of the modules that a new interpreter holds after it has run `code`."""
    command = [sys.executable, "-c", f"{code}\nimport sys\nprint(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_listing_the_commands_imports_no_slow_library():
    slow = {"httpx", "numpy", "psutil", "pydantic", "rich", "sqlalchemy", "torch"}
    assert modules_after("import isosweep.cli.commands") & slow == set()


def test_reading_results_imports_neither_the_controller_nor_a_client():
    slow = {"fastapi", "httpx", "optuna", "scipy"}
    assert modules_after("import isosweep.operations.results, isosweep.analysis.params") & slow == set()


def test_no_command_imports_torch():
    code = (
        "import importlib, pkgutil, isosweep.operations, isosweep.cli\n"
        "for package in (isosweep.operations, isosweep.cli):\n"
        "    for module in pkgutil.iter_modules(package.__path__):\n"
        "        importlib.import_module(f'{package.__name__}.{module.name}')"
    )
    modules = modules_after(code)
    assert "isosweep.controller.server" in modules and "torch" not in modules


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"isosweep {project['version']} (protocol {PROTOCOL})\n")


def test_a_name_that_the_locale_cannot_show_is_escaped(shell):
    file = shell.script("accents.yaml", (shell.folder / shell.toy_sweep()).read_text().replace('"toy"', '"café"'))
    assert r"caf\xe9" in shell.run("check", file, env={"PYTHONIOENCODING": "ascii"}).stdout


def test_a_progress_bar_that_is_followed_gives_a_line_for_each_piece_of_the_log():
    pieces = ["start\n\r10%\r20%\r", "30%\r40%\r", "50%\r\x1b[32m100%\x1b[0m\n"]
    assert "".join(map(clean_log, pieces)) == "start\n20%\n40%\n100%\n"
    assert clean_log("".join(pieces)) == "start\n100%\n"


def test_every_help_text_is_a_sentence_that_does_not_open_with_a_dangling_word():
    """A reader has to judge whether a text names its subject. This catches the fragments that plainly cannot."""
    texts = {}
    for name, command in typer.main.get_command(app).commands.items():
        texts[name] = command.help
        texts |= {f"{name} {param.opts[0]}": param.help for param in command.params if not param.hidden}
    dangling = re.compile(r"(It|Its|They|Their|This|That|These|Those|Others|Instead|For|From|In|Of|Per|Only|Default)\b")

    def is_readable(text):
        first_words = text.split(". ")[0].split()
        return text.endswith(".") and text[0].isupper() and len(first_words) >= 3 and not dangling.match(text)

    assert not any(map(is_readable, ["For each.", "Slurm's.", "Instead of the file's name.", "Default: all."]))
    assert {name: text for name, text in texts.items() if not (text and is_readable(text))} == {}

    listing = CliRunner().invoke(app, ["--help"], terminal_width=78).stdout  # What click uses of 80 columns.
    assert [line for line in listing.partition("Commands:")[2].splitlines() if line.endswith("...")] == []


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["compare", "--memory-limit=1GiB"], "needs --memory-limit at least twice"),
        (["probe"], "For a script, use `sweep train FILE --memory-limit SIZE`"),
        (["verify"], "For a script, use `sweep train FILE --memory-limit SIZE`"),
    ],
)
def test_a_command_that_cannot_run_a_script_says_what_to_do(tmp_path, monkeypatch, arguments, advice):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    (tmp_path / "sweep.yaml").write_text("{program: train.py, method: grid, parameters: {x: {value: 1}}}")
    with pytest.raises(InputError, match=advice):
        Commands(tmp_path).run(*arguments, "sweep.yaml")
