"""Trains unchanged architectures from transformers and timm whole, cut, and in half the memory, and compares.

The reference is plain Lightning, or `split="never"` for a model that draws random numbers. The outcomes are:

- right: the weights' change, the buffers' change and the validation loss are each within 1e-4 of the reference's.
  Where float32 misses that, as when rounding flips a ReLU, float64 decides.
- refused: the trainer said that the model does not fit in half the memory.
- WRONG: any other result.
- CRASH: any other error.

It exits with 1 unless nothing is wrong, nothing crashes, and nine models in ten are right in half the memory.
"""

import argparse
import gc
import logging
import os
import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from functools import cache, partial

os.environ["HF_HUB_OFFLINE"] = "1"  # The libraries read this when they are imported.

import lightning
import torch

from catalogue_list import HALVES
from catalogue_training import Experiment
from common import begin

TOLERANCE = 1e-4
MICRO_BATCH = 5
MIN_RIGHT_IN_HALF = 0.9
WAYS = ("whole", "cut", "half")
OUTCOMES = ("right", "refused", "WRONG", "CRASH")


@dataclass
class Verdict:
    outcome: str
    mode: str | None = None
    note: str = ""
    needed_float64: bool = False

    def __str__(self):
        details = ", ".join(str(detail) for detail in (self.mode, self.note) if detail)
        return f"{self.outcome} ({details})" if details else self.outcome


def describe(error):
    """Return the error and the place that raised it, on one line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}: {' '.join(str(error).split())[:120]}"


def fit_with_isobatch(experiment, way, dtype):
    import isobatch  # Not at the top, so that --plain runs without it.

    half_the_memory = experiment.fixed_bytes + experiment.step_bytes // 2
    arguments = {
        "never": {"split": "never"},
        "whole": {},
        "cut": {"max_micro_batch": MICRO_BATCH},
        "half": {"memory_limit": half_the_memory * dtype.itemsize // torch.float32.itemsize},
    }
    return experiment.fit(isobatch.Trainer, dtype, **arguments[way])


def fit_reference(experiment, dtype):
    if experiment.is_random:
        return fit_with_isobatch(experiment, "never", dtype)
    return experiment.fit(lightning.Trainer, dtype)


def judge_way(experiment, way, reference):
    """Return the `Verdict` on one way of training. `reference` gives the result to match, for a dtype."""
    from isobatch import DoesNotFitError

    try:
        expected = reference(torch.float32)
    except Exception as error:
        return Verdict("CRASH", note=f"the reference: {describe(error)}")
    try:
        result = fit_with_isobatch(experiment, way, torch.float32)
    except Exception as error:
        is_refusal = way == "half" and isinstance(error, DoesNotFitError)
        return Verdict("refused") if is_refusal else Verdict("CRASH", note=describe(error))
    distance = result.distance_to(expected)
    if distance <= TOLERANCE:
        return Verdict("right", result.mode)
    return judge_in_float64(experiment, way, reference, Verdict("WRONG", result.mode, f"{distance:.0e} in float32"))


def judge_in_float64(experiment, way, reference, doubted):
    """Return the verdict that replaces float32's. Only agreement in float64 clears a model."""
    try:
        result = fit_with_isobatch(experiment, way, torch.float64)
        distance = result.distance_to(reference(torch.float64))
    except Exception as error:
        return Verdict("WRONG", doubted.mode, f"{doubted.note}, and in float64 {describe(error)}", needed_float64=True)
    outcome = "right" if distance <= TOLERANCE else "WRONG"
    other_mode = "" if result.mode == doubted.mode else f" as {result.mode}"
    return Verdict(outcome, doubted.mode, f"{doubted.note}, {distance:.0e} in float64{other_mode}", needed_float64=True)


def judge_model(entry):
    """Print the model's line, and return the verdict for each way."""
    start = time.perf_counter()
    experiment = Experiment(entry)
    reference = cache(partial(fit_reference, experiment))
    verdicts = {way: judge_way(experiment, way, reference) for way in WAYS}
    columns = "  ".join(f"{way}: {verdict!s:16}" for way, verdict in verdicts.items())
    print(f"{entry.task:14} {entry.name:29} {columns} {time.perf_counter() - start:5.1f} s", flush=True)
    return verdicts


def summarize(models):
    """Print the counts for each way, and return whether the catalogue passes."""
    print(f"\n{len(models)} models")
    outcomes = {way: Counter(verdicts[way].outcome for verdicts in models) for way in WAYS}
    for way in WAYS:
        modes = Counter(verdicts[way].mode for verdicts in models if verdicts[way].mode)
        in_float64 = sum(verdicts[way].needed_float64 for verdicts in models)
        counts = ", ".join(f"{outcomes[way][outcome]} {outcome}" for outcome in OUTCOMES)
        used = ", ".join(f"{count} {mode}" for mode, count in modes.most_common())
        print(f"{way:5}  {counts}; {in_float64} needed float64; modes: {used or 'none'}")
    has_failure = any(counts["WRONG"] or counts["CRASH"] for counts in outcomes.values())
    return not has_failure and outcomes["half"]["right"] >= MIN_RIGHT_IN_HALF * len(models)


def check_model(entry):
    """Print the model's line, and return whether plain Lightning trains it, and repeatably."""
    label = f"{entry.task:14} {entry.name:29}"
    try:
        experiment = Experiment(entry)
        start = time.perf_counter()
        result = experiment.fit(lightning.Trainer)
        seconds = time.perf_counter() - start
        is_repeatable = experiment.fit(lightning.Trainer).distance_to(result) == 0
        has_float64 = experiment.fit(lightning.Trainer, torch.float64).has_trained()
    except Exception as error:
        print(f"{label} CRASH ({describe(error)})", flush=True)
        return False
    is_sound = is_repeatable and result.has_trained()
    share = experiment.step_bytes / (experiment.step_bytes + experiment.fixed_bytes)
    notes = [f"{seconds:.2f} s a fit", f"{share:.0%} of the memory is the step's"]
    if experiment.is_random:
        notes.append("draws random numbers")
    if not has_float64:
        notes.append("float64 cannot decide")
    print(f"{label} {'sound' if is_sound else 'UNSOUND'}  {', '.join(notes)}", flush=True)
    return is_sound


def run_each(action, entries):
    results = []
    for entry in entries:
        # Freezing what is alive hides it from the collections that the trainer makes after each shortage.
        gc.collect()
        gc.freeze()
        results.append(action(entry))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only these models of the half")
    parser.add_argument("--half", choices=HALVES, default="both")
    parser.add_argument("--plain", action="store_true", help="check the models with plain Lightning, without isobatch")
    parser.add_argument("--list", action="store_true", help="print the models, and train nothing")
    options = parser.parse_args()
    entries = [entry for entry in HALVES[options.half] if entry.name in options.names or not options.names]
    if unknown := set(options.names) - {entry.name for entry in entries}:
        parser.error(f"--half {options.half} has no {', '.join(sorted(unknown))}. --list prints the names.")
    if options.list:
        print("\n".join(f"{entry.task:14} {entry.name}" for entry in entries))
        return True

    torch.set_num_threads(1)
    begin()
    logging.disable(logging.WARNING)
    if options.plain:
        sound = sum(run_each(check_model, entries))
        print(f"\n{sound} of {len(entries)} models are sound under plain Lightning")
        return sound == len(entries)
    return summarize(run_each(judge_model, entries))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
