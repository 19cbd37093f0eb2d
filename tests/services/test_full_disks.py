"""With no room for a trial's weights, the command fails and keeps what there was. With room, it then finishes."""

import os
import zipfile

import pytest

from support.disks import filled, resize, small_disk
from support.results import load_weights
from support.shell import eventually

pytestmark = [pytest.mark.service, pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small disk")]

SAVING = """
import os, pathlib, time, isosweep
weights = pathlib.Path(os.environ["SWEEP_CHECKPOINT_DIR"], "weights")
start = int(weights.read_bytes()[:1]) if weights.exists() else 0
print(start, file=open("starts.txt", "a"), flush=True)
for epoch in range(start + 1, 3):
    isosweep.report(loss=1 / epoch)
    weights.write_bytes(b"%d" % epoch + os.urandom(epoch**3 * 2**20))
    while epoch == 1 and not os.path.exists("is stored"):
        time.sleep(0.02)
"""


@pytest.fixture
def saving(shell):
    shell.env |= {"WANDB_MODE": "disabled", "SWEEP_LEASE_SECONDS": "6"}
    return shell.program_sweep("saving", shell.script("saving.py", SAVING), {"x": [1]})


def test_the_controllers_disk(shell, saving):
    """It keeps 64 MiB free for its database, so there is room for the first checkpoint and not for the second."""
    with small_disk(shell.folder / "state", "70m") as disk:
        agent = shell.start(
            "agent", "--exit-when-done", env={"SWEEP_HOME": str(shell.folder / "agent")} | remote(shell)
        )
        launch = shell.start("launch", saving)
        (first,) = eventually(lambda: list(disk.glob("checkpoints/*/*.ckpt")))
        (shell.folder / "is stored").touch()
        assert "Free some space there. Once that is mended, run the same `sweep launch`" in launch.wait(status=1)
        assert first.exists() and [trial["state"] for trial in shell.json("trials")] == ["queued"]

        resize(disk, "100m")
        assert "Continuing sweep saving" in shell.run("launch", saving).stdout
        agent.wait()
        shell.run("best", "--checkpoint=best.zip")
    assert zipfile.ZipFile(shell.folder / "best.zip").read("weights")[:1] == b"2"
    assert (shell.folder / "starts.txt").read_text().split() == ["0", "1"]


def remote(shell):
    """Start a controller, and return the variables with which an agent reaches it."""
    return {"SWEEP_URL": shell.serve(), "SWEEP_TOKEN": (shell.home / "agent.token").read_text()}


def test_the_folder_of_sweep_train(shell, saving):
    (shell.folder / "is stored").touch()
    with small_disk(shell.folder / "out", "14m") as disk:
        failed = shell.run("train", saving, "--output=out/run", status=1)
        assert "No space left on device. The run keeps the checkpoints that it had" in failed.stderr
        assert not (disk / "run/final").exists()
        resize(disk, "100m")
        assert shell.json("train", saving, "--output=out/run")["value"] == 0.5
        assert (disk / "run/final/weights").read_bytes()[:1] == b"2"


def test_the_only_agents_disk_as_a_recipe_saves_its_best_weights(shell):
    shell.env["WANDB_MODE"] = "disabled"
    file = shell.toy_sweep({"lr": {"value": 0.01}}, metric={"name": "val_loss", "summary": "best"})
    (shell.folder / "hold").touch()
    with small_disk(shell.folder / "agent") as disk:
        shell.start("agent", env={"SWEEP_HOME": str(disk)} | remote(shell))
        launch = shell.start("launch", file)
        eventually((shell.folder / "held").exists)
        eventually(lambda: list(shell.home.glob("checkpoints/*/*.ckpt")) and not list(disk.rglob("*.ckpt")))
        with filled(disk):
            (shell.folder / "hold").unlink()
            assert "No space left on device" in launch.wait(status=1)
        (trial,) = shell.ended(file)
    assert (trial["state"], trial["attempts"], trial["exact_resume"]) == ("complete", 2, True)
    shell.run("best", "--checkpoint=best.ckpt")
    assert load_weights(shell.folder / "best.ckpt")["global_step"] == 6
