"""`sweep agents` and `sweep logs`."""

import re
import sys
import time
from contextlib import suppress

from isobatch.units import format_bytes
from isosweep.cli import output, sources
from isosweep.client.connection import Unreachable
from isosweep.client.operator_client import OperatorClient
from isosweep.protocol.operator_api import AgentRecord
from isosweep.settings import Settings
from isosweep.storage.database import Unavailable

_FOLLOW_SECONDS = 0.5


def agents(as_json: bool) -> None:
    client = OperatorClient(Settings.load())
    is_running = client.is_named or client.has_local_controller()
    records = client.agents() if is_running else []
    if as_json:
        output.print_json([record.model_dump(mode="json") for record in records])
    elif not records:
        output.say("No agent is attached." if is_running else "No controller is running, so no agent is attached.")
    else:
        rows = (
            [
                a.name,
                a.state,
                " ".join(a.trials) or None,
                *_devices(a),
                format_bytes(a.memory),
                f"{a.silent_seconds:.0f} s",
            ]
            for a in records
        )
        headings = ["agent", "state", "trials", "devices", "memory in use", "busy", "per trial", "silent for"]
        output.console.print(output.table(headings, rows))
        for record in records:
            for problem in record.problems:
                output.say(f"{record.name} takes no trial of {problem}")


def _devices(agent: AgentRecord) -> list[str]:
    """Three cells, with a line for each device."""
    lines = [
        (
            each.device,
            f"{'?' if each.used is None else format_bytes(each.used)} of {format_bytes(each.total)}",
            "-" if each.utilisation is None else f"{each.utilisation}%",
        )
        for each in agent.usage
    ]
    return ["\n".join(column) for column in zip(*lines or [(agent.devices, "-", "-")], strict=True)]


def logs(trial: int, sweep: str | None, follow: bool, database: str | None) -> None:
    source = sources.results(database)
    name = source.status(sweep).name
    piece = source.log(name, trial, 1, 0)
    if not piece.text and not follow:
        output.note(f"Trial {trial} of {name} has no output yet.")
    while piece.text or (follow and not piece.trial_has_ended):
        sys.stdout.write(output.plain(_without_controls(piece.text)))
        sys.stdout.flush()
        if not piece.text:
            time.sleep(_FOLLOW_SECONDS)
        piece.text = ""
        with suppress(*(Unreachable, Unavailable) * follow):
            piece = source.log(name, trial, piece.attempt, piece.offset)


def _without_controls(text: str) -> str:
    """Colours go, and a progress bar keeps only its last state."""
    return re.sub(r"(?m)^[^\n]*\r(?=[^\n])|\r|\x1b\[[0-9;?]*[A-Za-z]", "", text)
