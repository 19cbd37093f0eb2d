"""Which of the things that a script logs make its value. The tests share a controller and agent."""

import pytest

from support.shell import Shell, eventually
from support.wandb_server import WandbServer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("values")]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("values")) as shell, WandbServer() as shell.wandb:
        shell.env |= shell.wandb.env
        shell.serve()
        shell.start("agent")
        yield shell


FOLDS = """
import sys, wandb, isosweep
model, last = (word.partition("=")[2] for word in sys.argv[1:])
folds = {"steady": [0.3, 0.3, 0.3], "erratic": [0.7, 0.1, 0.7]}[model]
for fold, loss in enumerate(folds):
    with wandb.init(name=f"fold-{fold}") as run:
        run.config.fold = fold
        for epoch, above in enumerate((1, 0, 0.5)):
            run.log({"loss": loss + above}, step=epoch)
if last == "a report":
    isosweep.report(sum(folds) / 3)
elif last == "a summary":
    with wandb.init() as run:
        run.summary["loss"] = sum(folds) / 3
else:
    with wandb.init() as run:
        run.log({"loss": sum(folds) / 3})
"""


def test_k_folds_are_scored_by_their_mean_and_not_by_the_luckiest(shell):
    parameters = {"model": ["steady", "erratic"], "then": ["a run", "a summary", "a report"]}
    output = shell.run("launch", shell.program_sweep("folds", shell.script("folds.py", FOLDS), parameters)).stdout
    values = [(trial["params"]["model"], round(trial["value"], 6)) for trial in shell.json("trials")]
    assert sorted(values) == [("erratic", 0.5)] * 3 + [("steady", 0.3)] * 3
    assert "only the last of them gives the trial's value" in output


RANKS = """
import multiprocessing, os, sys, torch.distributed, torch.multiprocessing, wandb

def main(rank, how):
    join = lambda: torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/{how}", rank=rank, world_size=2)
    if how == "Process":
        join()
    with wandb.init() as run:
        if how == "spawn":
            join()
        for epoch in range(3):
            run.log({"loss": 1.0 if rank == 0 else 0.25})
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        run.log({"loss": 1.0 if rank == 0 else 0.25})

if __name__ == "__main__":
    if sys.argv[1].endswith("spawn"):
        torch.multiprocessing.spawn(main, ("spawn",), nprocs=2)
    else:
        for rank in range(2):
            multiprocessing.Process(target=main, args=(rank, "Process")).start()
"""


def test_ranks_with_no_variable_count_once_and_do_not_write_to_the_trials_run(shell):
    trials = shell.ended(shell.program_sweep("ranks", shell.script("ranks.py", RANKS), {"how": ["spawn", "Process"]}))
    assert [(trial["value"], trial["updates"]) for trial in trials] == [(1, 4), (1, 4)]
    for run in shell.wandb.runs_of("ranks"):
        assert [row["loss"] for row in shell.wandb.history(run)] == [1] * 4
        assert [row["loss"] for row in shell.wandb.history(f"{run}-rank-1")] == [0.25] * 4


MISTYPED = """
import decimal, sys, numpy, isosweep
isosweep.report(loss=eval(sys.argv[1].partition("=")[2]))
"""


def test_a_metric_of_the_wrong_type_is_named(shell):
    types = {
        "'0.25'": "str",
        "[0.25]": "list",
        "decimal.Decimal(1)": "Decimal",
        "numpy.ones(2)": "ndarray of shape (2,)",
    }
    file = shell.program_sweep("mistyped", shell.script("mistyped.py", MISTYPED), {"value": list(types)})
    output = shell.run("launch", file).stdout
    assert all(f"'loss' as a {name}, which" in output for name in types.values()) and "not logged it" not in output
    assert "No complete trial has a value" in output and "No complete trial has a value" in shell.run("status").stdout


def test_keys_past_the_limit_are_named(shell):
    text = "import isosweep\nisosweep.report({f'k{n}': n for n in range(600)})\nisosweep.report(loss=1, acc=2)"
    output = shell.run("launch", shell.program_sweep("many", shell.script("many.py", text), {"n": [1]})).stdout
    assert "keeps 500 metrics" in output and "'k500'" in output and "'acc'" in output
    assert shell.json("best")["value"] == 1


WRAPPED = """
import os, signal, sys, isosweep
ending = sys.argv[1].partition("=")[2]
print(ending, file=open("starts.txt", "a"), flush=True)
isosweep.report(1)
if ending == "raises":
    raise KeyError("a bug")
if ending == "exits":
    sys.exit(3)
if ending == "is killed once" and not os.path.exists("killed"):
    open("killed", "w")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_wrapper_that_signals_its_own_process_group_ends_as_its_script_did(shell):
    shell.script("wrapped.py", WRAPPED)
    shell.script("run.sh", 'trap "kill 0" EXIT\nsleep 600 &\npython wrapped.py "$@"\n')
    endings = ["returns", "raises", "exits", "is killed once"]
    file = shell.program_sweep("trap", "run.sh", {"ending": endings}, command=["bash", "${program}", "${args}"])
    launch = shell.start("launch", file)
    starts = shell.folder / "starts.txt"
    eventually(lambda: launch.process.poll() is not None or (starts.exists() and starts.read_text().count("\n") > 5))
    trials = shell.json("trials")
    expected = [("complete", 1), ("failed", 1), ("failed", 1), ("complete", 2)]
    assert [(trial["state"], trial["attempts"]) for trial in trials] == expected
    assert "KeyError: 'a bug'" in trials[1]["error"] and "status 3" in trials[2]["error"]
