"""Holds `sweep sync`."""

from isosweep.cli.options import DatabaseUrl, SweepName


def sync(sweep: SweepName = None, database: DatabaseUrl = None) -> None:
    """Deliver to W&B whatever it lacks of a sweep, even one that ran wholly offline."""
    from isosweep.cli import syncing

    syncing.sync(sweep, database)
