"""`sweep pause`, `resume`, `stop`, `cancel`, `retry`, `extend` and `enqueue`."""

from isosweep.cli import output
from isosweep.cli.sources import local_database, running_controller
from isosweep.home import Home
from isosweep.protocol.operators import Action, Done, Instruction
from isosweep.protocol.records import OPEN_STATES
from isosweep.shelf import Shelf


def run(action: Action, instruction: Instruction, database: str | None) -> None:
    home = Home.load()
    client = running_controller(home, database)
    done = client.steer(action, instruction) if client else _without_controller(home, database, action, instruction)
    for line in done.lines:
        output.say(line)
    for holdings in done.untidy:
        Shelf(holdings).tidy()
    if client is None and done.status.state in OPEN_STATES and action != "pause":
        output.say(
            "No controller is running. To go on, run the sweep's `sweep launch` command again, or `sweep serve`."
        )


def _without_controller(home: Home, database: str | None, action: Action, instruction: Instruction) -> Done:
    from isosweep.controller.controller import opened
    from isosweep.controller.steering import steer

    with opened(local_database(home, database), home.home, home.lease_seconds) as controller:
        return steer(controller, action, instruction)
