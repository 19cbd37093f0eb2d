"""Holds `sweep status`, `trials`, `logs` and `agents`, which show a sweep and change nothing."""

import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from isosweep.analysis.formatting import clean_log
from isosweep.analysis.wording import AGENT_HEADINGS, agent_row
from isosweep.cli import output
from isosweep.cli.options import MAX_TRIAL_NUMBER, AsJson, DatabaseUrl, SweepName, SweepOfTrial
from isosweep.errors import InputError, SweepError

if TYPE_CHECKING:
    from isosweep.protocol.records import TrialRecord

_FOLLOW_SECONDS = 0.5
"""How long `logs --follow` waits when there is no new output."""


def status(sweep: SweepName = None, as_json: AsJson = False, database: DatabaseUrl = None) -> None:
    """Show a sweep's state, its trials by state, and its best trial."""
    from isosweep.operations.results import open_results

    sweep_status = open_results(database).status(sweep)
    if as_json:
        output.print_json(sweep_status.model_dump(mode="json"))
        return
    output.print_status(sweep_status)
    if sweep_status.error:
        output.print_line(sweep_status.error)
    if sweep_status.state == "running":
        _print_obstacles(sweep_status.name, database)


def trials(
    sweep: SweepName = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV that is safe to open in a spreadsheet.")] = False,
    as_json: AsJson = False,
    database: DatabaseUrl = None,
) -> None:
    """List a sweep's trials with their states, values and parameters."""
    from isosweep.operations.results import open_results

    if as_json and as_csv:
        raise InputError("--json and --csv each take standard output. Keep one.")
    source = open_results(database)
    sweep_status = source.status(sweep)
    records = source.trials(sweep_status.name)
    if as_csv:
        from isosweep.analysis import exports

        sys.stdout.buffer.write(exports.as_csv(records))
    elif as_json:
        output.print_json([trial.model_dump(mode="json") for trial in records])
    else:
        _print_trials(records, sweep_status.metric)


def logs(
    trial: Annotated[int, Argument(min=0, max=MAX_TRIAL_NUMBER, help="The number of the trial to show.")],
    sweep: SweepOfTrial = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing until the trial has ended.")] = False,
    database: DatabaseUrl = None,
) -> None:
    """Print a trial's output, from all of its attempts."""
    from isosweep.client.errors import Unreachable
    from isosweep.operations.results import open_results
    from isosweep.storage.database import Unavailable

    source = open_results(database)
    name = source.status(sweep).name
    piece = source.log(name, trial, attempt=1, offset=0)
    if not piece.text and not follow:
        output.print_stderr(f"Trial {trial} of {name} has no output yet.")
    while piece.text or (follow and not piece.trial_has_ended):
        sys.stdout.write(clean_log(piece.text))
        sys.stdout.flush()
        if not piece.text:
            time.sleep(_FOLLOW_SECONDS)
        try:
            piece = source.log(name, trial, piece.attempt, piece.offset)
        except (Unreachable, Unavailable):
            if not follow:
                raise
            piece.text = ""  # Ask for the same piece until the controller or the database is back.


def agents(as_json: AsJson = False) -> None:
    """List the agents, what they run, and why any takes no trials."""
    from isosweep.client.operator_client import OperatorClient
    from isosweep.settings import Settings

    client = OperatorClient(Settings.load())
    has_controller = client.is_named or client.has_local_controller()
    records = client.agents() if has_controller else []
    if as_json:
        output.print_json([agent.model_dump(mode="json") for agent in records])
    elif not has_controller:
        output.print_line("No controller is running, so no agent is attached.")
    elif not records:
        output.print_line("No agent is attached.")
    else:
        output.print_table(AGENT_HEADINGS, [agent_row(agent) for agent in records])
        for agent in records:
            for problem in agent.problems:
                output.print_line(f"{agent.name} takes no trial of {problem}")


def _print_obstacles(sweep: str, database: str | None) -> None:
    """Print what keeps trials from starting: that no controller is running, or why an attached agent takes none."""
    from isosweep.operations.results import find_controller
    from isosweep.settings import Settings

    settings = Settings.load()
    with suppress(SweepError):  # The results have been read, and they need no controller.
        client = find_controller(settings, database)
        if client is None:
            # A database that was named may have a controller with another state folder.
            if database is None and not settings.db:
                output.print_line("No controller is running, so no trial starts. `sweep launch` continues the sweep.")
            return
        for agent in client.agents():
            if reason := agent.refusals.get(sweep):
                output.print_line(f"{agent.name} takes no trial of {sweep}: {reason}")


def _print_trials(records: "list[TrialRecord]", metric: str | None) -> None:
    """Print a table of the trials with the parameters that differ between them, and then their errors."""
    from isosweep.analysis.params import varied_params

    names = varied_params(records)
    if records and not names:
        names = list(records[0].params)
    fields = [name for name in ("budget", "repeat_of") if any(getattr(trial, name) is not None for trial in records)]
    rows = []
    for trial in records:
        params = [trial.params.get(name) for name in names] + [getattr(trial, name) for name in fields]
        how_it_ran = [trial.sampler, trial.accumulation_steps, trial.updates, trial.agent]
        rows.append([trial.number, trial.state, trial.value, *params, *how_it_ran])
    headings = ["trial", "state", metric or "value", *names, *fields, "sampler", "steps (N)", "updates", "agent"]
    output.print_table(headings, rows)
    for trial in records:
        if trial.error:
            output.print_line(trial.summary(metric))
    depend_on_machine = [str(trial.number) for trial in records if trial.split_invariant is False]
    resumed_inexactly = [str(trial.number) for trial in records if trial.exact_resume is False]
    for caveat, numbers in (
        ("The values of these trials depend on the machine", depend_on_machine),
        ("These trials were resumed after a fault, and not exactly", resumed_inexactly),
    ):
        if numbers:
            output.print_line(f"{caveat}: {', '.join(numbers)}. `sweep logs {numbers[0]}` says why.")
