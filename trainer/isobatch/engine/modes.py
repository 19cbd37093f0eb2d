"""Chooses how to run each batch: whole, by steps, by layers or with offloading, and has its choice audited."""

import logging
import math
import warnings

from isobatch import dependence, precision
from isobatch.dependence import ModeRejected
from isobatch.engine.auditor import Auditor
from isobatch.engine.batch_run import BatchResult, BatchRun
from isobatch.engine.exactness import Exactness
from isobatch.engine.oom_retry import start_again
from isobatch.engine.planner import Planner
from isobatch.engine.ways import Way, Ways
from isobatch.errors import UsageError
from isobatch.step.runner import StepRunner

log = logging.getLogger("isobatch")

_RUNS_ONCE = {"layers": "with its layers in parts", "offload": "with what it saves for backward offloaded"}


class Modes:
    """Runs batches in the cheapest way that is exact and fits."""

    def __init__(self, runner: StepRunner, planner: Planner) -> None:
        self.exactness = Exactness(runner)
        self._ways = Ways(runner, planner)
        self._auditor = Auditor(runner, self._ways, self.exactness)
        self._runner = runner
        self._ranks = runner.ranks
        self._options = runner.options

    def run(self, run: BatchRun) -> BatchResult:
        """Run a batch on all ranks, and leave its gradient on the parameters."""
        if run.loader.audits.is_resumed:
            self._auditor.audit_earlier_updates(run)
        while True:
            way = self._choose(run)
            try:
                result = self._auditor.run(way, run)
            except ModeRejected as rejection:
                result = None
                self._reject(way, run, rejection)
            if result is not None:
                break
            start_again(self._runner, run)
        self.exactness.record(way, run, result)
        if run.step_input.is_training:
            self._explain(run, result)
        return result

    def choose_without_training(self, run: BatchRun, world_size: int) -> str:
        """Return the mode that a batch would start with on that many ranks. It is run only if `step` will not do."""
        way = self._choose(run)
        if world_size > 1 and way is Way.WHOLE and self._options.split != "never":
            way = self._candidates(run)[0]
        try:
            if way is Way.STEP:
                self._ways.check_step(run)
        except ModeRejected as rejection:
            self._reject(way, run, rejection)
            way = Way.LAYERS
        if world_size > 1 or (way.mode in ("whole", "step") and not run.loader.has_unfit_row):
            return way.mode
        with warnings.catch_warnings(), self._runner.leaving_no_trace():
            warnings.simplefilter("ignore")
            return self.run(run).mode

    def _choose(self, run: BatchRun) -> Way:
        splitter = run.splitter
        if self._ranks.size == 1:
            if splitter is None:
                return Way.FORCED_STEP  # The batch is empty.
            batch = run.step_input.batch
            run.max_rows = splitter.max_rows(batch)
            is_one_part = len(splitter.split(batch)) == 1 and (splitter.group == 1 or run.max_rows >= len(batch))
            is_known_to_fail = run.loader.too_many_elements < math.inf and run.elements >= run.loader.too_many_elements
            if is_one_part and not is_known_to_fail and self._options.split != "offload":
                return Way.WHOLE
        while True:
            for way in self._candidates(run):
                if way.value not in run.loader.rejections:
                    return way
            if self._allows_inexact_split(run):
                return Way.FORCED_STEP

    def _candidates(self, run: BatchRun) -> list[Way]:
        """Return the ways that may run a batch which is not run whole, the cheapest first."""
        split = self._options.split
        batch = run.step_input.batch
        if split == "step":
            if not run.is_splittable:
                raise UsageError(batch.why_unsplittable or "Another rank cannot split its batch.")
            return [Way.FORCED_STEP]
        if split == "never":
            return [] if self._ranks.size == 1 else [Way.LAYERS]

        offloading = [Way.OFFLOAD, Way.OFFLOAD_WITH_LAYERS]
        if run.has_row_limit:
            offloading.reverse()
        ways = {"layers": [Way.LAYERS], "offload": offloading}.get(split, [Way.LAYERS, *offloading])
        cannot_be_checked = run.has_lone_row and not batch.counts_targets
        if split == "auto" and run.can_run_by_step and not cannot_be_checked:
            # Without backward, splitting by layers costs nothing more, and runs the step only once.
            is_adapted = batch.counts_targets or batch.has_split_batch or batch.has_graphs
            prefers_layers = not run.step_input.is_training and self._ranks.size == 1 and not is_adapted
            ways.insert(1 if prefers_layers else 0, Way.STEP)
        for way in ways:
            if self.exactness.has_failed_earlier(way.audited_mode, run):
                run.loader.rejections[way.value] = ModeRejected(dependence.failed_earlier(way.audited_mode))
        return ways

    def _reject(self, way: Way, run: BatchRun, rejection: ModeRejected) -> None:
        """Record that a way cannot be used for the loader."""
        found = rejection.dependence
        if self._auditor.may_try_again(way, run, rejection):
            return
        kept = ModeRejected(found, rejection.shortage)  # The original's traceback holds the pass's tensors.
        rejected = [way]
        if way is Way.WHOLE:
            run.loader.too_many_elements = run.elements
            rejected = [Way.STEP, Way.FORCED_STEP] if found is None and len(run.step_input.batch) == 1 else []
        elif way.splits_layers and found is not None:
            rejected = [Way.LAYERS, Way.OFFLOAD_WITH_LAYERS]
        for each in rejected:
            run.loader.rejections[each.value] = kept
        if found is not None:
            log.debug("%s is not used, because %s.", way.value, found.cause)

    def _allows_inexact_split(self, run: BatchRun) -> bool:
        """Act when no way is left. Return False if one has become possible again, and raise if none may be used."""
        loader = run.loader
        found = loader.dependence
        if found is None or Way.FORCED_STEP.value in loader.rejections:
            raise self.exactness.does_not_fit_error(run)
        if loader.is_inexact:
            return True
        if any(self._ranks.gather(self._runner.memory.wait_for_other_processes())):
            loader.forget_shortages()
            return False
        self.exactness.accept_or_refuse(run, found)
        if found.logged:  # The weights are still guarded and audited.
            loader.inexact_logs.update(found.logged)
            del loader.rejections[Way.STEP.value]
            return False
        loader.is_inexact = True
        return True

    def _explain(self, run: BatchRun, result: BatchResult) -> None:
        """Say once why training is slower than it might be."""
        found = run.loader.dependence
        how = _RUNS_ONCE.get(result.mode)
        if result.mode == "layers" and result.max_part_rows is None:
            how = "with no layer that can be cut"
        if run.has_run_out_of_memory:
            parts = f"in {result.micro_batches} micro-batch(es)"
            log.info("Ran out of memory, and ran the same batch again %s.", how or parts)
        if found is not None and how is not None:
            self.exactness.say_once(f"The step runs on the whole batch, {how}, because {found.cause}.")
        if precision.could_be_faster(self._runner.device, self._runner.runtime.bits):
            advice = self._runner.runtime.advice
            self.exactness.say_once(
                f"This GPU has faster arithmetic, which rounds more. For bf16 use {advice.bf16}, and for TF32 "
                f"{advice.tf32}. A sweep file has `tf32` under `training`, and for a recipe `precision`."
            )
