"""Says what the dashboard needs of the place that it reads. `operations/live_source.py` provides it."""

from typing import Protocol

from isosweep.client.operator_client import OperatorClient
from isosweep.protocol.operator_api import AgentRecord
from isosweep.protocol.records import SweepState
from isosweep.storage.database import Database
from isosweep.storage.results import Results


class Source(Protocol):
    """Reads a database or a controller. Each method raises `SweepError` while that cannot be reached."""

    def results(self) -> OperatorClient | Results:
        """Return the reader of sweeps. Raises `NoSweepsError` if there is no database yet."""

    def sweep_states(self) -> dict[str, SweepState]:
        """Return the state of each sweep by its name, the oldest first. This must be quick."""

    def agents(self) -> list[AgentRecord] | None:
        """Return the controller's agents, or None if no controller is running."""

    def database(self) -> Database | None:
        """Return the database, or None if the sweeps are read through a controller."""
