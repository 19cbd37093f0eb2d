"""How a program is started, stopped and started again. The tests share one controller, and start their own agents."""

import json
import re
import signal
import sys
import zipfile

import optuna
import pytest

from support.shell import Shell, eventually

AS_JSON = ["${env}", "${interpreter}", "${program}", "${args_json}"]

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("programs")]


@pytest.fixture(scope="module")
def attached(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("programs")) as shell:
        shell.env |= {"SWEEP_LEASE_SECONDS": "6", "WANDB_MODE": "disabled"}
        serve, shell.agent = shell.start("serve", "--port=0"), shell.start("agent", "--max-micro-batch=5", "own")
        serve.wait_for("listening")
        shell.url = re.search(r"http://[\d.:]+\d", serve.output)[0]
        shell.agent.wait_for("is ready")
        yield shell


@pytest.fixture
def shell(attached):
    yield attached
    for name in ("hold", "held", "wait", "waiting"):
        (attached.folder / name).unlink(missing_ok=True)


def reporting(shell, parameters, name="own", **keys):
    return shell.program_sweep(name, "with_report.py", parameters, **{"command": AS_JSON} | keys)


def study(shell):
    return optuna.load_study(study_name=shell.json("status")["name"], storage=f"sqlite:///{shell.home}/sweeps.db")


def epochs(shell, trial):
    return "".join(re.findall(r"finished epoch (\d)", shell.run("logs", trial).stdout))


def test_each_way_that_a_script_can_end(shell):
    faults = ["none", "raise", "kill", "nan", "misspelt", "hang"]
    output = shell.run("launch", reporting(shell, {"fault": faults}, limits={"stall_time": "4s"})).stdout
    good, raised, killed, diverged, misspelt, hung = trials = shell.json("trials")
    assert [trial["state"] for trial in trials] == ["complete", "failed", "complete", "failed", "complete", "complete"]
    assert [trial["attempts"] for trial in trials] == [1, 1, 2, 1, 1, 2]
    assert (good["value"], killed["value"], hung["value"], misspelt["value"]) == (0, 0, 0, None)
    assert epochs(shell, 2) == epochs(shell, 5) == "012345"  # it found its checkpoint
    assert raised["error"].startswith("The program exited with status 1. KeyError: 'a bug in the script'")
    agents_token = {"SWEEP_URL": shell.url, "SWEEP_TOKEN": (shell.home / "agent.token").read_text()}
    assert [trial["error"] for trial in shell.json("trials", env=agents_token) if trial["error"]] == [
        f"{ending}The details need the operator's token."
        for ending in ("It ended with an error. ", "It diverged. ", "")
    ]
    assert "KeyError: 'a bug in the script'" in shell.agent.output
    assert "diverged" in diverged["error"] and "has not logged it. Did you mean 'Loss'?" in output
    found = study(shell)
    assert list(found.trials[2].intermediate_values.values()) == [3, 2, 1, 0, 1, 2] and found.best_value == 0
    shell.run("best", "--checkpoint", "best.zip")
    assert zipfile.ZipFile(shell.folder / "best.zip").read("deep/epoch") == b"6"


GIVING_UP = """
import sys, wandb
way = sys.argv[1].partition("=")[2]
with wandb.init() as run:
    run.log({"loss": 1})
    if way == "exit":
        sys.exit(0)
    wandb.finish(exit_code=0 if way == "content" else 3)
if way == "again":
    wandb.init().log({"loss": 0.5})
"""


@pytest.mark.parametrize("mode", ["disabled", "offline"])
def test_a_script_that_marks_its_run_as_failed_has_failed(shell, mode):
    (shell.folder / "giving_up.py").write_text(f"import wandb\nwandb.setup().settings.mode = {mode!r}{GIVING_UP}")
    trials = shell.ended(shell.program_sweep("own", "giving_up.py", {"way": ["content", "exit", "again", "quit"]}))
    assert [trial["state"] for trial in trials] == ["complete"] * 3 + ["failed"]
    assert [trial["value"] for trial in trials[:3]] == [1, 1, 0.5] and "exit_code=3" in trials[3]["error"]


def test_a_script_that_will_not_leave_is_signalled_and_many_values_are_thinned(shell):
    parameters = {"epochs": [3000], "fault": ["deaf"], "rate": [0, 1]}
    first, second = shell.ended(reporting(shell, parameters, early_terminate={"type": "hyperband", "min_iter": 1001}))
    assert [(trial["state"], trial["updates"]) for trial in (first, second)] == [("complete", 3000), ("pruned", 1001)]
    assert "got SIGTERM" in shell.run("logs", 1).stdout
    curve = study(shell).trials[0].intermediate_values
    assert len(curve) < 400 and 1000 in curve and all(value == abs(step - 3) for step, value in curve.items())


def test_an_agent_for_an_unknown_sweep_says_so(shell):
    shell.run("launch", reporting(shell, {"rate": [0]}))
    agent = shell.start("agent", "team/project/abcd1234")
    agent.wait_for("There is no sweep named 'team/project/abcd1234'")
    agent.process.terminate()


def test_an_agent_whose_folder_is_deleted_says_so_and_costs_no_trial(shell):
    (doomed := shell.folder / "doomed").mkdir()
    agent = shell.start("agent", "homeless", prefix=["env", f"--chdir={doomed}"])
    agent.wait_for("is ready")
    doomed.rmdir()
    launch = shell.start("launch", reporting(shell, {"rate": [7]}, name="homeless"))
    output = agent.wait(1)
    assert "The working folder has been deleted" in output and "Traceback" not in output
    shell.run("agent", "homeless", "--exit-when-done")
    launch.wait()
    assert [trial["value"] for trial in shell.json("trials")] == [7]


def test_values_stay_text_and_need_no_metric(shell):
    (shell.folder / "echo.py").write_text("import json, sys; json.dump(sys.argv[1:], open('argv.json', 'w'))")
    text = "a b; $(touch shelled) `touch shelled` ${args} 'é\""
    file = shell.program_sweep("own", None, {"text": [text], "n": [0]}, metric=None)
    shell.run("launch", file, "--program=echo.py", "--set=n=1e3")
    assert json.loads((shell.folder / "argv.json").read_text()) == ["--n=1000", f"--text={text}"]
    assert not (shell.folder / "shelled").exists()
    assert [(trial["state"], trial["value"]) for trial in shell.json("trials")] == [("complete", None)]


PROBING = """
import atexit, gc, json, random, sys
warm = len(gc.get_objects()) + gc.get_freeze_count() > 100_000
import numpy, torch, helper
file = open(f"seen-{sys.argv[1][-1]}.json", "w")  # never closed
drawn = [random.random(), numpy.random.rand(), torch.rand(1).item()]
atexit.register(lambda: json.dump([warm, __name__, sys.argv[0], *drawn], file))
"""


def test_a_warm_start_is_like_a_new_interpreter_and_is_skipped_where_it_would_show(shell):
    def seen(helper, *copies):
        (shell.folder / "sub" / "helper.py").write_text(helper)
        shell.run("launch", shell.program_sweep("own", "sub/probing.py", {"copy": copies}, metric=None))
        return [json.loads((shell.folder / f"seen-{copy}.json").read_text()) for copy in copies]

    (shell.folder / "sub").mkdir()
    (shell.folder / "sub" / "probing.py").write_text(PROBING)
    first, second = seen("", 1, 2)
    (cold,) = seen("import os\nos.environ['MKL_NUM_THREADS'] = '1'", 3)
    assert (first[:3], cold[:3]) == ([True, "__main__", "sub/probing.py"], [False, "__main__", "sub/probing.py"])
    assert all(one != other for one, other in zip(first[3:], second[3:], strict=True))


def test_a_shell_script_may_replace_the_pythonpath(shell):
    command = ["sh", "-c", 'PYTHONPATH=. python "$@"', "sh", "${program}", "${args}"]
    file = shell.program_sweep("own", "with_config.py", {"rate": [7]}, command=command)
    assert [trial["value"] for trial in shell.ended(file)] == [7]


def test_another_python_needs_nothing_installed(shell):
    command = ["sh", "-c", 'exec "$0" "$@"', sys._base_executable, "-s", "${program}", "${args_json}"]
    assert [trial["value"] for trial in shell.ended(reporting(shell, {"rate": [7]}, command=command))] == [7]


def test_our_trainer_takes_the_agents_limit_and_resumes_to_the_same_value(shell):
    (shell.folder / "wait").touch()
    file = shell.program_sweep("own", "with_trainer.py", {"copy": [1, 2]}, metric={"name": "val_loss"})
    launch = shell.start("launch", file)
    eventually((shell.folder / "waiting").exists)
    eventually(lambda: list(shell.home.glob("checkpoints/*/attempt1-update[678].ckpt")))
    (script,) = shell.agent.trial_processes()[0].children()
    script.send_signal(signal.SIGKILL)
    (shell.folder / "wait").unlink()
    assert "notional 24 = micro-batch 5 x 5 steps" in launch.wait()
    disturbed, undisturbed = shell.json("trials")
    assert (disturbed["attempts"], disturbed["accumulation_steps"], disturbed["updates"]) == (2, 5, 18)
    assert disturbed["value"] == undisturbed["value"]
    made = re.findall(r"making update (\d+)", shell.run("logs", 0).stdout)
    assert list(map(int, made)) == [*range(1, 9), *range(7, 19)]
    assert shell.run("logs", 1).stdout.count("notional 24 = micro-batch 5 x 5 steps") == 1


def test_a_script_moves_with_its_folder_and_a_broken_agent_loses_no_trial(shell):
    (shell.folder / "hold").touch()
    first = shell.start("agent", "moving", "--name=first")
    broken = shell.start("agent", "moving", "--name=broken", env={"TOY_DATA": "/missing"})
    for agent in (first, broken):
        agent.wait_for("is ready")
    launch = shell.start("launch", reporting(shell, {"rate": [1, 2]}, name="moving"))
    eventually((shell.folder / "held").exists)
    broken.wait_for("will run again")
    last = shell.start("agent", "moving", "--name=last", env={"SWEEP_HOME": str(shell.home)})
    last.wait_for("of moving started")  # Until it is attached, the broken agent would be the only one left.
    first.process.terminate()
    first.wait()
    (shell.folder / "hold").unlink()
    launch.wait()
    assert [(trial["state"], trial["value"]) for trial in shell.json("trials")] == [("complete", 1), ("complete", 2)]
    assert epochs(shell, 0) == epochs(shell, 1) == "012345"
