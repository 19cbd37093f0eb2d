"""What a launch says of a program's way to train."""

import pytest

from isosweep.code.checks import code_warnings
from support.folders import write
from support.service import sweep

LIGHTNING = "import lightning as L\nL.Trainer().fit(model)"
HUGGING_FACE = "from trl import SFTTrainer\nSFTTrainer(model).train()"
LOOP = "import torch\nloss.backward()"
ACCELERATE = '"""Trains without a Trainer."""\nimport accelerate, transformers\naccelerator.backward(loss)'
FABRIC = "from lightning import Fabric\nclass Trainer:\n    def fit(self): self.fabric.backward(loss)\nTrainer().fit()"


def warnings_of(project, script, **keys):
    write(project, {"train.py": f"import argparse\n{script}"})
    return " ".join(code_warnings(sweep(**{"recipe": None, "program": "train.py", "training": {}} | keys)))


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (LIGHTNING, "Lightning's Trainer"),
        (HUGGING_FACE, "gradient_accumulation_steps"),
        (LOOP, "a loop of its own"),
        (ACCELERATE, "a loop of its own"),
        (FABRIC, "a loop of its own"),
    ],
)
def test_the_key_is_suggested_in_the_frameworks_own_terms(project, script, words):
    suggestion = warnings_of(project, script)
    assert words in suggestion and "replace_trainer: true" in suggestion
    assert ("resumes" in suggestion) == (script in (LIGHTNING, HUGGING_FACE))
    assert warnings_of(project, script, training={"replace_trainer": False}) == ""


@pytest.mark.parametrize(
    ("script", "resumes"),
    [
        (LIGHTNING, True),
        (HUGGING_FACE, True),
        ("import a_library\na_library.train()", True),
        (LOOP, False),
        ("import isobatch\nisobatch.fit_to_memory(model)", False),
        (LOOP + "\nfolder = os.environ['SWEEP_CHECKPOINT_DIR']", True),
    ],
)
def test_the_key_does_not_make_a_plain_loop_resume(project, script, resumes):
    warnings = warnings_of(project, script, method="freeze_thaw", training={"replace_trainer": True})
    assert ("cannot resume" not in warnings) == resumes
