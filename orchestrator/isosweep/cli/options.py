"""Defines the arguments and flags that several commands share, and reads their values."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from isobatch import UsageError
from isobatch.units import parse_bytes
from isosweep.cli import output
from isosweep.errors import InputError

if TYPE_CHECKING:
    from isosweep.sweepfile.schema import Sweep

MAX_TRIAL_NUMBER = 2**31 - 1


def read_sweep(file: Path, overrides: list[str] | None, *, is_search: bool, **keys: str | int | None) -> "Sweep":
    """Load a sweep file that is about to be run, and print its warnings.

    `overrides` are the values of `--set`. `keys` come from flags such as `--program`, and replace the file's keys of
    the same names. Unless `is_search`, only one trial will run, so warnings about the search are left out.
    """
    from isosweep.sweepfile.loader import load

    loaded = load(file, overrides or [], **keys)
    for warning in loaded.warnings if is_search else loaded.trial_warnings:
        output.print_warning(warning)
    if not loaded.sweep.is_runnable:
        raise InputError(f"{file} names nothing to run. Add --program train.py, or --recipe module:function.")
    return loaded.sweep


def require_positive(value: float | None) -> float | None:
    """Return a flag's value, or refuse it if it is not a finite number above 0."""
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"it must be a finite number above 0, not {value:g}.")
    return value


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as `90m`."""
    from isosweep.sweepfile import fields

    try:
        seconds: float = fields.seconds(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    require_positive(seconds)
    return seconds


def _parse_size(text: str) -> int:
    try:
        return parse_bytes(text)
    except UsageError as error:
        raise typer.BadParameter(str(error)) from None


# The sweep file, and what may replace parts of it.
SweepFile = Annotated[Path, Argument(help="The path of the sweep's YAML file.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Pin a parameter, or set a key that starts with 'training.'."),
]
Program = Annotated[str | None, Option(metavar="FILE", help="The script to run. Overrides the sweep file's.")]
Recipe = Annotated[str | None, Option(metavar="MODULE:FUNCTION", help="The recipe to run, not the sweep file's.")]

# A sweep that has been launched.
SweepName = Annotated[str | None, Argument(metavar="[SWEEP]", help="The sweep's name. Default: the latest.")]
SweepOfTrial = Annotated[str | None, Option("--sweep", metavar="NAME", help="The sweep's name. Default: the latest.")]
DatabaseUrl = Annotated[
    str | None,
    Option("--db", metavar="URL", help="The SQLite file or PostgreSQL URL. Default: SWEEP_DB or SWEEP_HOME/sweeps.db."),
]

# What advice is asked for, and which parameters it is about.
Batch = Annotated[float | None, Option(callback=require_positive, metavar="B", help="The notional batch to advise on.")]
Budget = Annotated[
    float | None,
    Option(callback=require_positive, metavar="U", help="The length of run to advise on, in the sweep's budget unit."),
]
BatchName = Annotated[str | None, Option(metavar="NAME", help="The batch-size parameter, if its name is unusual.")]
LrName = Annotated[str | None, Option(metavar="NAME", help="The learning rate's parameter, if its name is unusual.")]
BudgetName = Annotated[str | None, Option(metavar="NAME", help="The parameter that says how long a script trains.")]

# What a trial may use of this machine.
memory_option = partial(Option, "--memory-limit", parser=_parse_size, metavar="SIZE")
MemoryLimit = Annotated[int | None, memory_option(help="The memory that tensors may take on a device, such as 2GiB.")]
MaxMicroBatch = Annotated[
    float | None,
    Option(callback=require_positive, metavar="N", help="The largest micro-batch. Setting it skips the memory probe."),
]

Python = Annotated[
    str | None,
    Option(metavar="PATH", help="The Python, or its environment, that runs scripts. Default: the one on PATH."),
]

AsJson = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
