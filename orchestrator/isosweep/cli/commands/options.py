"""Flags that several commands share."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from isobatch.errors import UsageError
from isobatch.units import parse_bytes


def _size(text: str) -> int:
    try:
        return parse_bytes(text)
    except UsageError as error:
        raise typer.BadParameter(str(error)) from None


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"it must be a finite number above 0, not {value:g}.")
    return value


def duration(text: str) -> float | None:
    from isosweep.sweepfile.fields import seconds

    try:
        return positive(seconds(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


File = Annotated[Path, Argument(help="The sweep file.", show_default=False)]
Name = Annotated[str | None, Argument(metavar="[SWEEP]", help="The sweep's name. Default: the latest.")]
OfSweep = Annotated[str | None, Option("--sweep", metavar="NAME", help="The trial's sweep. Default: the latest.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Pin a parameter, or set a key that starts with 'training.'."),
]
Program = Annotated[str | None, Option(metavar="FILE", help="The script to run, instead of the file's program.")]
Recipe = Annotated[str | None, Option(metavar="MODULE:FUNCTION", help="The recipe to run, instead of the file's.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
Host = Annotated[str | None, Option(help="Where to listen. 0.0.0.0 lets other machines attach. Default: loopback.")]
Port = Annotated[int | None, Option(min=0, max=65535, help="0 picks a free port. Default: 7711 if it is free.")]
Certificate = Annotated[Path | None, Option("--tls-cert", metavar="FILE", help="Serve HTTPS, with this PEM file.")]
Key = Annotated[Path | None, Option("--tls-key", metavar="FILE", help="The certificate's key, if it is not in there.")]
Database = Annotated[
    str | None,
    Option("--db", metavar="URL", help="A SQLite file or postgresql://... Default: SWEEP_DB, or SWEEP_HOME/sweeps.db."),
]
MemoryLimit = Annotated[int | None, Option(parser=_size, metavar="SIZE", help="Per device, such as 2GiB.")]
MaxMicroBatch = Annotated[
    float | None, Option(callback=positive, metavar="N", help="Skip the probe, and put at most this in a micro-batch.")
]
LAST_TRIAL = 2**31 - 1
