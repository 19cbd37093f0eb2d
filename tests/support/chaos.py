"""Grid sweeps on PostgreSQL, with agents on machines of their own, under a seeded rain of faults.

There are four: a recipe and a program, each with its checkpoints at the controller and on S3. Agents reach both of
those through proxies, over a slow link. Each agent has two slots, and a project folder with files of its user's.
"""

import itertools
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

import optuna
import psutil
import torch
from sqlalchemy import text

from isosweep.checkpoints.store import FolderStore
from isosweep.storage.database import Database, Unavailable
from isosweep.storage.reader import Reader
from support import s3
from support.disks import filled, small_disk
from support.folders import write
from support.paths import REPOSITORY
from support.proxy import ANSWERS
from support.results import USERS_FILES, files_outside_trials, load_weights
from support.shell import eventually
from support.toy import Toy

LEASE_SECONDS = 3
LINK_SECONDS = 0.05
"""Each way."""
MICRO_BATCHES = (24, 11, 7, 5)
PROXY_PORTS = {"controller": 8000, "s3": 9000}


@dataclass
class Findings:
    faults: Counter
    attempts: Counter
    lost: int
    recorded_twice: int
    worst_difference: float
    """The largest relative difference of a value, or of a point of a curve, from the undisturbed one."""
    weights_checked: int
    worst_weights: float
    """The largest relative difference between a trial's value and what its fetched weights give."""
    changed_files: list
    seconds: float


class Cluster:
    def __init__(self, shell, postgres, network, agents, stack):
        self.shell, self.postgres, self.network = shell, postgres, network
        self.database = Database(postgres.new_database(by_socket=True))
        shell.env |= {"WANDB_MODE": "disabled", "SWEEP_LEASE_SECONDS": str(LEASE_SECONDS)}
        shell.env["SWEEP_DB"] = self.database.with_password
        self.disks = [stack.enter_context(small_disk(shell.folder / f"machine-{index}")) for index in range(agents)]
        stack.enter_context(small_disk(shell.home, "160m"))
        code = {name: (shell.folder / name).read_text() for name in ("toy.py", "with_toy.py")}
        self.projects = [write(shell.folder / f"project-{index}", code | USERS_FILES) for index in range(agents)]
        self.start_controller()
        self.start_s3()
        self.start_proxy("controller", f"http://{network.HUB_ADDRESS}:7711")
        self.start_proxy("s3", "http://127.0.0.1:5000")
        shell.env |= s3.CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://{network.HUB_ADDRESS}:{PROXY_PORTS['s3']}"}
        self.answers = itertools.cycle(answer for answer in ANSWERS if answer != "413")  # that one is not retried
        self.machines = [network.machine() for _ in range(agents)]
        self.agents = [self.start_agent(index) for index in range(agents)]
        self.busy = {name: threading.Lock() for name in ("service", "proxy", *range(agents))}

    def start_controller(self):
        flags = [f"--host={self.network.HUB_ADDRESS}", "--port=7711", "--no-tls"]  # It is behind a proxy.
        self.controller = self.shell.start("serve", *flags, prefix=self.network.hub)
        self.controller.wait_for("listening")

    def start_s3(self):
        self.shell.start_command(*self.network.hub, *s3.COMMAND, "--port=5000").wait_for("Running on")
        make_bucket = "import httpx; httpx.put('http://127.0.0.1:5000/bucket', trust_env=False).raise_for_status()"
        self.shell.start_command(*self.network.hub, sys.executable, "-c", make_bucket).wait()

    def start_proxy(self, name, target):
        place = [self.network.HUB_ADDRESS, PROXY_PORTS[name], target, LINK_SECONDS, self.shell.folder / f"{name}.fault"]
        program = [sys.executable, "-m", "support.proxy"]
        self.shell.start_command(*self.network.hub, *program, *place, cwd=REPOSITORY / "tests").wait_for("listening")

    def start_agent(self, index):
        own = {
            "SWEEP_HOME": str(self.disks[index]),
            "SWEEP_TOKEN": (self.shell.home / "agent.token").read_text(),
            "SWEEP_DB": "",
            "TOY_WORKERS": str(index % 2),
            "TOY_SECONDS_PER_UPDATE": "0.1",
        }
        url = f"http://{self.network.HUB_ADDRESS}:{PROXY_PORTS['controller']}"
        flags = [f"--url={url}", f"--max-micro-batch={MICRO_BATCHES[index]}", "--trials-per-device=2"]
        agent = self.shell.start("agent", *flags, env=own, prefix=self.machines[index][1], cwd=self.projects[index])
        agent.wait_for("is ready")
        return agent

    def trial_on(self, index):
        with suppress(psutil.Error):
            return next(iter(self.agents[index].trial_processes()), None)

    def kill_agent(self, index, seconds, number=signal.SIGKILL):
        self.agents[index].process.send_signal(number)
        self.agents[index].process.wait()
        self.agents[index] = self.start_agent(index)

    def pre_empt_agent(self, index, seconds):
        self.kill_agent(index, seconds, signal.SIGTERM)

    def hang_up_on_agent(self, index, seconds):
        self.kill_agent(index, seconds, signal.SIGHUP)

    def freeze_agent(self, index, seconds):
        self.agents[index].process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        self.agents[index].process.send_signal(signal.SIGCONT)

    def kill_trial(self, index, seconds):
        """A program is the child of its trial's process, and is killed in its place."""
        trial = self.trial_on(index)
        next((child for child in trial.children() if child.pid == os.getpgid(child.pid)), trial).kill()

    def fill_agents_disk(self, index, seconds):
        """The agent is benched by that, so its user makes room and starts it again."""
        with filled(self.disks[index]):
            time.sleep(seconds)
        self.pre_empt_agent(index, seconds)

    def fill_controllers_disk(self, index, seconds):
        with filled(self.shell.home):
            time.sleep(seconds)

    def resume_paused_sweeps(self, reader):
        """A sweep pauses when it has no room for a trial's weights. Its user goes on with it."""
        with suppress(Unavailable):
            for sweep in reader.open_sweeps():
                if sweep.state == "paused":
                    self.shell.start("resume", sweep.spec.name, prefix=self.network.hub).process.wait()

    def freeze_trial(self, index, seconds):
        self.trial_on(index).suspend()

    def partition(self, index, seconds):
        self.network.cut(self.machines[index][0])
        time.sleep(seconds)
        self.network.connect(self.machines[index][0])

    def answer_for_controller(self, index, seconds):
        for _ in range(4):
            self.fail_proxy("controller", next(self.answers), seconds / 4)

    def answer_for_s3(self, index, seconds):
        self.fail_proxy("s3", "503", seconds)

    def fail_proxy(self, name, answer, seconds):
        (file := self.shell.folder / f"{name}.fault").write_text(answer)
        time.sleep(seconds)
        file.unlink()

    def hang_up_on_controller(self, index, seconds):
        self.kill_controller(index, seconds, signal.SIGHUP)

    def kill_controller(self, index, seconds, number=signal.SIGKILL):
        self.controller.process.send_signal(number)
        self.controller.process.wait()
        time.sleep(seconds / 2)
        self.start_controller()

    def restart_postgres(self, index, seconds):
        self.postgres.crash()
        time.sleep(seconds / 2)
        self.postgres.start()


ON_AGENTS = (
    "kill_agent",
    "pre_empt_agent",
    "hang_up_on_agent",
    "freeze_agent",
    "kill_trial",
    "freeze_trial",
    "partition",
    "fill_agents_disk",
)
ON_PROXIES = ("answer_for_controller", "answer_for_s3")
FAULTS = (
    *ON_AGENTS,
    *ON_PROXIES,
    "kill_controller",
    "hang_up_on_controller",
    "restart_postgres",
    "fill_controllers_disk",
)


def write_sweeps(shell, trials, stores):
    """Their names. The recipe's and the program's are the same grid, in each of `stores`.

    The recipe's value is its last validation's. The program's is its highest loss, whose weights are early ones.
    """
    grid = {"lr": [0.0002 * (n + 1) for n in range(trials // 8)], "notional_batch": [17, 24]}
    metric, names = {"name": "val_loss", "goal": "maximize"}, []
    for store, url in stores.items():
        saving = {"checkpoint_every": "0.3s", "checkpoint_url": url}
        training = {"budget": {"updates": 20}, "validations": 4, **saving}
        shell.toy_sweep({key: {"values": values} for key, values in grid.items()}, training, name=f"recipe-{store}")
        shell.program_sweep(f"program-{store}", "with_toy.py", grid, metric=metric, training=saving)
        names += [f"recipe-{store}", f"program-{store}"]
    return names


def undisturbed_results(shell, trials):
    """The value and then the curve, by the kind of sweep and the trial's parameters."""
    calm, values = {"WANDB_MODE": "disabled", "SWEEP_HOME": str(shell.folder / "calm")}, {}
    for name in write_sweeps(shell, trials, {"calm": None}):
        shell.start("launch", f"{name}.yaml", "--agents=2", "--port=0", env=calm).wait()
        with closing(Reader(Database(f"{calm['SWEEP_HOME']}/sweeps.db"))) as reader:
            found = reader.trials(reader.sweep(name).id)
        values |= {_cell(name, trial.params): [trial.value, *trial.curve] for trial in found}
    return values


def run(shell, postgres, network, trials, faults, agents, seed):
    """`trials` is a multiple of 8."""
    expected = undisturbed_results(shell, trials)
    with ExitStack() as stack:
        return _run(Cluster(shell, postgres, network, agents, stack), expected, trials, faults, seed)


def _run(cluster, expected, trials, faults, seed):
    shell, network, started = cluster.shell, cluster.network, time.monotonic()
    files_before = files_outside_trials(cluster.projects[0])
    names = write_sweeps(shell, trials, {"controller": None, "s3": "s3://bucket/sweeps"})
    for launch in [shell.start("launch", f"{name}.yaml", "--detach", prefix=network.hub) for name in names]:
        launch.wait()
    with closing(Reader(cluster.database)) as reader:
        injected = _disturb(cluster, reader, trials, faults, random.Random(seed))
        found = {name: reader.trials(reader.sweep(name).id) for name in names}
        attempts = Counter(reader.census()["attempts"])
    storage = optuna.storages.RDBStorage(cluster.database.with_password)
    studies = {name: optuna.load_study(study_name=name, storage=storage).trials for name in names}
    with storage.engine.connect() as connection:
        query = "SELECT count(*) - count(DISTINCT trial_id) FROM isosweep_attempts WHERE ending = 'complete'"
        twice = connection.scalar(text(query))
    storage.engine.dispose()
    differences = {}
    for name, study in studies.items():
        assert [(t.params, t.value, t.intermediate_values) for t in study] == [
            (t.params, t.value, dict(enumerate(t.curve))) for t in found[name]
        ]
        twice += len(study) - len({str(trial.params) for trial in study})
        for trial in found[name]:
            if trial.state == "complete":
                pairs = zip([trial.value, *trial.curve], expected[_cell(name, trial.params)], strict=True)
                differences[name, str(trial.params)] = max(abs(got / wanted - 1) for got, wanted in pairs)
    seconds = time.monotonic() - started
    weights_differences = [each for name in names for each in _check_weights(cluster, name, found[name])]
    changed = {
        name for folder in cluster.projects for name, _ in files_outside_trials(folder).items() ^ files_before.items()
    }
    return Findings(
        faults=injected,
        attempts=attempts,
        lost=trials - len(differences),
        recorded_twice=twice,
        worst_difference=max(differences.values()),
        weights_checked=len(weights_differences),
        worst_weights=max(weights_differences),
        changed_files=sorted(changed - {"first-lr", "trained"}),  # The toy itself writes these.
        seconds=seconds,
    )


def _check_weights(cluster, name, trials):
    """Yield how far the weights are from giving their value: the best trial's, and all that the controller keeps."""
    fetched = cluster.shell.folder / f"{name}.weights"
    cluster.shell.start("best", name, f"--checkpoint={fetched}", prefix=cluster.network.hub).wait()
    best = (max if name.startswith("program") else min)(trial.value for trial in trials if trial.state == "complete")
    files = {fetched: best}
    if name.endswith("controller"):
        store = FolderStore(cluster.shell.home)
        files |= {store.path(trial.run_id, kept): trial.value for trial in trials for kept in trial.checkpoints}
    x = torch.randn(131, 4, generator=torch.Generator().manual_seed(0))
    for file, value in files.items():
        module = Toy({})
        module.load_state_dict(load_weights(file)["state_dict"])
        yield abs(module.loss((x, x.sum(1))).item() / value - 1)


def _cell(name, params):
    return name.partition("-")[0], str(params)


def _disturb(cluster, reader, trials, faults, rng):
    """The seed fixes the faults, their order and their lengths. Each waits for the sweeps to get far enough."""
    kinds = [kind for _ in range(faults) for kind in rng.sample(FAULTS, len(FAULTS))][:faults]
    injected, pending = Counter(), []

    def census():
        cluster.resume_paused_sweeps(reader)
        with suppress(Unavailable):
            return {table: Counter(counts) for table, counts in reader.census().items()}

    def have_ended(count):
        return (now := census()) and now["trials"]["complete"] + now["trials"]["failed"] >= count

    def inject(kind, index, seconds, lock):
        try:
            while True:
                with suppress(AttributeError, ProcessLookupError, psutil.NoSuchProcess):  # that trial has just ended
                    getattr(cluster, kind)(index, seconds)
                    return injected.update([kind])
                eventually(lambda: cluster.trial_on(index))
        finally:
            lock.release()

    def victim(kind, order):
        for index in order:
            lock = cluster.busy[index if kind in ON_AGENTS else "proxy" if kind in ON_PROXIES else "service"]
            if (kind not in ON_AGENTS or cluster.trial_on(index)) and lock.acquire(blocking=False):
                return index, lock
        return None

    with ThreadPoolExecutor(len(cluster.busy)) as pool:
        for number, kind in enumerate(kinds):
            due, order = (
                int(0.7 * trials * number / faults),
                rng.sample(range(len(cluster.agents)), len(cluster.agents)),
            )
            eventually(lambda due=due: have_ended(due), 300)
            index, lock = eventually(lambda kind=kind, order=order: victim(kind, order), 300)
            pending.append(pool.submit(inject, kind, index, rng.uniform(0.5, 2.5) * LEASE_SECONDS, lock))
            time.sleep(rng.uniform(0.3, 1))
        assert eventually(census)["sweeps"]["running"], "the sweeps ended before the last fault"
    for future in pending:
        future.result()
    eventually(lambda: (now := census()) and now["sweeps"].keys() <= {"finished", "failed"}, 60 + 5 * trials)
    return injected
