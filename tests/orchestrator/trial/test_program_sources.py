"""A metric that a program prints, or gives to TensorBoard."""

import sys
from dataclasses import replace

import pytest

from isosweep.protocol.agent_api import Progress, Report
from isosweep.trial.messages import TrialEnded
from isosweep.trial.program import runner
from support.trial import PROGRAM, FakeChannel, make_job

PYTHON = f"{sys.executable} -u train.py"
PRINTS = "for loss in (3, 1, 2):\n    print('loss:', loss)\n"
WRITER = "import isosweep\nfrom tensorboardX import SummaryWriter\nwriter = SummaryWriter('runs')\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()

    def run(script, shell=PYTHON, pattern=None, prune_at=None, metric="loss", **fields):
        """Return the reported values, the outcome and the channel."""
        (tmp_path / "train.py").write_text(script)
        job = make_job(tmp_path, PROGRAM, pattern=pattern, name=metric, command=["sh", "-c", shell])
        channel = FakeChannel(prune_at)
        runner.run(replace(job, **fields), channel)
        return [report.value for report in channel.sent(Report)], channel.sent(TrialEnded)[0].outcome, channel

    return run


@pytest.mark.parametrize(
    ("script", "shell"),
    [
        (PRINTS, PYTHON),
        (PRINTS, f"{PYTHON} > out.txt"),
        (PRINTS, f"{sys.executable} -I train.py"),
        ("import sys\nprint('loss:', sys.argv[1])", f"for loss in 3 1 2; do {PYTHON} $loss; done"),
        (PRINTS, f"RANK=1 {PYTHON}; {PYTHON}"),
        ("", "printf 'loss: 3\\nloss: 1\\n' >&2; printf 'loss: 2'; sleep 100 &"),
        ("import logging\nfor loss in (3, 1):\n    logging.warning('loss: %s', loss)\nprint(end='loss: 2')", PYTHON),
        (f"import isosweep\nisosweep.report(loss=0)\n{PRINTS}", PYTHON),
        (
            f"import subprocess, sys\nprint(subprocess.check_output([sys.executable, '-c', {PRINTS!r}], text=True))",
            PYTHON,
        ),
    ],
    ids=["python", "redirected", "isolated", "in turn", "two ranks", "shell", "logging", "also reported", "relayed"],
)
def test_each_printed_value_counts_once(run, script, shell):
    values, outcome, _ = run(script, shell, pattern=r"loss: (\S+)")
    assert (values, outcome.state, outcome.value) == ([3, 1, 2], "complete", 1)


def test_a_later_process_may_print_the_same_line(run):
    assert run("print('loss: 2')", f"{PYTHON}; {PYTHON}", pattern=r"loss: (\S+)")[0] == [2, 2]


def test_a_pruned_script_stops_at_its_print_and_its_output_is_kept(run, capfd):
    values, outcome, _ = run(PRINTS, pattern=r"loss: (\S+)", prune_at=1)
    assert (values, outcome.state) == ([3, 1], "pruned")
    assert capfd.readouterr().err == "loss: 3\nloss: 1\n"


def test_a_printed_nan_is_a_divergence(run):
    assert run("print('loss: 1.0\\nloss: nan')", pattern=r"loss: ([\d.]+)")[1].cause == "diverged"


def test_a_pattern_that_finds_nothing_is_named(run):
    assert "matches metric.pattern" in run(PRINTS, pattern=r"Loss=(\S+)")[1].instead_of_value


@pytest.mark.parametrize("module", ["tensorboardX", "torch.utils.tensorboard"])
def test_a_metric_that_goes_only_to_tensorboard_counts(run, module):
    script = WRITER.replace("tensorboardX", module) + (
        "writer.add_hparams({'x': 1}, {'loss': 0})\n"
        "for epoch, loss in enumerate((3, 1, 2)):\n"
        "    writer.add_scalar('loss', loss, epoch)\n"
        "    writer.add_scalars('acc', {'val': 10 * loss}, global_step=epoch)\n"
    )
    values, outcome, channel = run(script)
    assert (values, outcome.value, outcome.metrics) == ([3, 1, 2], 1, {"loss": 2, "acc/val": 20})
    curve = [message.curves for message in channel.sent(Progress) if message.curves][-1]["acc/val"]
    assert (curve.axis, curve.x, curve.y) == ("step", [0, 1, 2], [30, 10, 20])


TWO_WRITERS = WRITER + (
    "validation = SummaryWriter('runs/val')\n"
    "for loss in (3, 2):\n"
    "    writer.add_scalar('loss', loss / 10)\n"
    "    validation.add_scalar('loss', loss)\n"
)


def test_a_tag_of_two_writers_is_refused_with_the_name_to_use(run):
    outcome = run(TWO_WRITERS)[1]
    assert outcome.value is None and "`name: val/loss`" in outcome.instead_of_value


def test_a_writers_folder_tells_its_tag_from_anothers(run):
    values, outcome, _ = run(TWO_WRITERS, metric="val/loss")
    assert (values, outcome.metrics) == ([3, 2], {"loss": 0.2, "val/loss": 2})


@pytest.mark.parametrize(("is_synced", "value"), [(False, 2), (True, 1)])
def test_a_summary_that_the_script_sets_replaces_tensorboards_values(run, monkeypatch, is_synced, value):
    monkeypatch.setenv("WANDB_MODE", "offline")
    script = f"import wandb\nrun = wandb.init(sync_tensorboard={is_synced})\n{WRITER}"
    script += "for loss in (3, 1, 2):\n    writer.add_scalar('loss', loss)\nrun.summary['loss'] = 2\nrun.finish()"
    assert run(script)[1].value == value


@pytest.mark.parametrize("is_known", [False, True])
def test_the_scripts_own_reports_replace_tensorboards(run, is_known):
    script = WRITER + (
        "for loss in (6, 5):\n"
        "    writer.add_scalar('loss', 0.1)\n"
        "    writer.add_scalar('loss', 0.2)\n"
        "    isosweep.report(loss=loss)\n"
    )
    _, outcome, channel = run(script, logs_own_metric=is_known)
    provisional = [] if is_known else [(0, 0.1), (1, 0.2)]
    assert [(report.step, report.value) for report in channel.sent(Report)] == [*provisional, (0, 6), (1, 5)]
    assert any(message.logs_own_metric for message in channel.sent(Progress)) != is_known
    assert (outcome.value, outcome.updates) == (5, 2)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_the_controller_drops_the_replaced_reports_and_tells_later_trials(service):
    service.submit(recipe=None, program="train.py", training={})
    held = service.lease()
    for step in range(2):
        service.report(held.token, Report(step=step, value=0.1, updates=step))
    service.agent.progress(held.token, Progress(logs_own_metric=True))
    service.report(held.token, Report(step=0, value=6, updates=1))
    assert service.operator.sweep_history("s").trials[0].curve == [6]
    assert not held.logs_own_metric and service.restart().lease("b").logs_own_metric


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
@pytest.mark.parametrize("logs_own_metric", [False, True])
def test_tensorboards_values_prune_only_once_they_are_known_to_be_the_metric(service, logs_own_metric):
    service.submit(recipe=None, program="train.py", training={}, pruner={"name": "threshold", "upper": 1})
    first, second = service.lease("a"), service.lease("b")
    report = Report(step=0, value=9, updates=1, is_from_tensorboard=True)
    assert not service.report(second.token, report).prune
    service.agent.progress(first.token, Progress(logs_own_metric=logs_own_metric))
    service.complete(first)
    assert service.report(second.token, report.model_copy(update={"step": 1})).prune != logs_own_metric
