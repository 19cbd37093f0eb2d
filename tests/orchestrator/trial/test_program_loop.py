"""What a trial makes of a program's own loop: its updates, its audits, its lack of memory, and the advice it gets."""

import shutil
import sys
from dataclasses import replace
from itertools import count

import pytest

from isosweep.checkpoints.saved import Saved
from isosweep.protocol.agent_api import Progress, Report
from isosweep.trial.messages import Resources, TrialEnded
from isosweep.trial.program import runner as program_runner
from support.trial import PROGRAM, FakeChannel, make_job


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("isosweep.trial.program.checkpoint_dir._IDLE_FACTOR", 0)  # A slow scan would put off the next.
    monkeypatch.chdir(tmp_path)
    attempts = count(1)

    def run(script, after=None, training=(), **fields):
        """Run an attempt, which goes on from the checkpoint `after`. With `-u` it starts cold."""
        attempt = next(attempts)
        folder = tmp_path / f"attempt{attempt}"
        (folder / "work").mkdir(parents=True)
        (tmp_path / "train.py").write_text(script)
        keys = {"command": [sys.executable, "-u", "train.py"], "training": {"replace_trainer": True, **dict(training)}}
        if after is not None:
            file = shutil.copy(after.file, folder / "start.zip")
            fields |= {"resume_from": file, "resumed_number": after.updates, "audit_mark": after.audit_mark}
        channel = FakeChannel()
        program_runner.run(replace(make_job(folder, PROGRAM, "last", attempt, **keys), **fields), channel)
        channel.outcome = channel.sent(TrialEnded)[0].outcome
        return channel

    return run


CALLS = """
import os, pathlib, signal, isosweep
from isosweep.script.connection import call_trial

def save():
    pathlib.Path(os.environ["SWEEP_CHECKPOINT_DIR"], "last").write_bytes(os.urandom(8))
    call_trial("loop_updates", count=1)

def cut(pid=1):
    call_trial("loop_audited", pid=pid, unaudited={"Net": {}})

def audit(pid=1):
    call_trial("loop_audited", pid=pid, unaudited={})

def fail():
    call_trial("loop_audit_failed", failed_modes=["layers"], cause="it differs", to_start=False)

def die():
    os.kill(os.getpid(), signal.SIGKILL)

for file in pathlib.Path(os.environ["SWEEP_CHECKPOINT_DIR"]).iterdir():
    file.read_bytes()
inherited = call_trial("loop_started", pid=1)["unaudited"]
"""
"""It makes the calls that `script.plain.program_hook` would, in the order that a test adds."""


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        ("cut(); save(); fail()", 0),
        ("save(); cut(); save(); fail()", 1),
        ("cut(); save(); audit(); cut(); save(); fail()", 1),
        ("cut(); cut(2); save(); audit(); save(); fail()", 0),
        ("cut(); cut(2); save(); audit(); audit(2); cut(2); save(); fail()", 1),
    ],
)
def test_a_failed_audit_keeps_only_the_saves_that_every_ranks_audits_have_covered(run, steps, kept):
    channel = run(CALLS + steps)
    mark = channel.outcome.rollback.audit_mark
    assert len(channel.sent(Saved)) == steps.count("save")
    assert sum(saved.updates <= mark.checkpoint for saved in channel.sent(Saved)) == kept


@pytest.mark.parametrize(("steps", "is_kept"), [("fail()", False), ("audit(); cut(); fail()", True)])
def test_a_save_that_no_audit_covered_stays_in_doubt_in_the_next_attempt_until_one_does(run, steps, is_kept):
    (saved,) = run(CALLS + "cut(); save(); die()").sent(Saved)
    outcome = run(f"{CALLS}assert 'Net' in inherited; {steps}", after=saved).outcome
    assert (saved.updates <= outcome.rollback.audit_mark.checkpoint) is is_kept


def test_a_rank_that_runs_out_of_memory_moves_the_trial_whatever_its_launcher_raises(run):
    rank = "class OutOfMemoryError(Exception): pass\\nraise OutOfMemoryError"
    script = f"import subprocess, sys; subprocess.run([sys.executable, '-c', '{rank}'], check=True)"
    assert run(script).outcome.cause == "too_big"


@pytest.mark.parametrize(
    ("framework", "advice"),
    [
        ("lightning", "self.log"),
        ("huggingface", "eval_strategy"),
        ("loop", "in the training loop"),
        (None, "PYTHONPATH"),
    ],
)
def test_the_advice_is_for_the_framework_and_without_one_the_trial_says_so(run, caplog, framework, advice):
    script = f"from isosweep.script import frameworks; frameworks.report({framework!r})" if framework else ""
    text = run(script).outcome.instead_of_value
    assert advice in text and ("self.log" in text) is (framework == "lightning")
    assert ("nothing to act on" in caplog.text) is (framework is None)


LOOP = """
import os, pathlib, signal, sys, torch, isosweep
assert "isobatch" not in sys.modules

class Drift(torch.nn.Module):
    # No guard sees this begin, so wrong updates are applied until the next audit.
    def forward(self, x):
        return x * (1 + 0.02 * len(x) * (update >= DRIFT_FROM))

model = torch.nn.Sequential(torch.nn.Linear(4, 8), Drift(), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizers = [torch.optim.SGD(layer.parameters(), 0.05) for layer in (model[0], model[3])][:OPTIMIZERS]
x = torch.randn(24, 4)
file, start = pathlib.Path(os.environ["SWEEP_CHECKPOINT_DIR"], "last.pt"), 0
if file.exists():
    weights, start = torch.load(file)
    model.load_state_dict(weights)
for update in range(start, 16):
    try:
        loss = (model(x) - x[:, :1]).square().mean()
        loss.backward()
    except RuntimeError:
        continue
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
    if update % 4 == 3:
        isosweep.report(loss=loss)
        torch.save((model.state_dict(), update + 1), file)
    if update == DIE_AT and not start:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def loop(drift_from=99, die_at=99, optimizers=1):
    return f"DRIFT_FROM, DIE_AT, OPTIMIZERS = {drift_from}, {die_at}, {optimizers}{LOOP}"


CUT = {"max_micro_batch": 5}


@pytest.mark.slow
def test_each_optimizers_step_is_an_update_and_the_count_goes_on_from_the_save(run):
    first = run(loop(die_at=9, optimizers=2), training=CUT)
    assert [report.updates for report in first.sent(Report)] == [8, 16]
    plan = [each for each in first.sent(Progress) if each.plan][-1]
    assert (plan.micro_batch, plan.accumulation_steps, plan.split_invariant) == (5, 5, True)
    second = run(loop(optimizers=2), after=first.sent(Saved)[-1])
    assert [report.updates for report in second.sent(Report)] == [24, 32] and second.outcome.updates == 32


@pytest.mark.slow
def test_a_late_audit_takes_the_loop_back_also_from_an_agent_on_which_it_fits(run):
    first = run(loop(drift_from=5, die_at=9), training=CUT)
    doubtful = first.sent(Saved)[-1]
    assert doubtful.audit_mark.checkpoint < doubtful.updates and (doubtful.progress or doubtful.updates) == 8

    rollback = run(loop(drift_from=5), after=doubtful).outcome.rollback
    assert rollback.audit_mark.checkpoint < doubtful.updates
    again = run(loop(drift_from=5), training=CUT, failed_modes=tuple(rollback.failed_modes))
    whole = run(loop(drift_from=5), training={"replace_trainer": True, "split": "never"})
    assert again.outcome.value == pytest.approx(whole.outcome.value, rel=1e-5)


@pytest.mark.long
def test_a_call_that_does_not_fit_moves_the_trial_even_if_the_loop_skips_it(run):
    outcome = run(loop(), resources=Resources(memory_limit=300)).outcome
    assert (outcome.state, outcome.cause) == ("failed", "too_big")


@pytest.mark.long
def test_fewer_ranks_than_the_sweep_has_devices_are_refused(run):
    script = """
import torch
from lightning.fabric import Fabric
model = torch.nn.Linear(1, 1)
model, optimizer = Fabric(devices="auto").setup(model, torch.optim.SGD(model.parameters()))
optimizer.step()
"""
    assert "as with Fabric(devices=2)" in run(script, training={"devices": 2}).outcome.error


@pytest.mark.long
def test_fit_to_memory_takes_the_stricter_limit_in_a_sweep_without_the_key(run):
    script = """
import isobatch, torch
for rows in (12, 3):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
    isobatch.fit_to_memory(model, max_micro_batch=rows)(torch.ones(24, 2)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
"""
    channel = run(script, training={"replace_trainer": False, "max_micro_batch": 6})
    assert [each.micro_batch for each in channel.sent(Progress) if each.plan] == [6, 3]


@pytest.mark.slow
def test_a_lightning_programs_own_calls_draw_as_torch_does_until_it_has_a_loop_of_its_own(run):
    script = """
import lightning, torch, isosweep

def draws_as_torch_does(net):
    torch.manual_seed(0)
    expected = net[1].forward(net[0].forward(x))
    torch.manual_seed(0)
    return torch.equal(net(x), expected)

class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

x = torch.ones(24, 4)
module = Module(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()))
assert draws_as_torch_does(module.net)
lightning.Trainer(max_steps=2, logger=False, enable_checkpointing=False).fit(module, torch.utils.data.DataLoader(x, 12))
assert draws_as_torch_does(module.net)
module.configure_optimizers()
assert not draws_as_torch_does(module.net)
isosweep.report(1)
"""
    outcome = run(script, training=CUT).outcome
    assert (outcome.state, outcome.updates) == ("complete", 2), outcome.error
