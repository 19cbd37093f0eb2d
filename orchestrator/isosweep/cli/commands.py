"""Lists the commands of `sweep`, in the order in which `--help` shows them.

Typer takes a command's name from its function, its flags from the function's parameters, and its help from the
docstring. So a change to any of those changes the command line.
"""

from typing import Annotated

import typer

from isobatch import PROTOCOL
from isosweep.cli import agent, best, check, control, doctor, housekeeping, init, launch, output, report, status, train


def _print_version(is_asked_for: bool) -> None:
    if is_asked_for:
        from importlib.metadata import version

        output.print_line(f"isosweep {version('isosweep')} (protocol {PROTOCOL})")
        raise typer.Exit


def _before_any_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    housekeeping.finish_killed_commands(context)


app = typer.Typer(
    help="Hyperparameter sweeps for PyTorch whose results do not depend on the machine.",
    callback=_before_any_command,
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 140},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

# Write, check and start a sweep.
app.command()(init.init)
app.command()(check.check)
app.command()(check.schema)
app.command()(launch.launch)
app.command()(launch.serve)

# Run agents, and look at them and their machines.
app.command()(agent.agent)
app.command(hidden=True)(agent.posted)
app.command()(doctor.health)
app.command()(status.agents)
app.command()(doctor.doctor)

# Show what a sweep has found.
app.command()(status.status)
app.command()(status.trials)
app.command()(best.best)
app.command()(report.report)
app.command()(report.recommend)
app.command()(report.dashboard)
app.command()(status.logs)
app.command()(housekeeping.sync)

# Change a sweep.
app.command()(control.pause)
app.command()(control.resume)
app.command()(control.stop)
app.command()(control.cancel)
app.command()(control.retry)
app.command()(control.repeat)
app.command()(control.extend)
app.command()(control.enqueue)

# Look after the state folder.
app.command("list")(housekeeping.list_sweeps)
app.command()(housekeeping.delete)
app.command()(housekeeping.backup)

# Work with no controller.
app.command()(train.train)
app.command()(train.compare)
app.command("probe", help="Measure a recipe's largest micro-batch on this device.")(train.probe_or_verify)
app.command("verify", help="Check that a recipe's gradients agree for two cuts of a batch.")(train.probe_or_verify)
app.command()(train.prepare)
app.command()(train.export)
