"""Simulated agents against one controller: TPE over four parameters, three validations a trial, and pruning.

Each makes an agent's calls, and sleeps where that would train. Heartbeats are timed by the sender, and compared with
heartbeats to the same controller before it has any other work.
"""

import argparse
import asyncio
import math
import random
import secrets
import statistics
import sys
import time
from collections import Counter

import aiohttp

from isobatch import PROTOCOL
from isosweep.client.operator_client import OperatorClient
from isosweep.protocol.operator_api import ActionRequest, Submission
from isosweep.protocol.records import CLIENT_HEADER
from isosweep.sweepfile.schema import Sweep
from serving import peak_megabytes, serving

VALIDATIONS = 3


def sweep(name, trials):
    return Sweep(
        name=name,
        recipe="simulated:build",
        method="bayes",
        metric={"name": "loss"},
        run_cap=trials,
        parameters={
            "notional_batch": {"distribution": "q_log_uniform_values", "min": 16, "max": 4096, "q": 8},
            "lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 1},
            "dropout": {"min": 0.0, "max": 0.5},
            "optimizer": {"values": ["adam", "sgd"]},
        },
        early_terminate={"type": "hyperband", "min_iter": 2},
        training={"budget": {"updates": 300}, "validations": VALIDATIONS},
    )


class Crowd:
    def __init__(self, http, seconds):
        self.http, self.seconds = http, seconds
        self.beats, self.errors, self.holding, self.most_held = [], Counter(), 0, 0

    async def call(self, path, body, token=None):
        while True:
            try:
                async with self.http.post(path, json=body, headers={"Attempt-Token": token} if token else {}) as answer:
                    if answer.status == 409:
                        self.errors["lease lost"] += 1
                        return {"prune": True, "next_seconds": 1}
                    answer.raise_for_status()
                    return await answer.json() if answer.status == 200 else None
            except (aiohttp.ClientError, TimeoutError) as error:
                self.errors[f"{path}: {type(error).__name__}"] += 1

    async def lease(self, agent):
        return await self.call(
            "leases", {"agent": agent, "token": secrets.token_hex(16), "exit_when_done": True, "wait": 25}
        )

    async def beat(self, agent, token):
        started = time.monotonic()
        renewal = await self.call("attempt/heartbeat", {"agent": agent, "updates": 1, "seconds": 1}, token)
        self.beats.append(time.monotonic() - started)
        return renewal["next_seconds"]

    async def keep_beating(self, agent, token, ended):
        pause = 1
        while not (await asyncio.wait([ended], timeout=pause))[0]:
            pause = await self.beat(agent, token)

    async def work(self, name):
        agent, rng = {"id": name, "name": name}, random.Random(name)
        while not (reply := await self.lease(agent))["done"]:
            if (held := reply["assignment"]) is not None:
                self.holding += 1
                self.most_held = max(self.most_held, self.holding)
                training = asyncio.create_task(self.train(held, rng))
                await self.keep_beating(agent, held["token"], training)
                await self.call("attempt/outcome", training.result(), held["token"])
                self.holding -= 1

    async def train(self, held, rng):
        token, loss = held["token"], abs(math.log10(held["params"]["lr"]) + 3) + rng.random()
        await self.call("attempt/progress", {"plan": "simulated", "micro_batch": 8, "accumulation_steps": 2}, token)
        for step in range(VALIDATIONS):
            await asyncio.sleep(rng.uniform(0.5, 1.5) * self.seconds / VALIDATIONS)
            result = {"value": loss + 1 / (step + 1), "updates": 100 * (step + 1)}
            decisions = await self.call("attempt/reports", {"reports": [{"step": step, **result}]}, token)
            if decisions["pruned_at"] is not None:
                return {"state": "pruned", **result}
        return {"state": "complete", **result}


async def main(home, pid, options):
    operator, url = OperatorClient(home), home.address().url
    headers = {"Authorization": f"Bearer {home.stored_token('agent')}", CLIENT_HEADER: str(PROTOCOL)}
    timeout = aiohttp.ClientTimeout(45)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"{url}/v1/", headers=headers, connector=connector, timeout=timeout) as http:
        alone, crowd = Crowd(http, 0), Crowd(http, options.seconds)
        agent = {"id": "alone", "name": "alone"}
        operator.submit(Submission(sweep=sweep("idle", 1)))
        token = (await alone.lease(agent))["assignment"]["token"]
        for _ in range(500):
            await alone.beat(agent, token)
        operator.apply_action("cancel", ActionRequest())
        operator.submit(Submission(sweep=sweep("load", options.trials)))
        started = time.monotonic()
        await asyncio.gather(*(crowd.work(f"agent-{n}") for n in range(options.agents)))
    seconds, trials = time.monotonic() - started, operator.trials("load")
    expired, states = sum(trial.attempts - 1 for trial in trials), Counter(trial.state for trial in trials)
    idle, loaded = (statistics.quantiles(each.beats, n=100) for each in (alone, crowd))
    print(f"{len(trials)} trials in {seconds:.0f} s: {dict(states)}; at most {crowd.most_held} held at once")
    print(f"errors: {dict(crowd.errors)}; leases expired: {expired}")
    print(f"{len(crowd.beats)} heartbeats: median {1000 * loaded[49]:.1f} ms, p99 {1000 * loaded[98]:.0f} ms")
    print(f"median / an idle controller's: {loaded[49] / idle[49]:.1f}")
    print(f"the controller's peak memory: {peak_megabytes(pid):.0f} MB")
    return bool(crowd.errors or expired or len(trials) != options.trials)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=500)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=90, help="How long a whole trial trains, on average.")
    parser.add_argument("--db", help="Default: SQLite.")
    arguments = parser.parse_args()
    with serving(*([f"--db={arguments.db}"] if arguments.db else [])) as (state, process):
        sys.exit(asyncio.run(main(state, process, arguments)))
