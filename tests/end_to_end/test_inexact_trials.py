"""Tests what a sweep does with a trial whose batch fits only if it is cut in a way that changes its result."""

import pytest

from support.shell import eventually

pytestmark = pytest.mark.slow

WITH_BATCH_NORM = {"batch_norm": {"value": True}, "lr": {"value": 0.001}, "notional_batch": {"value": 128}}
SMALL = "--memory-limit=200KiB"
SCRIPT = """
import isobatch
from toy import build

module, (train, _) = build({"batch_norm": True, "lr": 0.001, "notional_batch": 128})
isobatch.Trainer(require_exact=False, max_steps=1, logger=False, enable_checkpointing=False).fit(module, train)
"""


def test_it_goes_to_a_larger_agent_and_failing_that_is_refused_or_marked(shell):
    shell.env["WANDB_MODE"] = "disabled"
    shell.serve()
    shell.start("agent", "--name=small", SMALL).wait_for("is ready")

    (refused,) = shell.ended(shell.toy_sweep(WITH_BATCH_NORM), status=1)
    assert (refused["state"], refused["attempts"]) == ("failed", 1)
    assert "batch_norm_group" in refused["error"] and "require_exact" in refused["error"]

    (trial,) = shell.ended(shell.toy_sweep(WITH_BATCH_NORM, {"require_exact": False}))
    assert (trial["state"], trial["mode"], trial["split_invariant"]) == ("complete", "step", False)
    assert "depends on the machine" in shell.run("best").stdout
    assert "batch_norm_group" in shell.run("logs", 0).stdout
    shell.run("report", "--output=report.html")
    assert "depends on the machine" in (shell.folder / "report.html").read_text()

    script = shell.script("own_choice.py", SCRIPT)
    (chosen,) = shell.ended(shell.program_sweep("own", script, {"copy": [0]}, metric=None))
    assert (chosen["state"], chosen["split_invariant"]) == ("complete", False)

    (grouped,) = shell.ended(shell.toy_sweep(WITH_BATCH_NORM, {"batch_norm_group": 8}))
    assert (grouped["mode"], grouped["split_invariant"]) == ("step", True)

    # The large agent is kept busy with a sweep of its own, so that the small one is sure to try first.
    signs = shell.folder / "signs"
    signs.mkdir()
    (signs / "hold").touch()
    shell.start("agent", "--name=large", "--memory-limit=1GiB", env={"TOY_SIGNS": str(signs)}).wait_for("is ready")
    shell.run("launch", shell.toy_sweep({"lr": {"values": [1e-3, 2e-3, 3e-3]}}, name="busy"), "--detach")
    eventually((signs / "held").exists)
    shell.run("launch", shell.toy_sweep(WITH_BATCH_NORM, name="offered"), "--detach")
    eventually(lambda: any(each["error"] for each in shell.json("trials", "offered")))
    (signs / "hold").unlink()
    eventually(lambda: shell.json("status", "offered")["state"] == "finished")
    (exact,) = shell.json("trials", "offered")
    assert (exact["agent"], exact["attempts"], exact["mode"], exact["split_invariant"]) == ("large", 2, "whole", True)
    assert exact["value"] != pytest.approx(trial["value"], rel=1e-3)
