"""Writes the parts of the page that are text: the answer at its top, and the notes at its end."""

import shlex
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from isosweep.analysis import summary
from isosweep.analysis.code_versions import describe_versions, differing_versions
from isosweep.analysis.lead import repeat_command
from isosweep.analysis.package_versions import describe_package_differences
from isosweep.analysis.page.findings import Findings
from isosweep.analysis.page.templates import load_template
from isosweep.analysis.repeats import seed_changed_nothing
from isosweep.analysis.wording import describe_time_left
from isosweep.protocol.records import OPEN_STATES, TrialRecord
from isosweep.search.same_curves import describe_same_curves
from isosweep.storage.leaders import count_failures

_MAX_HEADLINE_PARAMS = 6
_MAX_ERRORS = 10


def render_answer(findings: Findings) -> str:
    """Return the HTML that gives the best settings, how sure they are, and what they cost."""
    history = findings.history
    sweep = history.sweep
    status = history.status
    lead = findings.lead
    advised = (lead and lead.best_in_mean) or status.best
    return load_template("answer.html").render(
        sweep=sweep,
        status=status,
        best=status.best,
        is_open=status.state in OPEN_STATES,
        quoted_name=shlex.quote(sweep.name),
        date=datetime.fromtimestamp(history.now, UTC).strftime("%Y-%m-%d %H:%M UTC"),
        has_failed_leader=any(map(count_failures, status.leaders)),
        has_fixed_seed=len(status.leaders) > 1 and seed_changed_nothing(status.leaders),
        warnings=list(_warnings(findings)),
        lead=lead,
        repeat_command=repeat_command(sweep, lead.repeat) if lead and lead.repeat else None,
        awaits_repeats=sweep.repeat is not None and not status.leaders and status.state in OPEN_STATES,
        certainty=[*summary.describe_caveats(findings.best_rung), *findings.fit_sentences],
        costs=list(filter(None, [*summary.describe_costs(history), describe_time_left(status)])),
        **(_headline(findings, advised) if advised else {}),
    )


def render_notes(findings: Findings) -> str:
    """Return the HTML that lists why trials failed, and the best trial's packages."""
    numbers_by_reason: dict[str, list[int]] = {}
    for trial in findings.history.trials:
        if trial.state == "failed":
            numbers_by_reason.setdefault(trial.reason, []).append(trial.number)
    failures = sorted(numbers_by_reason.items(), key=lambda failure: -len(failure[1]))
    return load_template("notes.html").render(
        best=findings.history.status.best, failures=failures[:_MAX_ERRORS], has_more=len(failures) > _MAX_ERRORS
    )


def _headline(findings: Findings, best: TrialRecord) -> dict[str, Any]:
    """Return the template's values for that trial's settings and budget."""
    params = findings.params
    budget = summary.describe_budget(best, params, findings.history.trials[best.number].trainer_limits)
    names = [name for name in findings.param_names if name != "seed"] or list(best.params)[:_MAX_HEADLINE_PARAMS]
    settings = [(name, best.params[name]) for name in names if name in best.params]
    if budget and params.budget_name not in params.sweep.varied_parameters:
        settings = [(name, value) for name, value in settings if name != params.budget_name]
    batch_and_lr = params.values_of(best) if params.is_lr_scaled else None
    return {
        "settings": settings[:_MAX_HEADLINE_PARAMS],
        "further_settings": settings[_MAX_HEADLINE_PARAMS:],
        "budget": budget,
        "applied_lr": batch_and_lr.lr if batch_and_lr else None,
    }


def _warnings(findings: Findings) -> Iterator[str]:
    """Give a sentence for each reason to distrust the answer."""
    history = findings.history
    sweep = history.sweep
    if best := history.status.best:
        if versions := differing_versions(history.status, history.trials):
            yield describe_versions(versions)
        if sweep.ladder and best.budget != sweep.ladder[-1]:
            yield "No trial has completed at the ladder's top budget, where other settings may be best."
        yield from summary.edge_warnings(sweep, best, history.trials)
    yield from filter(None, [describe_same_curves(sweep, history.trials), describe_package_differences(history.trials)])
