"""`sweep report`, `recommend` and `dashboard`."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from isosweep.analysis import recommend as rates
from isosweep.analysis.recommend import BatchAndLrParams
from isosweep.cli import output, sources
from isosweep.errors import InputError
from isosweep.settings import Settings

_RULE_NAMES = {"linear": "linear rule", "sqrt": "square-root rule"}
_AGREES = {True: "agrees with the trials", False: "outside the interval", None: "assumed, from the best trial"}


def report(sweep: str | None, target: Path, batch: str | None, rate: str | None, database: str | None) -> None:
    from isosweep.analysis import summary
    from isosweep.analysis.report import render

    if target.is_file() and target.stat().st_size and target.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"{target} already exists and is no HTML page, so it was left. Give a name such as report.html."
        )
    chronicle = sources.results(database).chronicle(sweep)
    text = render(chronicle, BatchAndLrParams.of(chronicle.sweep, batch, rate))
    try:
        target.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Give -o a file in a folder with room.") from None
    output.say(f"Wrote {target}. {output.tally(chronicle.status)}")
    for edge in summary.edges(chronicle.sweep, best, chronicle.trials) if (best := chronicle.status.best) else ():
        output.say(edge)


def recommend(
    sweep: str | None, batch: float, batch_name: str | None, rate_name: str | None, database: str | None, as_json: bool
) -> None:
    chronicle = sources.results(database).chronicle(sweep)
    axes = BatchAndLrParams.of(chronicle.sweep, batch_name, rate_name)
    for name, what, flag in ((axes.batch, "batch", "--batch-name"), (axes.rate, "learning rate", "--lr-name")):
        if name is None:
            known = ", ".join(list(chronicle.sweep.parameters)[:20])
            raise InputError(
                f"No parameter of {chronicle.sweep.name} looks like a {what}. Give {flag} one of: {known}."
            )
    found = rates.recommend(axes, chronicle.trials, batch)
    if as_json:
        output.print_json(found.model_dump(mode="json"))
    else:
        _show(found, axes)


def _show(found: rates.Recommendation, axes: BatchAndLrParams) -> None:
    rows = [[_RULE_NAMES[name], f"{r.exponent:g}", f"{r.lr:.3g}", _AGREES[r.agrees]] for name, r in found.rules.items()]
    if found.lr_interval is None or found.exponent_interval is None:
        output.say(f"The trials cannot tell. {found.cannot_tell}")
    else:
        (low, high), (least, most), sure = (
            found.lr_interval,
            found.exponent_interval,
            f"{found.confidence:.0%} interval",
        )
        output.say(
            f"For {axes.batch} {found.batch:g}, use {axes.rate} {found.lr:.3g} ({sure} {low:.3g} to {high:.3g})."
        )
        fit = f"{found.exponent:.2f} ({least:.2f} to {most:.2f})"
        rows.insert(0, ["fitted", fit, f"{found.lr:.3g}", f"from {found.trials} complete trials"])
    if rows:
        output.console.print(output.table(["", "exponent", axes.rate or "", ""], rows))
        if axes.is_scaled:
            output.say("These are rates as applied, so use them with --set training.lr_scaling=none.")
    for warning in found.warnings:
        output.say(f"Warning: {warning}")


def dashboard(port: int | None, database: str | None) -> None:
    if find_spec("optuna_dashboard") is None:
        raise InputError("This needs optuna-dashboard. Install the extra: pip install 'PATH[dashboard]'.")
    from isosweep.analysis.dashboard import server

    home = Settings.load()
    if home.url and not (database or home.db):
        raise InputError("The dashboard reads the database. Run it on the controller's machine, or give --db.")
    sources.results(database or home.db).status(None)  # a database with no sweep gets a plain error
    with server(sources.local_database(home, database), port) as serving, suppress(KeyboardInterrupt):
        output.say(f"The dashboard is at http://127.0.0.1:{serving.server_port}, read-only. Ctrl-C stops it.")
        serving.serve_forever()
