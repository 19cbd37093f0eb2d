"""Writes a sweep of many trials straight into a database, which is far quicker than running them."""

import time

import numpy as np
from sqlalchemy import insert

from isosweep.storage import tables
from isosweep.storage.database import own_database
from isosweep.storage.tables import StoredTrial
from isosweep.storage.writer import Writer
from support import planted
from support.service import sweep

PARAMETERS = {
    "batch_size": {"values": [16, 32, 64, 128, 256]},
    "lr": planted.RANGES["lr"],
    "optimizer": {"values": ["adamw", "sgd", "lion"]},
    "momentum": {"min": 0.5, "max": 0.99, "when": {"optimizer": "sgd"}},
    "dropout": {"min": 0.0, "max": 0.5},
    "epochs": {"value": 12},
}


def store(database, name="large", count=1000, metrics=("train/loss", "val/acc", "grad_norm"), points=24):
    """Store a finished sweep of a program. Each tenth trial is pruned, and each fiftieth has failed."""
    keys = {"recipe": None, "program": "train.py", "training": {}, "metric": {"name": "val/loss"}}
    spec = sweep(name=name, parameters=PARAMETERS, run_cap=count, **keys)
    random = np.random.default_rng(0)
    trials = [_make_trial(spec.sample(number), number, random) for number in range(count)]
    curves = [_make_curves(trial, metrics, points, random) for trial in trials]
    for trial, own in zip(trials, curves, strict=True):
        trial.metrics = {metric: curve["y"][-1] for metric, curve in own.items()}

    with own_database(database) as engine:
        stored = Writer(engine).add_sweep(spec, name, None, first_trials=trials, state="finished")
        with engine.begin() as connection:
            rows = connection.execute(tables.trials.select().filter_by(sweep_id=stored.id).order_by("number")).all()
            connection.execute(insert(tables.attempts), [_make_attempt(name, row) for row in rows])
            for row, own in zip(rows, curves, strict=True):
                key = {"trial_id": row.id, "attempt": 1}
                connection.execute(insert(tables.curves), [key | {"name": n, "curve": c} for n, c in own.items()])
    return trials


def _make_trial(params, number, random):
    final = planted.loss(params["batch_size"], params["lr"], 0.5) + (params["dropout"] - 0.2) ** 2
    final += 0.15 * (params["optimizer"] == "sgd") + random.normal(0, 0.02)
    state = "failed" if number % 50 == 7 else "pruned" if number % 10 == 3 else "complete"
    epochs = np.arange(1, 13 if state == "complete" else 4)
    curve = (final + 2 * np.exp(-epochs / 2.5) + random.normal(0, 0.01, len(epochs))).tolist()
    return StoredTrial(
        id=0,
        run_id=f"{number:016x}",
        number=number,
        state=state,
        params=params,
        sampler="random",
        curve=curve,
        value=None if state == "failed" else min(curve),
        error="RuntimeError: the loss is not finite" if state == "failed" else None,
        updates=len(curve),
        attempts=1,
        agent=f"gpu-{number % 4}",
        device_seconds=5 * len(curve),
    )


def _make_curves(trial, metrics, points, random):
    x = np.linspace(1, len(trial.curve), points)
    shape = 0.8 * np.interp(x, range(1, len(trial.curve) + 1), trial.curve)
    steps = (x * 6400 / trial.params["batch_size"]).round().tolist()
    values = {name: (1 / (1 + shape) if "acc" in name else shape) * random.normal(1, 0.01, points) for name in metrics}
    return {name: {"axis": "updates", "x": steps, "y": y.tolist()} for name, y in values.items()}


def _make_attempt(name, row):
    start = time.time() - 86_400 + 62 * (row.number // 4)
    attempt = {"token": f"{name}-{row.id}", "trial_id": row.id, "agent": row.agent, "devices": 1, "ending": row.state}
    return attempt | {"started_at": start, "ended_at": start + row.device_seconds}
