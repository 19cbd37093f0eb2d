"""Lays the trials out in columns, from which the page makes its table and its parallel coordinates."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypedDict

from isosweep.analysis.page.findings import Findings
from isosweep.analysis.params import has_log_scale
from isosweep.protocol.records import TrialRecord
from isosweep.sweepfile.fields import is_number

_PARAMS_SHOWN = 12
_MAX_TEXT = 600


class Column(TypedDict):
    """Holds one fact about each trial, in the order of `Findings.ranked`. A trial that lacks it has None."""

    kind: Literal["trial", "objective", "param"]
    name: str
    values: list[float | str | None]
    isShown: bool
    """Whether the table has the column until the reader removes it."""
    isLog: bool


def make_columns(findings: Findings) -> list[Column]:
    """Return the columns of all that is known of the trials, other than their metrics."""
    trials = findings.ranked
    objective = findings.history.sweep.objective.name or "value"
    values = [_cell(trial.value) for trial in trials]
    return [
        _fact("trial", [trial.number for trial in trials]),
        _fact("state", [trial.state for trial in trials]),
        Column(kind="objective", name=objective, values=values, isShown=True, isLog=False),
        *_param_columns(findings),
        *(column for column in _further_facts(findings) if any(value is not None for value in column["values"])),
    ]


def _param_columns(findings: Findings) -> Iterator[Column]:
    parameters = findings.history.sweep.parameters
    shown = (findings.param_names or list(parameters))[:_PARAMS_SHOWN]
    for name in dict.fromkeys([*findings.param_names, *parameters]):
        values = [_param_cell(trial, name) for trial in findings.ranked]
        is_log = name in parameters and has_log_scale(parameters[name], list(filter(is_number, values)))
        yield Column(kind="param", name=name, values=values, isShown=name in shown, isLog=is_log)


def _further_facts(findings: Findings) -> Iterator[Column]:
    trials = findings.ranked
    history = findings.history
    seconds: dict[int, float] = {}
    for attempt in history.attempts:
        duration = (attempt.ended_at or history.now) - attempt.started_at
        seconds[attempt.trial] = round(seconds.get(attempt.trial, 0) + duration, 1)

    yield _fact("budget", [trial.budget for trial in trials]) | {"isLog": True}
    yield _fact("repeat_of", [trial.repeat_of for trial in trials])
    yield _fact("seed", [trial.seed for trial in trials], is_shown="seed" not in history.sweep.parameters)
    yield _fact("applied_lr", [trial.applied_lr for trial in trials], is_shown=findings.params.is_lr_scaled)
    has_updates = history.sweep.counts_updates or any(trial.micro_batch is not None for trial in trials)
    yield _fact("updates" if has_updates else "iterations", [trial.updates or None for trial in trials])
    yield _fact("seconds", [seconds.get(trial.number) for trial in trials])
    yield _fact("agent", [trial.agent for trial in trials])
    for name in ("micro_batch", "accumulation_steps", "mode", "noise_scale", "attempts", "sampler", "code_version"):
        yield _fact(name, [getattr(trial, name) for trial in trials], is_shown=False)
    yield _fact("note", [_note(trial) for trial in trials])


def _fact(name: str, values: Sequence[Any], is_shown: bool = True) -> Column:
    return Column(kind="trial", name=name, values=[_cell(value) for value in values], isShown=is_shown, isLog=False)


def _note(trial: TrialRecord) -> str | None:
    """Return the trial's error without the end of its log, and any reason to distrust its value."""
    notes = [trial.reason]
    if trial.split_invariant is False:
        notes.append("Its value depends on the machine.")
    if trial.exact_resume is False:
        notes.append("It was resumed, and not exactly.")
    return " ".join(notes).strip() or None


def _param_cell(trial: TrialRecord, name: str) -> float | str | None:
    """Return a parameter's cell. A value of null is text, to tell it from a parameter that the trial does not have."""
    if name not in trial.params:
        return None
    return "null" if trial.params[name] is None else _cell(trial.params[name])


def _cell(value: Any) -> float | str | None:
    """Return a value as a number or as text. A whole number that JavaScript would round is text."""
    is_too_large = isinstance(value, int) and abs(value) > 2**53
    if value is None or (is_number(value) and not is_too_large):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…"
