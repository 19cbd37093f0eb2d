"""A shipped function still loads after modules of ours have moved."""

import pickle
import sys
from types import ModuleType

import cloudpickle
import pytest

import isobatch
from isosweep.script import pickled_function

SOURCE = """
import isobatch

def train(trainer):
    return ExactResume, trainer.stats, isobatch.solve
"""


def test_a_function_that_names_modules_of_an_earlier_release_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with monkeypatch.context() as patch:
        for name in ("isobatch.resume", "isobatch.stats"):
            patch.setitem(sys.modules, name, ModuleType(name))
        released_class = type("ExactResume", (), {"__module__": "isobatch.resume"})
        sys.modules["isobatch.resume"].ExactResume = released_class
        script = {"__name__": "__main__", "ExactResume": released_class}
        exec(SOURCE, script)
        stored = cloudpickle.dumps(script["train"])
    assert b"isobatch.resume" in stored and b"isobatch.stats" in stored
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(stored)

    (tmp_path / "function.pkl").write_bytes(stored)
    train = pickled_function.load(str(tmp_path / "function.py"))
    trainer = ModuleType("trainer")
    trainer.stats = "its stats"
    assert train(trainer) == (isobatch.ExactResume, "its stats", isobatch.solve)
