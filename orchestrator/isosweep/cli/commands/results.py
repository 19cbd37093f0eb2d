"""The flags of the commands that show what a sweep has found."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from isosweep.cli.commands.options import LAST_TRIAL, Database, Json, Name, OfSweep, positive
from isosweep.errors import InputError

app = typer.Typer()

BatchName = Annotated[str | None, Option(metavar="NAME", help="The batch's parameter, if its name is unusual.")]
RateName = Annotated[str | None, Option(metavar="NAME", help="The learning rate's parameter, if its name is unusual.")]


def _form(as_json: bool, other: str, as_other: bool) -> str:
    if as_json and as_other:
        raise InputError(f"--json and --{other} each take standard output. Keep one.")
    return "json" if as_json else other if as_other else "text"


@app.command()
def status(sweep: Name = None, as_json: Json = False, database: Database = None) -> None:
    """Show a sweep's state, its trials by state, and the best so far."""
    from isosweep.cli import results

    results.status(sweep, database, as_json)


@app.command()
def trials(
    sweep: Name = None,
    as_csv: Annotated[bool, Option("--csv", help="Print a table that is safe to open in a spreadsheet.")] = False,
    as_json: Json = False,
    database: Database = None,
) -> None:
    """List a sweep's trials."""
    from isosweep.cli import results

    results.trials(sweep, database, _form(as_json, "csv", as_csv))


@app.command()
def best(
    sweep: Name = None,
    checkpoint: Annotated[Path | None, Option(metavar="PATH", help="Also fetch its weights, to this file.")] = None,
    as_yaml: Annotated[bool, Option("--yaml", help="Print a sweep file with which `train` repeats it.")] = False,
    as_json: Json = False,
    database: Database = None,
) -> None:
    """Show a sweep's best complete trial."""
    from isosweep.cli import results

    results.best(sweep, checkpoint, database, _form(as_json, "yaml", as_yaml))


@app.command()
def report(
    sweep: Name = None,
    target: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
    batch_name: BatchName = None,
    lr_name: RateName = None,
    database: Database = None,
) -> None:
    """Write one HTML page: the answer, how sure it is, and what it cost."""
    from isosweep.cli import answering

    answering.report(sweep, target, batch_name, lr_name, database)


@app.command()
def recommend(
    batch: Annotated[float, Option(callback=positive, metavar="B", help="The notional batch.", show_default=False)],
    sweep: Name = None,
    batch_name: BatchName = None,
    lr_name: RateName = None,
    as_json: Json = False,
    database: Database = None,
) -> None:
    """Give a learning rate for a batch, from how the best rate moves with the batch."""
    from isosweep.cli import answering

    answering.recommend(sweep, batch, batch_name, lr_name, database, as_json)


@app.command()
def dashboard(
    port: Annotated[int | None, Option(min=0, max=65535, help="Default: 7712 if it is free.")] = None,
    database: Database = None,
) -> None:
    """Serve optuna-dashboard on loopback, read-only."""
    from isosweep.cli import answering

    answering.dashboard(port, database)


@app.command()
def logs(
    trial: Annotated[int, Argument(min=0, max=LAST_TRIAL, help="The trial's number.")],
    sweep: OfSweep = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing until the trial has ended.")] = False,
    database: Database = None,
) -> None:
    """Print a trial's output, from all of its attempts."""
    from isosweep.cli import inspecting

    inspecting.logs(trial, sweep, follow, database)


@app.command()
def sync(sweep: Name = None, database: Database = None) -> None:
    """Deliver to W&B whatever it lacks of a sweep, even one that ran wholly offline."""
    from isosweep.cli import syncing

    syncing.sync(sweep, database)
