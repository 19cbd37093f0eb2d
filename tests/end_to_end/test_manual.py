"""The manual's own files and commands."""

import csv
import re
import subprocess
import sys

import pytest
import typer

from isosweep.cli.commands import app
from support.paths import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.glob("*.md"))]


@pytest.mark.long
def test_the_tutorial_runs_as_it_is_written(shell):
    text, printed = (DOCS / "tutorial.md").read_text(), {}
    for name, content in re.findall(r"(?s)Save this as `(.*?)`.*?```\w+\n(.*?)```", text):
        (shell.folder / name).write_text(content)
    for line in "".join(re.findall(r"(?s)```sh\n(.*?)```", text)).splitlines():
        done = subprocess.run(line, shell=True, cwd=shell.folder, env=shell.env, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        printed[" ".join(line.split()[1:3])] = done.stdout + done.stderr
    best = shell.json("best")
    assert re.search(r"notional 256 = micro-batch \d+ x \d+ steps", printed["train sweep.yaml"])
    assert "For a budget of 200,000 units, use notional_batch" in printed["recommend --budget"]
    assert f"Use notional_batch {best['params']['notional_batch']} and lr" in (shell.folder / "report.html").read_text()
    with (shell.folder / "trials.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 28 + 2 * 3 and float(rows[best["number"]]["value"]) == best["value"]
    assert shell.json("train", "long.yaml", "--output=long")["value"] < best["mean"]
    load = re.search(r"`(Regression.load_from_checkpoint.*?)`", text)[1]
    shell.start_command(sys.executable, "-c", f"from my_project import Regression; {load}").wait()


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
