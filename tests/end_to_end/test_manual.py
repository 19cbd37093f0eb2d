"""The manual's own files and commands."""

import contextlib
import csv
import re
import runpy
import subprocess

import pytest
import typer

from isosweep.cli.commands import app
from support.paths import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.glob("*.md"))]
SMALLER = {
    "--agents 2": "--agents 1 --run-cap 9 --set training.validations=1 --set 'training.budget.units=[512,1024,2048]'",
    "--budget 200000": "--budget 10000",
}
"""What makes the tutorial's sweep and its long run cheap enough for every change."""


@pytest.mark.slow
def test_every_command_of_the_tutorial_runs(shell):
    shell.env["WANDB_MODE"] = "disabled"
    text, printed = (DOCS / "tutorial.md").read_text(), {}
    for name, content in re.findall(r"(?s)Save this as `(.*?)`.*?```\w+\n(.*?)```", text):
        (shell.folder / name).write_text(content)
    for line in "".join(re.findall(r"(?s)```sh\n(.*?)```", text)).splitlines():
        for written, smaller in SMALLER.items():
            line = line.replace(written, smaller)
        done = subprocess.run(line, shell=True, cwd=shell.folder, env=shell.env, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        printed[" ".join(line.split()[1:3])] = done.stdout + done.stderr
    best = shell.json("best")
    assert re.search(r"notional 256 = micro-batch \d+ x \d+ steps", printed["train sweep.yaml"])
    assert "For a budget of 10,000 units, use notional_batch" in printed["recommend --budget"]
    assert f"Use notional_batch {best['params']['notional_batch']} and lr" in (shell.folder / "report.html").read_text()
    with (shell.folder / "trials.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 9 + 2 * 3 and float(rows[best["number"]]["value"]) == best["value"]
    assert shell.json("train", "long.yaml", "--output=long")["value"] < best["mean"]
    load = re.search(r"`(Regression.load_from_checkpoint.*?)`", text)[1]
    with contextlib.chdir(shell.folder):
        eval(load, runpy.run_path("my_project.py"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


def test_every_link_leads_somewhere_and_every_page_is_listed():
    for page in PAGES:
        for file, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)"#]*)#?([^)"]*)', page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, file, anchor)
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_command_is_in_the_reference():
    commands, text = typer.main.get_command(app).commands, (DOCS / "commands.md").read_text()
    assert [name for name, command in commands.items() if not command.hidden and f"`{name}" not in text] == []


def test_every_file_that_the_architecture_names_exists():
    roots = [REPOSITORY, REPOSITORY / "orchestrator/isosweep", REPOSITORY / "trainer/isobatch"]
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (DOCS / "architecture.md").read_text())
    assert len(paths) > 50
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == ["unfinished/"]
