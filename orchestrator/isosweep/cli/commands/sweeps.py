"""The flags of the commands that write, check and start a sweep."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from isosweep.cli.commands.options import (
    Certificate,
    Database,
    File,
    Host,
    Json,
    Key,
    Port,
    Program,
    Recipe,
    Set,
)

app = typer.Typer()


@app.command()
def init(file: Annotated[Path, Argument(help="Where to write it.")] = Path("sweep.yaml")) -> None:
    """Write a ready sweep file: a small HuBERT that finishes anywhere."""
    from isosweep.cli import files

    files.init(file)


@app.command()
def check(
    file: File,
    settings: Set = None,
    program: Program = None,
    recipe: Recipe = None,
    samples: Annotated[int, Option(min=0, max=100_000, help="How many samples to show.")] = 5,
    as_json: Json = False,
) -> None:
    """Validate a sweep file, and show what it would try."""
    from isosweep.cli import files

    files.check(file, settings or [], samples, as_json, program=program, recipe=recipe)


@app.command()
def schema() -> None:
    """Print the JSON Schema of a sweep file, for an editor."""
    from isosweep.sweepfile import json_schema

    print(json_schema.as_text(json_schema.make_schema()))


@app.command()
def launch(
    file: File,
    settings: Set = None,
    program: Program = None,
    recipe: Recipe = None,
    name: Annotated[str | None, Option(help="Instead of the file's name.")] = None,
    project: Annotated[str | None, Option(help="In W&B, instead of WANDB_PROJECT and the file's.")] = None,
    entity: Annotated[str | None, Option(help="In W&B, instead of WANDB_ENTITY and the file's.")] = None,
    new: Annotated[bool, Option("--new", help="Start afresh, even if an interrupted sweep could go on.")] = False,
    run_cap: Annotated[int | None, Option(help="Instead of the file's run_cap.")] = None,
    agents: Annotated[int, Option(min=0, max=256, help="Also start this many agents here.")] = 0,
    host: Host = None,
    port: Port = None,
    certificate: Certificate = None,
    key: Key = None,
    database: Database = None,
    detach: Annotated[bool, Option("--detach", help="Return at once, and leave the sweep running.")] = False,
) -> None:
    """Start a sweep, or continue an interrupted one, and follow it to its best trial."""
    from isosweep.cli import files, launching
    from isosweep.controller.server import Listen

    place = {key: value for key, value in (("project", project), ("entity", entity)) if value}
    os.environ |= {f"WANDB_{key.upper()}": value for key, value in place.items()}
    sweep = files.read(file, settings or [], True, program=program, recipe=recipe, name=name, run_cap=run_cap, **place)
    launching.launch(sweep, new, agents, Listen(host, port, certificate, key), database, detach)


@app.command()
def serve(
    host: Host = None,
    port: Port = None,
    certificate: Certificate = None,
    key: Key = None,
    database: Database = None,
    until_done: Annotated[bool, Option("--until-done", hidden=True)] = False,
) -> None:
    """Run a lasting controller, to which `sweep launch` submits."""
    from isosweep.cli import launching
    from isosweep.controller.server import Listen

    launching.serve(Listen(host, port, certificate, key), database, until_done)
