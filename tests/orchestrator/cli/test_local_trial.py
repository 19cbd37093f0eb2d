"""What a trial that runs with no controller prints of its progress."""

import pytest

from isosweep.cli.local_trial import Follower
from isosweep.protocol.agent_api import Progress
from isosweep.trial.messages import Job, Resources
from support.service import sweep


@pytest.mark.parametrize(("recipe", "program", "printed"), [("toy:build", None, "a plan\n"), (None, "train.py", "")])
def test_the_plan_is_printed_unless_a_program_prints_it_itself(tmp_path, capsys, recipe, program, printed):
    spec = sweep().model_copy(update={"recipe": recipe, "program": program})
    follower = Follower(Job("train", spec, 0, {}, Resources(), tmp_path))
    follower.on_message(Progress(plan="a plan"), trial=None)
    assert (capsys.readouterr().err, follower.plan) == (printed, "a plan")


def test_a_note_is_printed_once(tmp_path, capsys):
    follower = Follower(Job("train", sweep(), 0, {}, Resources(), tmp_path))
    for note in ("W&B is offline.", "another", "W&B is offline."):
        follower.on_message(Progress(note=note), trial=None)
    assert capsys.readouterr().err == "W&B is offline.\nanother\n"
