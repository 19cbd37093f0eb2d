"""`sweep train --output` under torchrun and srun, against a run of one process that nothing disturbs."""

import pytest

from support.clusters import Slurm
from support.long_run import largest_difference, long_run_file, wait_until_held
from support.network import with_empty
from support.shell import eventually

pytestmark = pytest.mark.service


def torchrun(shell, machines, *arguments, ranks=(1, 1)):
    """Start `sweep train` on two machines, of which the first is the network's hub."""
    started = []
    for node, (prefix, interface) in enumerate(zip(machines, ("to1", "uplink"), strict=True)):
        place = [f"--node-rank={node}", f"--nproc-per-node={ranks[node]}", "--nnodes=2", "--master-addr=10.77.1.1"]
        words = [*prefix, "torchrun", *place, "-m", "isosweep", "train", *arguments]
        started.append(shell.start_command(*words, env={"GLOO_SOCKET_IFNAME": interface}))
    return started


def assert_same_weights(shell):
    undisturbed = shell.folder / "undisturbed"
    assert largest_difference(shell.folder / "run" / "final.ckpt", undisturbed / "final.ckpt") < 1e-5
    assert largest_difference(undisturbed / "checkpoints" / "update9.ckpt", undisturbed / "final.ckpt") > 1e-4


def test_a_run_on_two_machines_is_killed_and_finished_by_one_process(shell, network):
    file = long_run_file(shell)
    shell.run("train", file, "--output=undisturbed")
    (shell.folder / "hold").touch()
    started = torchrun(shell, [network.hub, network.machine()[1]], file, "--output=run")
    wait_until_held(shell, started[0], "run")
    for launcher in started:
        launcher.kill_all()
    assert "x 2 devices" in started[0].output and "validation" not in started[1].output

    (shell.folder / "hold").unlink()
    assert "Going on from update 3" in shell.run("train", file, "--output=run", "--memory-limit=64KiB").stderr
    assert_same_weights(shell)


@pytest.mark.long
def test_unequal_machines_that_share_no_folder_go_on_from_rank_zeros_checkpoint(shell, network):
    file = long_run_file(shell)
    shell.run("train", file, "--output=undisturbed")
    (shell.folder / "hold").touch()
    alone = shell.start("train", file, "--output=run")
    wait_until_held(shell, alone, "run")
    alone.kill_all()
    (shell.folder / "hold").unlink()

    elsewhere = [*network.machine()[1], *with_empty(shell.folder / "run"), "env", f"--chdir={shell.folder}"]
    first, second = torchrun(shell, [network.hub, elsewhere], file, "--output=run", ranks=(1, 2))
    assert "Going on from update 3" in first.wait() and "x 3 devices" in first.output
    second.wait()
    assert_same_weights(shell)


@pytest.mark.long
def test_a_script_on_two_machines_is_killed_and_goes_on_to_the_same_value(shell, network):
    script = (shell.folder / "with_trainer.py").read_text()
    shell.script("placed.py", script.replace("devices=devices", "num_nodes=devices, strategy='ddp'"))
    file = shell.program_sweep("placed", "placed.py", {"devices": [2]}, metric={"name": "val_loss"})
    undisturbed = shell.json("train", file, "--program=with_trainer.py", "--set=devices=1")
    machines = [network.hub, network.machine()[1]]
    (shell.folder / "wait").touch()
    started = torchrun(shell, machines, file, "--output=run")
    eventually(lambda: list(shell.folder.glob("run/checkpoints/*.zip")) or started[0].process.poll(), 180)
    for launcher in started:
        launcher.kill_all()
    (shell.folder / "wait").unlink()
    first, second = torchrun(shell, machines, file, "--output=run")
    assert "Going on from its saved folder" in first.wait() and "making update 1\n" not in first.output
    second.wait()
    assert shell.json("train", file, "--output=run")["value"] == pytest.approx(undisturbed["value"], abs=1e-5)


@pytest.mark.long
def test_srun_places_the_ranks(shell, network):
    if not Slurm.is_installed():
        pytest.skip("needs Slurm")
    file = long_run_file(shell)
    shell.run("train", file, "--output=undisturbed")
    with Slurm(shell, network) as slurm:
        slurm.start()
        *island, sweep = shell.command
        output = shell.start_command(*island, "srun", "--ntasks=2", sweep, "train", file, "--output=run").wait()
    assert "x 2 devices" in output and output.count("Complete:") == 1
    assert_same_weights(shell)
