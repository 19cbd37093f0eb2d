"""`sweep agent --on`, on a real Ray and a real Slurm."""

import json
import re
import shutil
import signal

import psutil
import pytest

from support.clusters import Ray, Slurm
from support.folders import read_files, write
from support.shell import eventually

pytestmark = pytest.mark.service

TWINS = {"lr": {"value": 0.01}, "twin": {"values": [1, 2, 3]}}


@pytest.fixture
def ray(shell, network):
    shell.env |= {"SWEEP_LEASE_SECONDS": "8", "WANDB_MODE": "disabled"}
    with Ray(shell, network) as cluster:
        yield cluster


@pytest.fixture
def slurm(shell, network):
    if not Slurm.is_installed():
        pytest.skip("needs slurm-wlm and munge")
    shell.env["WANDB_MODE"] = "disabled"
    with Slurm(shell, network) as cluster:
        cluster.start()
        yield cluster


def launched(shell, *flags):
    """Three trials with one result, which wait after their third update for as long as there is a file `hold`."""
    shell.env["TOY_SIGNS"] = str(shell.folder)
    (shell.folder / "hold").touch()
    launch = shell.start("launch", shell.toy_sweep(TWINS), *flags)
    launch.wait_for("Trials start")
    return launch, (shell.home / "agent.token").read_text()


def saved(shell, trials):
    eventually(lambda: len(list(shell.home.glob("checkpoints/*/*update2.ckpt"))) == trials, 180)
    eventually((shell.folder / "held").exists)


def assert_unseen(token):
    lines = [" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])]
    assert any("isosweep posted" in line for line in lines) and not any(token in line for line in lines)


def assert_nothing_lost(shell, attempts):
    trials = shell.json("trials")
    assert [trial["state"] for trial in trials] == ["complete"] * 3
    assert sorted(trial["attempts"] for trial in trials) == attempts
    assert [trial["value"] for trial in trials] == pytest.approx([trials[2]["value"]] * 3, rel=1e-5)
    return next(trial for trial in trials if trial["attempts"] > 1)


@pytest.mark.long
@pytest.mark.xdist_group("ray")  # Ray finds any other cluster on the machine.
def test_ray_moves_an_agent_whose_node_is_killed_in_mid_trial(shell, ray):
    launch, token = launched(shell)
    ray.node("--num-cpus=1", "--num-gpus=1")
    doomed = ray.node("--num-cpus=1", "--num-gpus=1")
    driver = shell.start("agent", "--on=ray", "--workers=2", f"--address={ray.ADDRESS}")
    driver.wait_for("each with 1 GPU(s) and 1 core(s)")
    saved(shell, 2)
    assert_unseen(token)
    shipped = {file.name for file in ray.folder.glob("*/session_2*/runtime_resources/working_dir_files/**/*")}
    assert "toy.py" in shipped and not {"operator.token", "agent.token", "sweeps.db"} & shipped
    doomed.kill_all()
    eventually(lambda: shell.json("status")["counts"]["queued"])
    ray.node("--num-cpus=1", "--num-gpus=1")
    eventually(lambda: shell.json("status")["counts"]["running"] == 2, 180)  # the survivor is held, so Ray did this
    (shell.folder / "hold").unlink()
    assert "The work is done" in driver.wait()
    launch.wait()
    moved = assert_nothing_lost(shell, [1, 1, 2])
    assert "attempt 2 resumed from update 2" in shell.run("logs", moved["number"]).stdout
    logs = [file for file in ray.folder.glob("*/session_2*/logs/**/*") if file.is_file()]
    assert logs and not any(token.encode() in file.read_bytes() for file in logs)


@pytest.mark.long
@pytest.mark.xdist_group("ray")  # Ray finds any other cluster on the machine.
def test_ctrl_c_on_rays_driver_hands_the_trials_back_and_agents_with_no_room_hold_nothing_up(shell, ray):
    launch, _ = launched(shell)
    assert "ray start --head" in shell.run("agent", "--on=ray", status=2).stderr
    ray.node("--num-cpus=1")
    shell.env["RAY_ADDRESS"] = ray.ADDRESS
    driver = shell.start("agent", "--on=ray", "--workers=2")
    driver.wait_for("too small for 1 of them")
    saved(shell, 1)
    driver.process.send_signal(signal.SIGTERM)
    driver.wait(130)
    assert [(trial["state"], trial["error"]) for trial in shell.json("trials")] == [("queued", None)]
    (shell.folder / "hold").unlink()
    shell.run("agent", "--on=ray", "--workers=2")
    launch.wait()
    assert_nothing_lost(shell, [1, 1, 2])


@pytest.mark.long
@pytest.mark.xdist_group("ray")  # Ray finds any other cluster on the machine.
def test_agents_are_posted_from_inside_a_submitted_ray_job(shell, ray):
    launch, token = launched(shell, "--host=0.0.0.0")
    port_and_pin = re.search(r"https://\S+:(\d+/sha256=\w+)", launch.output)[1]
    (shell.folder / "hold").unlink()
    ray.node("--num-cpus=1", takes_jobs=True)
    (project := shell.folder / "project").mkdir()
    shutil.copy(shell.folder / "toy.py", project)
    variables = {"SWEEP_URL": f"https://localhost:{port_and_pin}", "SWEEP_TOKEN": token}
    job = [f"--working-dir={project}", f"--runtime-env-json={json.dumps({'env_vars': variables})}"]
    output = ray.run(
        "ray", "job", "submit", "--address=http://127.0.0.1:8265", *job, "--", "sweep", "agent", "--on=ray"
    )
    assert "The work is done" in output
    launch.wait()
    assert [trial["state"] for trial in shell.json("trials")] == ["complete"] * 3


@pytest.mark.parametrize("warning", ["USR2", "TERM"])
def test_a_signalled_slurm_job_checkpoints_hands_back_and_requeues(shell, slurm, warning):
    launch, token = launched(shell, "--host=0.0.0.0")
    port_and_pin = re.search(r"https://\S+:(\d+/sha256=\w+)", launch.output)[1]
    operators = (shell.home / "operator.token").read_text()
    own = {"SWEEP_TOKEN": operators, "SWEEP_URL": f"https://localhost:{port_and_pin}"}
    job = re.search(r"job (\d+)", shell.run("agent", "--on=slurm", "--time=20m", "--partition=main", env=own).stdout)[1]
    saved(shell, 1)
    assert_unseen(token)
    kept = read_files([*shell.home.glob("slurm/*/*"), *slurm.folder.glob("state/**/*")])
    assert not any(operators.encode() in contents for contents in kept.values())
    (private,) = [file for file, contents in kept.items() if token.encode() in contents]
    assert (private.name, private.stat().st_mode & 0o777) == ("posting.json", 0o600)
    slurm.run("scancel", f"--signal={warning}", job)
    (log,) = shell.home.glob("slurm/*/*_log.out")
    eventually(lambda: "asked to stop" in log.read_text())
    (shell.folder / "hold").unlink()
    eventually(lambda: slurm.jobs() == {job: "PENDING"})
    assert [(trial["state"], trial["updates"]) for trial in shell.json("trials")] == [("queued", 4)]
    slurm.skip_requeue_delay(job)
    launch.wait()
    eventually(lambda: slurm.jobs("--states=all") == {job: "COMPLETED"})
    assert_nothing_lost(shell, [1, 1, 2])
    assert "Restarts=1" in slurm.run("scontrol", "show", "job", job)
    assert "attempt 2 resumed from update 4" in shell.run("logs", 0).stdout


@pytest.mark.long
def test_a_slurm_job_whose_agent_is_stuck_requeues_before_its_time_limit(shell, slurm):
    launch, _ = launched(shell)
    job = re.search(r"job (\d+)", shell.run("agent", "--on=slurm", "--time=2m").stdout)[1]
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=20")  # so that the only warning is ours
    saved(shell, 1)
    (agent,) = [process for process in shell.processes() if process.cmdline()[-2:] == ["isosweep", "posted"]]
    agent.suspend()
    slurm.run("scancel", "--signal=USR2", job)
    eventually(lambda: slurm.jobs() == {job: "PENDING"})
    (shell.folder / "hold").unlink()
    slurm.skip_requeue_delay(job)
    launch.wait()
    eventually(lambda: slurm.jobs("--states=all") == {job: "COMPLETED"})
    assert_nothing_lost(shell, [1, 1, 2])


def test_a_cancelled_slurm_job_stays_cancelled_and_none_outlasts_the_work(shell, slurm):
    launch, _ = launched(shell)
    refusal = shell.run("agent", "--on=slurm", "--partition=nowhere", status=1).stderr
    assert "nvalid partition" in refusal and not list(shell.home.glob("slurm/*"))
    job = re.search(r"job (\d+)", shell.run("agent", "--on=slurm", "--workers=3", "--cpus=2").stdout)[1]
    saved(shell, 1)
    slurm.run("scancel", f"{job}_0")
    eventually(lambda: shell.json("trials")[0]["attempts"] == 2)
    (shell.folder / "hold").unlink()
    launch.wait()
    eventually(lambda: not slurm.jobs(), 30)
    assert slurm.jobs("--states=all") == {f"{job}_0": "CANCELLED", f"{job}_1": "COMPLETED", f"{job}_2": "CANCELLED"}
    assert_nothing_lost(shell, [1, 1, 2])


@pytest.mark.parametrize("kind", ["ray", "slurm"])
def test_a_clusters_agents_run_shipped_code_from_an_empty_folder(shell, kind, request):
    cluster = request.getfixturevalue(kind)
    project = write(shell.folder / "project", {"toy.py": (shell.folder / "toy.py").read_text()})
    launch = shell.start("launch", shell.folder / shell.toy_sweep(), "--ship-code", cwd=project)
    launch.wait_for("Trials start")
    (project / "toy.py").unlink()
    if kind == "ray":
        cluster.node("--num-cpus=1")
        shell.env["RAY_ADDRESS"] = cluster.ADDRESS
    shell.run("agent", f"--on={kind}", cwd=project)
    launch.wait()
    assert [trial["state"] for trial in shell.json("trials")] == ["complete"] * 2
