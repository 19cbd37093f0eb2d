"""Holds `sweep sync`."""

from isosweep.cli.options import DatabaseUrl, SweepName
from isosweep.cli.output import print_line


def sync(sweep: SweepName = None, database: DatabaseUrl = None) -> None:
    """Deliver to W&B whatever it lacks of a sweep, even one that ran wholly offline."""
    from isosweep.operations.sync import sync_sweep

    sync_sweep(sweep, database, report=print_line)
