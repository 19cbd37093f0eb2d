"""An agent behind a proxy that is slow, answers for the controller, or limits the size of a request."""

import zipfile

import pytest

from support.proxy import ANSWERS, Proxy
from support.shell import eventually

pytestmark = pytest.mark.slow

CHATTY = """
import os, sys, time, pathlib, isosweep
key, saved = sys.argv[1].partition("=")[2], pathlib.Path(os.environ["SWEEP_CHECKPOINT_DIR"], "step")
for step in range(10**6):
    isosweep.report({key: 1 / (1 + step)})
    print("x" * 2000)
    if step % 100 == 99:
        saved.write_text(str(step))
    if os.path.exists("stop"):
        break
    time.sleep(0.005)
"""


def test_no_answer_of_a_proxy_ends_an_agent_or_costs_an_attempt(shell):
    shell.env["WANDB_MODE"] = "disabled"
    (shell.folder / "hold").touch()
    with Proxy(shell.serve()) as proxy:
        proxy.fault = lambda *_: "404"  # as a gateway does until it knows of the controller
        agent = shell.start("agent", f"--url={proxy.url}")
        agent.wait_for("Check the URL")
        proxy.fault = lambda *_: None
        launch = shell.start("launch", shell.toy_sweep({"lr": {"value": 0.01}, "twice": {"values": [1, 2]}}))
        eventually((shell.folder / "held").exists)
        for answer in ANSWERS:
            proxy.fault, before = (lambda *_, answer=answer: answer), proxy.refused
            eventually(lambda before=before: proxy.refused > before or agent.process.poll() is not None)
        proxy.fault = lambda *_: None
        (shell.folder / "hold").unlink()
        assert agent.process.poll() is None, agent.output
        launch.wait()
    disturbed, undisturbed = shell.json("trials")
    assert (disturbed["attempts"], disturbed["value"]) == (1, undisturbed["value"])


def test_a_limit_on_bodies_is_named_and_the_checkpoint_is_not_sent_again(shell):
    shell.env["WANDB_MODE"] = "disabled"
    with Proxy(shell.serve()) as proxy:
        proxy.body_limit = 10_000
        shell.start("agent", f"--url={proxy.url}")
        output = shell.run("launch", shell.toy_sweep(training={"validations": 1}), "--run-cap=1").stdout
    assert "limits the size of a request's body (status 413)" in output and "checkpoint_url" in output
    assert (shell.json("best")["attempts"], proxy.refused) == (1, 1)


def test_an_upload_that_a_proxy_refuses_for_a_while_arrives(shell):
    shell.env["WANDB_MODE"] = "disabled"
    with Proxy(shell.serve()) as proxy:
        proxy.fault = lambda method, path: "429" if "/checkpoint" in path and proxy.refused < 2 else None
        shell.start("agent", f"--url={proxy.url}")
        shell.run("launch", shell.toy_sweep(training={"validations": 1}), "--run-cap=1")
    assert "of update 6" in shell.run("best", "--checkpoint=best.ckpt").stderr


@pytest.mark.parametrize("key", ["loss", pytest.param("another key", marks=pytest.mark.long)])
def test_a_script_that_logs_faster_than_the_link_gets_its_checkpoints_through(shell, key):
    shell.env["WANDB_MODE"] = "disabled"
    arrived = set()

    def has_three():
        arrived.update(file.name for file in shell.home.glob("checkpoints/*/*.ckpt"))
        return len(arrived) >= 3

    with Proxy(shell.serve(), delay=0.15) as proxy:
        shell.start("agent", f"--url={proxy.url}").wait_for("is ready")
        launch = shell.start("launch", shell.program_sweep("s", shell.script("chatty.py", CHATTY), {"key": [key]}))
        eventually(has_three, 45)  # the first 256 reports alone would take longer, if they went one by one
        (shell.folder / "stop").touch()
        launch.wait(0 if key == "loss" else 1)  # A sweep with no value fails.
    if key == "loss":
        shell.run("best", "--checkpoint=best.zip")
        assert int(zipfile.ZipFile(shell.folder / "best.zip").read("step")) >= 299
