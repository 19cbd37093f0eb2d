"""Turns tables of real training results into search problems, each in a window that its seed crops at random."""

import csv
import gzip
import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

OWN_TABLES = Path(__file__).with_name("tables")
TASKSET_RANGES = {
    "learning_rate": (1e-8, 10),
    "one_minus_beta1": (1e-4, 1),
    "one_minus_beta2": (1e-6, 1),
    "epsilon": (1e-10, 1e3),
    "l1": (1e-8, 10),
    "l2": (1e-8, 10),
    "linear_decay": (1e-7, 1e-4),
    "exponential_decay": (1e-6, 1e-3),
}


@dataclass(frozen=True)
class Range:
    """Describes the values of one parameter."""

    low: float
    high: float
    is_log: bool = True
    is_integer: bool = False

    def value_at(self, share):
        """Return the number that lies that share of the way from `low` to `high`."""
        if self.is_log:
            return self.low * (self.high / self.low) ** share
        return self.low + (self.high - self.low) * share

    def cropped(self, rng, most):
        """Return the range with up to that share cut off each end."""
        if self.is_integer:
            return self
        low_cut, high_cut = rng.uniform(0, most, 2).tolist()
        return Range(self.value_at(low_cut), self.value_at(1 - high_cut), self.is_log)


LCBENCH_RANGES = {
    "batch_size": Range(16, 512),
    "learning_rate": Range(1e-4, 0.1),
    "momentum": Range(0.1, 0.99, is_log=False),
    "weight_decay": Range(1e-5, 0.1, is_log=False),
    "num_layers": Range(1, 5, is_log=False, is_integer=True),
    "max_units": Range(64, 1024),
    "max_dropout": Range(0, 1, is_log=False),
}


@dataclass(frozen=True)
class Problem:
    """Holds one search to replay. Lower values are better, and one that is not finite has diverged."""

    ranges: dict[str, Range]
    validations: int
    curve_of: Callable[[dict], list[float]]
    good_enough: float
    """A complete trial with this value, or a lower one, ends the search."""


def tasks(half, public_tables):
    """Return the tasks of the half "tune" or "report", by name. Each makes a `Problem` from a random generator."""
    index = ("tune", "report").index(half)
    own = ("seq2seq", "hubert")[index]
    found = {own: partial(own_problem, own)}
    if public_tables is None:
        return found
    networks = (("GRU128", "IRNN64"), ("LSTM128", "VRNN128"))[index]
    for network in networks:
        (file,) = (public_tables / "taskset").glob(f"*_{network}_*.json.gz")
        found[f"TaskSet {network}"] = partial(taskset_problem, file)
    found["LCBench"] = partial(lcbench_problem, public_tables / "yahpo_lcbench", index)
    found["StepLaw"] = partial(steplaw_problem, public_tables / "steplaw" / "dense_lr_bs_loss.csv", index)
    data_sets = (("car", "credit_g"), ("phoneme", "segment"))[index]
    files = [public_tables / "hpobench" / f"mlp_{name}.csv.gz" for name in data_sets]
    found["HPOBench"] = partial(hpobench_problem, files)
    return found


def own_problem(name, rng):
    """Return a problem on one of the tables that `tabulate_curves.py` has trained."""
    curves = {}
    for row in _read_csv(OWN_TABLES / f"{name}.csv"):
        batch, lr, *curve = map(float, row.values())
        curves[batch, lr] = curve
    return _grid_problem(curves, rng, tolerance=0.01)


def steplaw_problem(file, half, rng):
    """Return a problem on one of every second grid of StepLaw's."""
    grids = defaultdict(dict)
    for row in _read_csv(file):
        lr = 2 ** (round(2 * math.log2(float(row["lr"]))) / 2)  # The rates are half powers of two, spelt variously.
        grids[float(row["N"]), float(row["D"])][float(row["bs"]), lr] = [float(row["smooth loss"])]
    keys = sorted(grids)[half::2]
    return _grid_problem(grids[keys[rng.integers(len(keys))]], rng, tolerance=0.0025)


def hpobench_problem(files, rng):
    """Return a problem on the batches and rates of one network. Its value is the mean score, negated."""
    rows = _read_csv(files[rng.integers(len(files))])
    network = rows[rng.integers(len(rows))]
    curves = {}
    for row in rows:
        if all(row[name] == network[name] for name in ("alpha", "depth", "width")):
            score = np.mean([float(row[f"seed{seed}"]) for seed in range(5)])
            curves[float(row["batch_size"]), float(row["learning_rate_init"])] = [-float(score)]
    return _grid_problem(curves, rng, tolerance=0.01)


def taskset_problem(file, rng):
    """Return a problem on the rows in a window, about 650 of the 1,000. The best 1% of them are good enough."""
    ranges = {name: Range(*ends).cropped(rng, 0.05) for name, ends in TASKSET_RANGES.items()}
    rows = [
        (params, curve)
        for params, curve in _read_taskset(file)
        if all(ranges[name].low <= value <= ranges[name].high for name, value in params.items())
    ]
    final_values = [curve[-1] if np.isfinite(curve).all() else math.inf for _, curve in rows]
    return _table_problem(ranges, rows, sorted(final_values)[len(rows) // 100])


def lcbench_problem(folder, half, rng):
    """Return a problem on YAHPO's model of one of every second LCBench task. The value is the error in percent.

    The best 1% of 1,000 random points in the window are good enough.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(folder / "model.onnx", options)
    codes = json.loads((folder / "encoding.json").read_text())["OpenML_task_id"]
    task_ids = json.loads((folder / "config_space.json").read_text())["hyperparameters"][0]["choices"][half::2]
    task_code = codes[rng.choice(task_ids)]
    ranges = {name: whole.cropped(rng, 0.2) for name, whole in LCBENCH_RANGES.items()}

    def errors(rows):
        inputs = {"x_cat": np.full((len(rows), 1), task_code, np.int32), "x_cont": np.array(rows, np.float32)}
        return (100 - model.run(None, inputs)[0][:, 1]).tolist()

    def curve_of(params):
        return errors([[epoch, *(params[name] for name in ranges)] for epoch in range(5, 51, 5)])

    final_values = errors([[50, *random_params(ranges, rng).values()] for _ in range(1000)])
    return Problem(ranges, 10, curve_of, sorted(final_values)[10])


def random_params(ranges, rng):
    """Return a point that is drawn evenly from the ranges."""
    params = {}
    for name, span in ranges.items():
        params[name] = int(rng.integers(span.low, span.high + 1)) if span.is_integer else span.value_at(rng.random())
    return params


def _grid_problem(curves, rng, tolerance):
    """Return a problem on a grid of batches and rates, with 0 to 2 values cut off each end of both."""
    ranges = {}
    for axis, name in enumerate(("notional_batch", "lr")):
        values = sorted({cell[axis] for cell in curves})
        most = min(2, (len(values) - 3) // 2)
        values = values[rng.integers(most + 1) : len(values) - rng.integers(most + 1)]
        curves = {cell: curve for cell, curve in curves.items() if cell[axis] in values}
        half_step = (values[-1] / values[0]) ** (0.5 / (len(values) - 1))  # So that the outer cells are no smaller.
        ranges[name] = Range(values[0] / half_step, values[-1] * half_step)
    best = min(curve[-1] for curve in curves.values() if math.isfinite(curve[-1]))
    rows = [(dict(zip(ranges, cell, strict=True)), curve) for cell, curve in curves.items()]
    return _table_problem(ranges, rows, best + tolerance * abs(best))


def _table_problem(ranges, rows, good_enough):
    """Return the problem in which a trial gets the curve of the nearest row, on logarithmic scales."""
    widths = np.log([span.high / span.low for span in ranges.values()])

    def position(params):
        return np.log([params[name] for name in ranges]) / widths

    positions = np.array([position(params) for params, _ in rows])

    def curve_of(params):
        nearest = np.square(positions - position(params)).sum(axis=1).argmin()
        return rows[nearest][1]

    return Problem(ranges, len(rows[0][1]), curve_of, good_enough)


@cache
def _read_csv(file):
    with gzip.open(file, "rt") if file.suffix == ".gz" else file.open() as lines:
        return list(csv.DictReader(lines))


@cache
def _read_taskset(file):
    """Return each row's parameters, and every fifth of its validations."""
    rows = []
    for row in json.loads(gzip.decompress(file.read_bytes())):
        params = dict(row["hp"])
        for beta in ("beta1", "beta2"):
            params[f"one_minus_{beta}"] = 1 - params.pop(beta)
        rows.append((params, row["valid"]["loss"][5::5]))
    return rows
