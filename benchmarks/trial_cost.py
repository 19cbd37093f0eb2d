"""What a trial of one update costs, against Ray Tune with a fresh process for each trial and with one process for all.

One trial runs at a time, on the CPU, and each makes a W&B run: offline, or online to the tests' local server. The first
trial is timed from the command's start, and the steady state is the median time from one trial's end to the next's.
Ray looks up outside addresses, so all of it runs in a network namespace that has only loopback.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise

from launching import ROOT, environment, launched

ROUNDS, TRIALS, FRESH_TRIALS = 3, 20, 4


def rates(count):
    return [0.001 * (n + 1) for n in range(count)]


def costs(began, endings):
    return endings[0] - began, statistics.median(later - earlier for earlier, later in pairwise(endings))


def ours(variables):
    sweep = {"recipe": "benchmarks.one_step:build", "method": "grid", "metric": {"name": "val_loss"}}
    sweep |= {"parameters": {"lr": {"values": rates(TRIALS)}}, "training": {"budget": {"updates": 1}, "validations": 1}}
    began, _, history = launched(sweep, [["--devices=cpu"]], **variables)
    assert history.status.counts["complete"] == TRIALS
    return costs(began, [attempt.ended_at for attempt in history.attempts])


def peer(variables, kind):
    with tempfile.TemporaryDirectory() as folder:
        env = environment(folder, **variables, RAY_USAGE_STATS_ENABLED="0", RAY_TMPDIR=folder, HOME=folder)
        env |= {"PYTHONPATH": str(ROOT / "benchmarks"), "RAY_AUTH_MODE": "disabled"}
        began, command = time.time(), [sys.executable, __file__, kind]
        done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return costs(began, json.loads(done.stdout.splitlines()[-1]))


def tune(reuse):
    import ray
    from ray import tune

    def trial(config):
        import one_step

        return one_step.train(config) | {"ended": time.time()}

    ray.init(address="local", include_dashboard=False, log_to_driver=False)
    tuner = tune.Tuner(
        trial,
        param_space={"lr": tune.grid_search(rates(TRIALS if reuse else FRESH_TRIALS))},
        tune_config=tune.TuneConfig(reuse_actors=reuse, max_concurrent_trials=1),
        run_config=tune.RunConfig(verbose=0),
    )
    endings = sorted(result.metrics["ended"] for result in tuner.fit())
    ray.shutdown()
    print(json.dumps(endings))


def forks():
    """The least that a fresh process allows: a warm fork that makes the trial, and does nothing else."""
    import isosweep.trial.preload  # noqa: F401
    import one_step

    endings = []
    for rate in rates(TRIALS):
        if (child := os.fork()) == 0:
            one_step.train({"lr": rate})
            sys.modules["wandb"].teardown()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        endings.append(time.time())
    print(json.dumps(endings))


def compare(mode, variables):
    rounds = [(ours(variables), *(peer(variables, kind) for kind in ("fresh", "reuse", "fork"))) for _ in range(ROUNDS)]
    for index, phase in enumerate(("first trial", "steady state")):
        times = [[each[index] for each in one] for one in rounds]
        own, fresh, reused, forked = map(statistics.median, zip(*times, strict=True))
        faster, slower, above = (
            statistics.median(one[a] / one[b] for one in times) for a, b in ((1, 0), (0, 2), (0, 3))
        )
        print(
            f"W&B {mode}, {phase}: ours {own:.2f} s; Ray fresh {fresh:.2f} s, {faster:.1f} times ours; "
            f"Ray reusing {reused:.2f} s, and ours is {slower:.2f} times that; "
            f"a bare fork {forked:.2f} s, and ours is {above:.2f} times that",
            flush=True,
        )


if __name__ == "__main__":
    if not os.environ.get("ISOLATED"):
        isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        os.execvpe(isolated[0], [*isolated, sys.executable, *sys.argv], os.environ | {"ISOLATED": "1"})
    if sys.argv[1:]:
        forks() if sys.argv[1] == "fork" else tune(sys.argv[1] == "reuse")
    else:
        sys.path.append(str(ROOT / "tests"))
        from support.wandb_server import WandbServer

        compare("offline", {"WANDB_MODE": "offline"})
        with WandbServer() as server:
            compare("online", server.env | {"WANDB_MODE": "online"})
