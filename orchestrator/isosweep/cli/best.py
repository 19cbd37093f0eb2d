"""Holds `sweep best`, which shows a sweep's best trial, fetches its weights, or writes the file for a longer run."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from isosweep.analysis.wording import describe_trial
from isosweep.cli import output
from isosweep.cli.options import AsJson, Batch, BatchName, Budget, BudgetName, DatabaseUrl, LrName, SweepName
from isosweep.errors import InputError, SweepError

if TYPE_CHECKING:
    from isosweep.analysis.params import BatchAndLrParams
    from isosweep.protocol.operator_api import SweepHistory
    from isosweep.protocol.records import SweepStatus, TrialRecord


def best(
    sweep: SweepName = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="PATH", help="Save the best weights to this file. A script's is a zip file.")
    ] = None,
    as_yaml: Annotated[bool, Option("--yaml", help="Print a sweep file that repeats the trial.")] = False,
    budget: Budget = None,
    batch: Batch = None,
    batch_name: BatchName = None,
    lr_name: LrName = None,
    budget_name: BudgetName = None,
    as_json: AsJson = False,
    database: DatabaseUrl = None,
) -> None:
    """Show a sweep's best complete trial. With --yaml --budget U, print a sweep file for a run of length U."""
    from isosweep.operations import results

    if as_json and as_yaml:
        raise InputError("--json and --yaml each take standard output. Keep one.")
    if budget is not None and not as_yaml:
        raise InputError("--budget needs --yaml. To see the batch and the rate alone, use `sweep recommend --budget`.")
    if batch is not None and budget is None:
        raise InputError("--batch needs --yaml and --budget. To see a rate alone, use `sweep recommend --batch`.")
    source = results.open_results(database)
    status = source.status(sweep)
    trial = results.require_best(status)
    if checkpoint is not None:
        number = results.find_trial_with_weights(source, status)
        record = results.download_checkpoint(source, status.name, number, checkpoint)
        output.print_stderr(results.describe_download(source, status, number, record, checkpoint))

    if as_yaml:
        from isosweep.analysis import exports
        from isosweep.analysis.params import BatchAndLrParams

        history = source.sweep_history(status.name)
        if budget is None:
            text = exports.as_sweep_file(history.sweep, trial)
        else:
            params = BatchAndLrParams.find(history.sweep, batch_name, lr_name, budget_name)
            text = _file_for_budget(history, params, trial, budget, batch)
        sys.stdout.buffer.write(text.encode())
    else:
        _print_best(status, trial, source.trials(status.name), as_json)


def _print_best(status: "SweepStatus", trial: "TrialRecord", trials: "list[TrialRecord]", as_json: bool) -> None:
    """Print the best trial, what its repeats have shown, and whether the trials ran different code or packages."""
    from isosweep.analysis.code_versions import describe_versions, differing_versions
    from isosweep.analysis.package_versions import describe_package_differences

    versions = differing_versions(status, trials)
    if as_json:
        version_fields = {"code_versions": versions} if versions else {}
        output.print_json(trial.model_dump(mode="json") | _repeat_fields(status) | version_fields)
        return
    output.print_line(describe_trial(trial, status.metric, f"Best trial {trial.number} of {status.name}"))
    output.print_leaders(status)
    if versions:
        output.print_line(describe_versions(versions))
    if package_warning := describe_package_differences(trials):
        output.print_line(package_warning)


def _repeat_fields(status: "SweepStatus") -> dict[str, Any]:
    """Return what `--json` adds to the record of a best trial that was repeated."""
    if not status.leaders:
        return {}
    from isosweep.analysis.repeats import tied_with_best

    return {
        "mean": status.leaders[0].mean,
        "std": status.leaders[0].std,
        "tied_with": tied_with_best(status.leaders),
        "leaders": [leader.model_dump(mode="json") for leader in status.leaders],
    }


def _file_for_budget(
    history: "SweepHistory", params: "BatchAndLrParams", trial: "TrialRecord", budget: float, batch: float | None
) -> str:
    """Return the sweep file for a run of that budget, and print what is not known about it."""
    from isosweep.analysis import exports
    from isosweep.analysis.budget_trend import recommend_for_budget

    params.require_names(with_budget=True)
    advice = recommend_for_budget(params, history.trials, budget, batch)
    if advice.cannot_tell and batch is not None:
        raise SweepError(f"The trials cannot tell the rate for that batch and budget. {advice.cannot_tell}")
    if advice.cannot_tell:
        output.print_warning(
            f"this run keeps trial {trial.number}'s batch and rate, which may not suit it. {advice.cannot_tell}"
        )
    for warning in advice.warnings:
        output.print_warning(warning)
    return exports.as_sweep_file_for_budget(params, trial, budget, advice.batch, advice.lr)
