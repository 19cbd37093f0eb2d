"""A grid sweep on PostgreSQL, with agents on machines of their own, under a seeded rain of faults."""

import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass

import optuna
import psutil
from sqlalchemy import text

from isosweep.store.database import Database, Unavailable
from isosweep.store.reader import Reader
from support.shell import eventually

LEASE_SECONDS = 3
MICRO_BATCHES = (24, 11, 7, 5)


@dataclass
class Findings:
    faults: Counter
    attempts: Counter
    lost: int
    recorded_twice: int
    worst_difference: float
    seconds: float


class Cluster:
    def __init__(self, shell, postgres, network, agents):
        self.shell, self.postgres, self.network = shell, postgres, network
        self.database = Database(postgres.new_database(by_socket=True))
        shell.env |= {"WANDB_MODE": "disabled", "SWEEP_LEASE_SECONDS": str(LEASE_SECONDS)}
        shell.env["SWEEP_DB"] = self.database.with_password
        self.start_controller()
        self.machines = [network.machine() for _ in range(agents)]
        self.agents = [self.start_agent(index) for index in range(agents)]
        self.busy = {name: threading.Lock() for name in ("service", *range(agents))}

    def start_controller(self):
        flags = [f"--host={self.network.HUB_ADDRESS}", "--port=7711"]
        self.controller = self.shell.start("serve", *flags, prefix=self.network.hub)
        self.controller.wait_for("listening")

    def start_agent(self, index):
        own = {
            "SWEEP_HOME": str(self.shell.folder / f"machine-{index}"),
            "SWEEP_TOKEN": (self.shell.home / "agent.token").read_text(),
            "SWEEP_DB": "",
            "TOY_WORKERS": str(index % 2),
            "TOY_SECONDS_PER_UPDATE": "0.1",
        }
        flags = [f"--url=http://{self.network.HUB_ADDRESS}:7711", f"--max-micro-batch={MICRO_BATCHES[index]}"]
        agent = self.shell.start("agent", *flags, env=own, prefix=self.machines[index][1])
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

    def freeze_agent(self, index, seconds):
        self.agents[index].process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        self.agents[index].process.send_signal(signal.SIGCONT)

    def kill_trial(self, index, seconds):
        self.trial_on(index).kill()

    def freeze_trial(self, index, seconds):
        self.trial_on(index).suspend()

    def partition(self, index, seconds):
        self.network.cut(self.machines[index][0])
        time.sleep(seconds)
        self.network.connect(self.machines[index][0])

    def kill_controller(self, index, seconds):
        self.controller.process.kill()
        self.controller.process.wait()
        time.sleep(seconds / 2)
        self.start_controller()

    def restart_postgres(self, index, seconds):
        self.postgres.crash()
        time.sleep(seconds / 2)
        self.postgres.start()


ON_AGENTS = ("kill_agent", "pre_empt_agent", "freeze_agent", "kill_trial", "freeze_trial", "partition")
FAULTS = (*ON_AGENTS, "kill_controller", "restart_postgres")


def run(shell, postgres, network, trials, faults, agents, seed):
    rates = {"lr": {"values": [0.0002 * (n + 1) for n in range(trials // 2)]}, "notional_batch": {"values": [17, 24]}}
    training = {"budget": {"updates": 20}, "validations": 4, "checkpoint_every": "0.3s"}
    calm = {"WANDB_MODE": "disabled", "SWEEP_HOME": str(shell.folder / "calm")}
    shell.start("launch", shell.toy_sweep(rates, training), "--agents=2", "--port=0", env=calm).wait()
    expected = {str(trial["params"]): trial["value"] for trial in shell.json("trials", env=calm)}
    cluster, started = Cluster(shell, postgres, network, agents), time.monotonic()
    shell.start("launch", "toy.yaml", "--detach", prefix=network.hub).wait()
    with closing(Reader(cluster.database)) as reader:
        injected = _disturb(cluster, reader, trials, faults, random.Random(seed))
        found, attempts = reader.trials(reader.sweep().id), Counter(reader.census()["attempts"])
    storage = optuna.storages.RDBStorage(cluster.database.with_password)
    study = optuna.load_study(study_name="toy", storage=storage).trials
    with storage.engine.connect() as connection:
        query = "SELECT count(*) - count(DISTINCT trial_id) FROM isosweep_attempts WHERE ending = 'complete'"
        twice = connection.scalar(text(query))
    storage.engine.dispose()
    values = {str(trial.params): trial.value for trial in found if trial.state == "complete"}
    assert [(t.params, t.value, t.intermediate_values) for t in study] == [
        (t.params, t.value, dict(enumerate(t.curve))) for t in found
    ]
    return Findings(
        faults=injected,
        attempts=attempts,
        lost=len(expected.keys() - values.keys()),
        recorded_twice=twice + len(study) - len({str(trial.params) for trial in study}),
        worst_difference=max(abs(value / expected[cell] - 1) for cell, value in values.items()),
        seconds=time.monotonic() - started,
    )


def _disturb(cluster, reader, trials, faults, rng):
    """The seed fixes the faults, their order and their lengths. Each waits for the sweep to get far enough."""
    kinds = [kind for _ in range(faults) for kind in rng.sample(FAULTS, len(FAULTS))][:faults]
    injected, pending = Counter(), []

    def status():
        with suppress(Unavailable):
            return reader.status()

    def inject(kind, index, seconds, lock):
        try:
            while True:
                with suppress(AttributeError, psutil.NoSuchProcess):  # that trial has just ended
                    getattr(cluster, kind)(index, seconds)
                    return injected.update([kind])
                eventually(lambda: cluster.trial_on(index))
        finally:
            lock.release()

    def victim(kind, order):
        for index in order:
            lock = cluster.busy[index if kind in ON_AGENTS else "service"]
            if (kind not in ON_AGENTS or cluster.trial_on(index)) and lock.acquire(blocking=False):
                return index, lock
        return None

    with ThreadPoolExecutor(len(cluster.busy)) as pool:
        for number, kind in enumerate(kinds):
            due, order = (
                int(0.7 * trials * number / faults),
                rng.sample(range(len(cluster.agents)), len(cluster.agents)),
            )
            eventually(lambda due=due: (now := status()) and now.counts["complete"] + now.counts["failed"] >= due, 300)
            index, lock = eventually(lambda kind=kind, order=order: victim(kind, order), 300)
            pending.append(pool.submit(inject, kind, index, rng.uniform(0.5, 2.5) * LEASE_SECONDS, lock))
            time.sleep(rng.uniform(0.3, 1))
        assert eventually(status).state == "running", "the sweep ended before the last fault"
    for future in pending:
        future.result()
    eventually(lambda: (now := status()) and now.state != "running", 60 + 5 * trials)
    return injected
