"""Holds `sweep report`, `recommend` and `dashboard`, which analyse a sweep's results."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from isosweep.analysis.wording import RULE_NAMES, describe_sweep
from isosweep.cli import output
from isosweep.cli.options import AsJson, Batch, BatchName, Budget, BudgetName, DatabaseUrl, LrName, SweepName
from isosweep.errors import InputError

if TYPE_CHECKING:
    from isosweep.analysis.budget_trend import BudgetRecommendation
    from isosweep.analysis.params import BatchAndLrParams
    from isosweep.analysis.recommend import Recommendation

_AGREEMENT = {True: "agrees with the trials", False: "outside the interval", None: "assumed, from the best trial"}


def report(
    sweep: SweepName = None,
    target: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path("report.html"),
    batch_name: BatchName = None,
    lr_name: LrName = None,
    budget_name: BudgetName = None,
    database: DatabaseUrl = None,
) -> None:
    """Write a sweep's report as one HTML page. It gives the best settings, how sure they are, and the cost."""
    from isosweep.analysis.page.document import render_report
    from isosweep.analysis.params import BatchAndLrParams
    from isosweep.analysis.summary import edge_warnings
    from isosweep.operations.results import open_results

    has_content = target.is_file() and target.stat().st_size > 0
    if has_content and target.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"{target} already exists and is no HTML page, so it was left. Give a name such as report.html."
        )
    source = open_results(database)
    history = source.sweep_history(sweep)
    params = BatchAndLrParams.find(history.sweep, batch_name, lr_name, budget_name)
    page = render_report(history, params, source.metric_curves)
    try:
        target.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Give -o a file in a folder with room.") from None
    output.print_line(f"Wrote {target}. {describe_sweep(history.status)}")
    if history.status.best:
        for warning in edge_warnings(history.sweep, history.status.best, history.trials):
            output.print_line(warning)


def recommend(
    sweep: SweepName = None,
    budget: Budget = None,
    batch: Batch = None,
    batch_name: BatchName = None,
    lr_name: LrName = None,
    budget_name: BudgetName = None,
    as_json: AsJson = False,
    database: DatabaseUrl = None,
) -> None:
    """Recommend a batch and a learning rate for a budget. With only --batch, recommend a rate for that batch."""
    from isosweep.analysis import advice
    from isosweep.analysis.budget_trend import BudgetRecommendation
    from isosweep.analysis.params import BatchAndLrParams
    from isosweep.operations.results import open_results

    if budget is None and batch is None:
        raise InputError("Say what to recommend for: --budget U, --batch B, or both.")
    history = open_results(database).sweep_history(sweep)
    params = BatchAndLrParams.find(history.sweep, batch_name, lr_name, budget_name)
    answer = advice.recommend(params, history.trials, budget, batch)

    if as_json:
        output.print_json(answer.model_dump(mode="json"))
        return
    if answer.cannot_tell:
        output.print_line(f"The trials cannot tell. {answer.cannot_tell}")
    if not isinstance(answer, BudgetRecommendation):
        _print_recommendation(answer, params)
    elif not answer.cannot_tell:
        _print_budget_recommendation(answer, params)
    for warning in answer.warnings:
        output.print_line(f"Warning: {warning}")


def dashboard(
    port: Annotated[int | None, Option(min=0, max=65535, help="The dashboard's port. Default: 7712, if free.")] = None,
    database: DatabaseUrl = None,
) -> None:
    """Serve the report live, with logs and agents. It is for this machine only, and its address has a token."""
    from isosweep.analysis.dashboard.server import make_server
    from isosweep.operations.live_source import open_live_source
    from isosweep.settings import Settings

    server, address = make_server(open_live_source(Settings.load(), database), port)
    with server, suppress(KeyboardInterrupt):
        output.print_line(f"The dashboard is at {address} (read-only). Ctrl-C stops it.")
        server.serve_forever()


def _print_recommendation(answer: "Recommendation", params: "BatchAndLrParams") -> None:
    """Print the recommended rate, and a table that sets the fit beside the usual scaling rules."""
    rows = []
    if answer.lr_interval and answer.exponent_interval:
        low, high = answer.lr_interval
        interval = f"{answer.confidence:.0%} interval {low:.3g} to {high:.3g}"
        output.print_line(
            f"For {params.batch_name} {answer.batch:g}, use {params.lr_name} {answer.lr:.3g} ({interval})."
        )
        low, high = answer.exponent_interval
        exponent = f"{answer.exponent:.2f} ({low:.2f} to {high:.2f})"
        rows.append(["fitted", exponent, f"{answer.lr:.3g}", f"from {answer.trials} complete trials"])
    for name, rule in answer.rules.items():
        rows.append([RULE_NAMES[name], f"{rule.exponent:g}", f"{rule.lr:.3g}", _AGREEMENT[rule.agrees]])

    if rows:
        output.print_table(["", "exponent", params.lr_name or "", ""], rows)
        if params.is_lr_scaled:
            output.print_line("These are rates as applied, so use them with --set training.lr_scaling=none.")


def _print_budget_recommendation(answer: "BudgetRecommendation", params: "BatchAndLrParams") -> None:
    """Print the batch and the rate for a budget, and a table with their intervals and trends."""
    settings = f"{params.batch_name} {answer.batch:g} and {params.lr_name} {answer.lr:.3g}"
    output.print_line(f"For {params.describe_budget(answer.budget)}, use {settings} (from {answer.trials} trials).")
    rows = []
    for name, interval, exponent in (
        (params.batch_name, answer.batch_interval, answer.batch_exponent),
        (params.lr_name, answer.lr_interval, answer.lr_exponent),
    ):
        if interval is not None:
            rows.append([name, f"{interval[0]:.4g} to {interval[1]:.4g}", f"{exponent:.2f}"])
    output.print_table(["", f"{answer.confidence:.0%} interval", "goes as the budget to the power"], rows)
    if params.is_lr_scaled:
        output.print_line("This is the rate as applied, so use it with --set training.lr_scaling=none.")
