"""Runs each cut batch with an audit or without, as its schedule says, and acts on an audit that has failed."""

import math
from collections.abc import Hashable
from contextvars import copy_context

from isobatch import dependence, rng
from isobatch.batches.padding import guess_targets
from isobatch.dependence import AuditFailed, ModeRejected
from isobatch.engine.audit import Audit
from isobatch.engine.batch_run import BatchResult, BatchRun
from isobatch.engine.exactness import Exactness
from isobatch.engine.layer_audit import LayerAudit
from isobatch.engine.oom_retry import start_again
from isobatch.engine.step_check import StepProfile
from isobatch.engine.ways import Way, Ways
from isobatch.step.runner import StepRunner


class Auditor:
    """Runs a batch in the way that was chosen, with an audit if one is due. All ranks must call it together."""

    def __init__(self, runner: StepRunner, ways: Ways, exactness: Exactness) -> None:
        self._runner = runner
        self._ranks = runner.ranks
        self._ways = ways
        self._exactness = exactness

    def run(self, way: Way, run: BatchRun) -> BatchResult | None:
        """Run the batch and return its result, or None if it must be cut. Audit it if it is cut and that is due."""
        is_cut = way.splits_layers or way is Way.STEP or (way is Way.WHOLE and run.part_input.recomputes)
        if not is_cut:
            if run.step.is_last and run.loader.audits.is_overdue_at_end(run.step.update):
                self.audit_earlier_updates(run)
            return self._ways.run(way, run)
        schedule = run.loader.audits
        schedule.start_batch()
        schedule.note_variations([tuple(layer.training for layer in self._runner.layers.values())])
        if not self._is_audit_due(way, run):
            result = self._ways.run(way, run)
            if result is None:
                return None
            schedule.has_news = schedule.has_news or not math.isfinite(result.loss or 0)
            if not self._is_audit_due(way, run):
                schedule.record_skip(run.step.update, way.audited_mode)
                return result
            del result
            start_again(self._runner, run)

        if way.splits_layers and not run.step_input.is_training:
            result = LayerAudit(self._runner, self._exactness, self._ways, way, run).run()
            has_passed = True
        else:
            audit = Audit(self._runner, self._ways, way, run)
            result = audit.run()
            has_passed = audit.has_passed
        if result is not None and has_passed:
            schedule.record_pass(self._plan_of(way, run))
        elif result is not None:
            schedule.record_skip(run.step.update, way.audited_mode)
        return result

    def audit_earlier_updates(self, run: BatchRun) -> None:
        """Audit the mode in which the unaudited updates were cut, whichever mode the present batch will use."""
        schedule = run.loader.audits
        schedule.is_resumed = False
        way = Way.STEP if schedule.unaudited_mode == "step" else Way.OFFLOAD_WITH_LAYERS
        can_be_cut = way is not Way.STEP or run.can_run_by_step
        run.snapshot = run.snapshot.retake(is_thorough=True)
        while can_be_cut and run.step_input.total_rows > 1 and schedule.unaudited_since is not None:
            audit = Audit(self._runner, self._ways, way, run.for_audit(None).cut_at_least_once())
            try:
                with rng.isolated():
                    copy_context().run(audit.run)
                schedule.unaudited_since = None if audit.has_passed else schedule.unaudited_since
                return
            except ModeRejected as rejection:
                if rejection.dependence is None:
                    return
                if not self._guess_again(way, run, rejection):
                    self._exactness.record_late_failure(schedule.unaudited_mode, run, rejection.dependence)
            finally:
                start_again(self._runner, run)

    def _is_audit_due(self, way: Way, run: BatchRun) -> bool:
        is_due = run.loader.audits.is_due(self._plan_of(way, run), run.step.update, run.step.is_last)
        return any(self._ranks.gather(is_due))

    def _plan_of(self, way: Way, run: BatchRun) -> Hashable:
        """Return a value that changes whenever the loader's batches come to be cut in another way."""
        loader = run.loader
        limits = None if loader.splitter is None else (loader.splitter.max_size, loader.splitter.oom_limits)
        fit = loader.fits.get((way.splits_layers, way.mode == "offload")) if way.splits_layers else None
        layer_limits = None if fit is None else (fit.parts.max_rows, fit.recomputes)
        guesses = (loader.layout.time_first_paths, loader.step_profile.target_guess)
        return way, limits, layer_limits, loader.recomputes, guesses

    def may_try_again(self, way: Way, run: BatchRun, rejection: ModeRejected) -> bool:
        """Record what a rejection says of earlier updates. Return True if the way may yet do, with another guess."""
        if isinstance(rejection, AuditFailed) and not any(self._ranks.gather(run.loader.audits.has_news)):
            assert rejection.dependence is not None
            self._exactness.record_late_failure(way.audited_mode, run, rejection.dependence)
        if self._guess_again(way, run, rejection):
            return True
        found = rejection.dependence
        if found is not None and not found.is_error:
            # What the guard has just seen was not in those updates, and most likely is the cause. A run that can go
            # back need not rely on that.
            self._exactness.go_back_if_possible(way.audited_mode, run, found)
        if found is not None:
            run.loader.audits.unaudited_since = None
        return False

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
