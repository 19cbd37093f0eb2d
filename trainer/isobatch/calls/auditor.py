"""Has a cut call audited when that is due, and acts on an audit that has failed."""

from contextlib import suppress

from isobatch.calls.audit import AuditDoesNotFit, CallAudit
from isobatch.calls.fitting import CallFitter
from isobatch.calls.runner import CallRunner, Pass
from isobatch.dependence import Dependence
from isobatch.errors import LateAuditError, note_once

_MODE = "layers"


class CallAuditor:
    """Runs one call, which is part of that update, in a way that fits and is exact."""

    def __init__(self, runner: CallRunner, fitter: CallFitter, update: int, is_last: bool) -> None:
        self._is_last = is_last
        self._runner = runner
        self._fitter = fitter
        self._update = update
        self._state = runner.state
        self._schedule = runner.state.audits

    def run(self) -> Pass:
        """Return the pass that counts. Raises `LateAuditError` if calls that were not audited may have been wrong."""
        schedule = self._schedule
        schedule.start_batch()
        audited_plan = None
        while True:
            result = self._fitter.run()
            plan = (self._state.max_rows, self._state.chunks_output, self._runner.options.max_micro_batch)
            is_resumed, schedule.is_resumed = schedule.is_resumed, False
            if is_resumed and not result.cut_layers:  # The earlier run's cut calls still need their audit.
                del result
                self._audit_halves()
                continue
            if result.splitter is None or not result.cut_layers or plan == audited_plan:
                return result
            schedule.has_news = schedule.has_news or result.splitter.has_new_cut
            modes = tuple(layer.training for layer in self._runner.call.layers.values())
            schedule.note_variations([modes, *result.splitter.variations])
            if not schedule.is_due(plan, self._update, self._is_last):
                schedule.record_skip(self._update, _MODE)
                self._state.unaudited_layers = result.cut_layers - self._state.layer_splitter.uncut_layers
                return result
            cut_layers = result.cut_layers
            del result
            self._fitter.start_again()
            audited_plan = plan if self._audit(plan, cut_layers) else None
            self._fitter.start_again()

    def _audit(self, plan: tuple[object, ...], cut_layers: set[str]) -> bool:
        """Return whether the call may be cut as planned. Otherwise the plan has been changed."""
        audit = CallAudit(self._runner, self._fitter.part_rows, cut_layers)
        try:
            found = audit.run()
        except AuditDoesNotFit:
            self._fitter.cut_after_failure()
            return False
        if found is not None:
            self._rule_out_parts(found)
        elif audit.is_finite:
            self._schedule.record_pass(plan)
            self._state.inherited_layers = set()
        else:
            self._schedule.record_skip(self._update, _MODE)
        return found is None

    def _audit_halves(self) -> None:
        """Audit a call that need not be cut, as if it were cut in two."""
        self._fitter.start_again()
        found = None
        with suppress(AuditDoesNotFit):
            found = CallAudit(self._runner, max(1, self._fitter.part_rows // 2), set()).run()
            if found is None:
                self._schedule.unaudited_since = None
                self._state.inherited_layers = set()
        if found is not None:
            self._rule_out_parts(found)
        self._fitter.start_again()

    def _rule_out_parts(self, found: Dependence) -> None:
        name = self._runner.call.name
        since = self._schedule.unaudited_since
        failed_modes = self._runner.options.failed_modes
        # What the guard has just seen was not in the earlier calls. A run that can go back need not rely on that.
        if since is not None and (failed_modes is not None or not self._schedule.has_news):
            raise LateAuditError(
                f"A call of {name} has failed its audit, because {found.cause}. The calls since update {since} were "
                "cut in the same way and not audited, so they may have been wrong. Run again with split='offload' and "
                "no max_micro_batch.",
                since,
                (*(failed_modes or ()), _MODE),
                found.cause,
            )
        self._schedule.unaudited_since = None
        self._state.why_not_cut = found.cause
        note_once(f"{name} runs on the whole batch, and is offloaded if need be, because {found.cause}.")
