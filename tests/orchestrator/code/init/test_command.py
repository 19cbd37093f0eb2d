import shlex
from pathlib import Path

import pytest

from isosweep.errors import InputError
from isosweep.sweepfile.loader import load
from support.commands import Commands
from support.drafts import FLAGS, Drafted

LOOP = FLAGS + "loss.backward()\nprint('val loss', loss)\n"


@pytest.fixture
def sweep(project):
    Path("train.py").write_text(LOOP)
    return Commands(project.parent / "state")


def test_it_says_what_it_found_and_what_to_run(sweep):
    text = sweep.text("init", "train.py", "-o", "my sweep.yaml", "--", "--lr", "0.5", "-o", "x")

    assert "Trains with: its own loop" in text
    assert "Metric: minimize val_loss, printed at train.py:8" in text
    assert "Parameter lr: the learning rate, 0.5 in your arguments" in text
    assert text.endswith("sweep launch 'my sweep.yaml' --agents 1\n")
    assert load(Path("my sweep.yaml")).sweep.command[3:] == ["--lr", "0.5", "-o", "x", "${args}"]


@pytest.mark.parametrize(
    ("arguments", "file"), [([], "sweep.yaml"), (["a.yml"], "a.yml"), (["-o", "b.yaml"], "b.yaml")]
)
def test_without_a_script_it_writes_the_starter_file(sweep, arguments, file):
    sweep.run("init", *arguments)
    assert load(Path(file)).sweep.recipe == "hubert"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.py", "-o", "train.py"], "train.py already exists, and was left as it is"),
        (["train.py", "-o", "absent/a.yaml"], "Give a path in a folder that exists"),
        (["absent.py"], "Cannot read absent.py"),
        (["broken.py"], "broken.py is not valid Python"),
        (["run.sh"], "run.sh is not a Python script"),
        (["train", "--", "--lr=1"], "train is not a Python script"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(sweep, arguments, message):
    Path("broken.py").write_text("def f(:")
    with pytest.raises(InputError, match=message):
        sweep.run("init", *arguments)
    assert sorted(path.name for path in Path().iterdir()) == ["broken.py", "train.py"]
    assert Path("train.py").read_text() == LOOP


def test_none_of_the_users_code_runs(project):
    trap = "open('ran', 'w')\n"
    Drafted(trap + "import helper.inner\n" + FLAGS, files={"helper/__init__.py": trap, "helper/inner.py": trap})
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("code", "method", "replaces_trainer"),
    [
        ("import pytorch_lightning as pl\npl.Trainer()", "freeze_thaw", True),
        ("from transformers import Trainer\nTrainer()", "freeze_thaw", True),
        ("loss.backward()", "bayes", True),
        ("loss.backward()\nos.environ['SWEEP_CHECKPOINT_DIR']", "freeze_thaw", True),
        ("", "bayes", False),
    ],
)
def test_the_method_suits_the_framework(project, code, method, replaces_trainer):
    sweep = Drafted(f"{FLAGS}{code}\nprint('val loss', loss)").sweep
    assert (sweep.method, sweep.training.replace_trainer, sweep.run_cap) == (method, replaces_trainer, 20)


@pytest.mark.parametrize(
    "text", ["a: b # c", 'it\'s "so" \\', "yes", "1e3", "[x], {y}", "a\nrun_cap: 1", "é\u2028😀\x85", "*a"]
)
def test_users_text_stays_text(project, text):
    script = f"{FLAGS}import wandb\nwandb.log({{{'val loss ' + text!r}: 1, {'train loss ' + text!r}: 2}})"
    drafted = Drafted(script, shlex.join(["--note", text]), name=f"{text}.py")

    assert drafted.sweep.program == f"{text}.py"
    assert drafted.arguments == ["--note", text, "${args}"]
    assert drafted.sweep.metric.name == f"val loss {text}"
    assert drafted.sweep.run_cap == 20


@pytest.mark.parametrize(
    "code", ["a = b\nb = a", "a = 9 ** 9 ** 9", "a = 'x' * 10 ** 12", "a = 1 / 0", "from train import a"]
)
def test_a_default_that_cannot_be_worked_out_is_unknown(project, code):
    assert "lr has no default" in Drafted(code + FLAGS.replace("0.1", "a")).todo
