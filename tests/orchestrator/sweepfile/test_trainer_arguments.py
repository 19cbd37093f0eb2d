import pytest

from isosweep.errors import InputError
from isosweep.sweepfile.loader import load
from isosweep.trial.recipe.trainer import build_callbacks
from support.sweep_files import RECIPE_FILE


def loaded(tmp_path, trainer):
    (tmp_path / "s.yaml").write_text(f"{RECIPE_FILE}  trainer: {trainer}\n")
    return load(tmp_path / "s.yaml").sweep


@pytest.mark.parametrize(
    "trainer, message",
    [
        ("{max_epochs: 3}", r"s.yaml:14: training.trainer.max_epochs: the sweep sets this. Set training.budget"),
        ("{gradient_clip: 1}", "Did you mean 'gradient_clip_val'"),
        ("{callbacks: [pytorch_lightning.callbacks.Timer]}", "Begin this with lightning.pytorch"),
        ("{callbacks: [Nothing]}", "Nothing cannot be made"),
        ("{callbacks: {class_path: EarlyStopping}}", "missing a required argument: 'monitor'"),
        ("{callbacks: [fractions.Fraction]}", "must be a lightning.pytorch.Callback"),
    ],
)
def test_a_mistake_is_named(tmp_path, trainer, message):
    with pytest.raises(InputError, match=message):
        build_callbacks(loaded(tmp_path, trainer).training.trainer)


def test_the_users_own_callbacks_count_as_the_sweeps_code(tmp_path):
    assert loaded(tmp_path, "{callbacks: [Timer, my.hooks.Unfreeze]}").modules == ["mine", "my.hooks"]
