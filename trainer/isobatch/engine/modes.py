"""Chooses how to run each batch: whole, by steps, by layers or with offloading, and has its choice audited."""

import logging
import math
import warnings
from collections.abc import Hashable
from contextvars import copy_context

from isobatch import dependence, precision, rng
from isobatch.batches.padding import guess_targets
from isobatch.dependence import AuditFailed, Dependence, ModeRejected
from isobatch.distributed import Ranks
from isobatch.engine.audit import Audit
from isobatch.engine.batch_run import BatchResult, BatchRun
from isobatch.engine.exactness import Exactness
from isobatch.engine.gradients import NonFiniteGuard
from isobatch.engine.oom_retry import start_again
from isobatch.engine.planner import Planner
from isobatch.engine.step_check import StepProfile
from isobatch.engine.ways import Way, Ways
from isobatch.errors import DoesNotFitError, InexactSplitError, UsageError
from isobatch.step.runner import StepRunner

log = logging.getLogger("isobatch")

_RUNS_ONCE = {"layers": "with its layers in parts", "offload": "with what it saves for backward offloaded"}


class Modes:
    """Runs batches in the cheapest way that is exact and fits."""

    def __init__(self, runner: StepRunner, planner: Planner, ranks: Ranks, guard: NonFiniteGuard) -> None:
        self.exactness = Exactness(runner, ranks)
        self._ways = Ways(runner, planner, ranks)
        self._runner = runner
        self._ranks = ranks
        self._guard = guard
        self._options = runner.options

    def run(self, run: BatchRun) -> BatchResult:
        """Run a batch on all ranks, and leave its gradient on the parameters."""
        if run.loader.audits.is_resumed:
            self._audit_earlier_updates(run)
        while True:
            way = self._choose(run)
            run.loader.audits.start_batch()
            try:
                result = self._run_audited(way, run)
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
            way = self._ladder(run)[0]
        try:
            if way is Way.STEP:
                self._ways.check_step(run)
        except ModeRejected as rejection:
            self._reject(way, run, rejection)
            way = Way.LAYERS
        if world_size > 1 or (way.mode in ("whole", "step") and not run.loader.has_unfit_row):
            return way.mode
        with warnings.catch_warnings(action="ignore"), self._runner.leaving_no_trace():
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
            for way in self._ladder(run):
                if way.value not in run.loader.rejections:
                    return way
            if self._allows_inexact_split(run):
                return Way.FORCED_STEP

    def _ladder(self, run: BatchRun) -> list[Way]:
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
        if split == "auto" and (run.is_splittable or self._may_share_fields(run)) and not cannot_be_checked:
            # Without backward, splitting by layers costs nothing more, and runs the step only once.
            is_adapted = batch.counts_targets or batch.has_split_batch or batch.has_graphs
            prefers_layers = not run.step_input.is_training and self._ranks.size == 1 and not is_adapted
            ways.insert(1 if prefers_layers else 0, Way.STEP)
        for way in ways if run.step_input.is_training else ():
            if _audited_name(way) in (self._options.failed_modes or ()):
                run.loader.rejections[way.value] = ModeRejected(dependence.FAILED_EARLIER)
        return ways

    def _may_share_fields(self, run: BatchRun) -> bool:
        """Return whether each micro-batch may be given all of the fields that have another length than the rows."""
        longest = run.step_input.batch.longest_shared_field
        return self._ranks.size == 1 and longest is not None and (longest <= run.max_rows or not run.has_row_limit)

    def _run_audited(self, way: Way, run: BatchRun) -> BatchResult | None:
        """Do as `Ways.run` does, and audit the batch if it is cut and that is due."""
        is_cut = way.splits_layers or way is Way.STEP or (way is Way.WHOLE and run.part_input.recomputes)
        if not is_cut:
            return self._ways.run(way, run)
        schedule = run.loader.audits
        if not self._is_audit_due(way, run):
            result = self._ways.run(way, run)
            if result is None:
                return None
            schedule.has_news = schedule.has_news or not math.isfinite(result.loss or 0)
            if not self._is_audit_due(way, run):
                schedule.record_skip(run.update, _audited_name(way))
                return result
            del result
            start_again(self._runner, run)

        if way.splits_layers and not run.step_input.is_training:
            result = self._ways.run(way, run.with_repeated_calls())
            has_passed = True
        else:
            audit = Audit(self._runner, self._ranks, self._guard, self._ways, way, run)
            result = audit.run()
            has_passed = audit.has_passed
        if result is not None and has_passed:
            schedule.record_pass(self._plan_of(way, run))
        elif result is not None:
            schedule.record_skip(run.update, _audited_name(way))
        return result

    def _audit_earlier_updates(self, run: BatchRun) -> None:
        """Audit the mode in which updates before the checkpoint were cut, whichever mode this machine will use."""
        schedule = run.loader.audits
        schedule.is_resumed = False
        way = Way.STEP if schedule.unaudited_mode == "step" else Way.OFFLOAD_WITH_LAYERS
        can_be_cut = way is not Way.STEP or run.is_splittable or self._may_share_fields(run)
        while can_be_cut and schedule.unaudited_since is not None:
            audit = Audit(
                self._runner, self._ranks, self._guard, self._ways, way, run.for_audit(None).cut_at_least_once()
            )
            try:
                with rng.isolated():
                    copy_context().run(audit.run)
                schedule.unaudited_since = None if audit.has_passed else schedule.unaudited_since
                return
            except ModeRejected as rejection:
                if rejection.dependence is None:
                    return
                if not self._guess_again(way, run, rejection):
                    self.exactness.record_late_failure(schedule.unaudited_mode, run, rejection.dependence)
            finally:
                start_again(self._runner, run)

    def _is_audit_due(self, way: Way, run: BatchRun) -> bool:
        return any(self._ranks.gather(run.loader.audits.is_due(self._plan_of(way, run), run.update, run.is_last)))

    def _plan_of(self, way: Way, run: BatchRun) -> Hashable:
        """Return a value that changes whenever the loader's batches come to be cut in another way."""
        loader = run.loader
        limits = None if loader.splitter is None else (loader.splitter.max_size, loader.splitter.oom_limits)
        fit = loader.fits.get((way.splits_layers, way.mode == "offload")) if way.splits_layers else None
        layer_limits = None if fit is None else (fit.parts.max_rows, fit.recomputes)
        modes = tuple(layer.training for layer in self._runner.layers.values())
        return (
            way,
            limits,
            layer_limits,
            loader.recomputes,
            loader.layout.time_first_paths,
            loader.step_profile.target_guess,
            modes,
        )

    def _reject(self, way: Way, run: BatchRun, rejection: ModeRejected) -> None:
        """Record that a way cannot be used for the loader."""
        found = rejection.dependence
        is_late = isinstance(rejection, AuditFailed) and not any(self._ranks.gather(run.loader.audits.has_news))
        if is_late:
            assert found is not None
            self.exactness.record_late_failure(_audited_name(way), run, found)
        if self._guess_again(way, run, rejection):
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
            run.loader.audits.unaudited_since = None  # What the guard has just seen was not in those updates.
            log.debug("%s is not used, because %s.", way.value, found.cause)

    def _guess_again(self, way: Way, run: BatchRun, rejection: ModeRejected) -> bool:
        """Change a guess that may be why two passes gave other numbers. Return False if there is none left."""
        if not isinstance(rejection, AuditFailed) and rejection.dependence != dependence.NOT_A_MEAN:
            return False
        loader = run.loader
        profile = loader.step_profile
        outside = self._runner.outside_numbers
        if not outside.affect_step and any(self._ranks.gather(bool(run.snapshot.changed_outside_numbers()))):
            outside.affect_step = True
            loader.step_profile = StepProfile(target_guess=profile.target_guess)
            return True
        if way is not Way.STEP or not any(self._ranks.gather(profile.has_opaque_loss)):
            return False
        if loader.target_guesses is None:
            loader.target_guesses = self._ranks.broadcast(guess_targets(run.step_input.batch.data))
        if not loader.target_guesses:
            return False
        loader.step_profile = StepProfile(target_guess=loader.target_guesses.pop(0))
        return True

    def _allows_inexact_split(self, run: BatchRun) -> bool:
        """Act when no way is left. Return False if one has become possible again, and raise if none may be used."""
        loader = run.loader
        found = loader.dependence
        if found is None or Way.FORCED_STEP.value in loader.rejections:
            raise self._does_not_fit_error(run)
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

    def _does_not_fit_error(self, run: BatchRun) -> DoesNotFitError:
        split = self._options.split
        rejections = run.loader.rejections.values()
        if split == "never":
            return DoesNotFitError(
                'The batch does not fit in memory, and split="never" keeps it whole. Leave that out.'
            )
        if shortage := next((each.shortage for each in rejections if each.shortage), None):
            return DoesNotFitError(shortage)
        found: Dependence | None = next((each.dependence for each in rejections if each.dependence), None)
        remedy = "Use a device with more memory, or a smaller batch."
        if split != "auto":
            remedy = f'Leave out split="{split}".'
        elif run.step_input.batch.why_unsplittable:
            remedy = f"{remedy} {run.step_input.batch.why_unsplittable}"
        if found is not None:
            return InexactSplitError(f"No exact way to run the batch is left, because {found.cause}. {remedy}")
        return DoesNotFitError(f"The step does not fit in memory when it runs on the whole batch. {remedy}")

    def _explain(self, run: BatchRun, result: BatchResult) -> None:
        """Say once why training is slower than it might be."""
        found = run.loader.dependence
        if found is not None and result.mode in _RUNS_ONCE:
            self.exactness.say_once(
                f"The step runs on the whole batch, {_RUNS_ONCE[result.mode]}, because {found.cause}."
            )
        if run.has_run_out_of_memory:
            log.info("Ran out of memory, and ran the same batch again in %d micro-batch(es).", result.micro_batches)
        if precision.could_be_faster(self._runner.module):
            self.exactness.say_once(precision.FASTER_PRECISIONS)


def _audited_name(way: Way) -> str:
    """Return the name by which a failed audit rules the way out."""
    return "layers" if way.splits_layers else way.mode
