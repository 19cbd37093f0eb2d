"""`sweep pause`, `resume`, `stop`, `cancel`, `retry`, `extend` and `enqueue`."""

import os

from isosweep.cli import output
from isosweep.cli.sources import local_database, running_controller
from isosweep.protocol.operator_api import Action, ActionRequest, ActionResult
from isosweep.protocol.records import OPEN_STATES
from isosweep.remote_checkpoints import UrlStore
from isosweep.settings import Settings


def steer(action: Action, instruction: ActionRequest, database: str | None) -> tuple[ActionResult, bool]:
    """What came of it, and whether a controller is running."""
    home = Settings.load()
    if (client := running_controller(home, database)) is not None:
        return client.steer(action, instruction), True
    return _without_controller(home, database, action, instruction), False


def run(action: Action, instruction: ActionRequest, database: str | None) -> None:
    done, has_controller = steer(action, instruction, database)
    for line in done.lines:
        output.say(line)
    if has_controller or not _has_original(Settings.load()):
        for holdings in done.untidy:
            UrlStore(holdings).tidy()
    if not has_controller and done.status.state in OPEN_STATES and action != "pause":
        output.say(
            "No controller is running. To go on, run the sweep's `sweep launch` command again, or `sweep serve`."
        )


def _without_controller(
    home: Settings, database: str | None, action: Action, instruction: ActionRequest
) -> ActionResult:
    from isosweep.controller import actions
    from isosweep.controller.controller import opened

    found = local_database(home, database)
    home.require_writable()
    with opened(found, home.home, home.lease_seconds, tells_wandb=not _has_original(home)) as controller:
        return actions.apply_action(controller, action, instruction)


def _has_original(home: Settings) -> bool:
    """Whether this is a copy of a state folder that still exists, and that owns the W&B sweeps and checkpoint URLs."""
    origin = home.copied_from()
    return origin is not None and os.access(origin, os.F_OK)
