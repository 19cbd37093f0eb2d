"""A program whose own isobatch is older than the agent's."""

from types import SimpleNamespace

import pytest

import isobatch
from isosweep.script import trainer_patch


def test_a_released_isobatch_is_refused_with_the_advice_to_upgrade_it(monkeypatch):
    class Trainer:
        def __init__(self, max_epochs):
            pass

    monkeypatch.setattr(isobatch, "__all__", ["Trainer", "UsageError"])
    trainer_patch.patch(SimpleNamespace(Trainer=Trainer))
    with pytest.raises(isobatch.UsageError, match=r"is too old for this agent\. Upgrade it"):
        Trainer(max_epochs=1)
