"""Audits an evaluation step that runs by layers. The step runs once, and each layer that is split is computed twice.

A layer that differs is checked again, or runs whole, so the present batch is right either way. What is left to decide
is whether the unaudited batches before it were.
"""

from contextvars import copy_context
from dataclasses import replace

from isobatch import dependence, precision
from isobatch.engine.audit import widened
from isobatch.engine.batch_run import BatchResult, BatchRun
from isobatch.engine.exactness import Exactness
from isobatch.engine.oom_retry import start_again
from isobatch.engine.ways import Way, Ways
from isobatch.step.runner import StepRunner


class LayerAudit:
    """Audits one batch, which is to run in `way`. All ranks must do so together."""

    def __init__(self, runner: StepRunner, exactness: Exactness, ways: Ways, way: Way, run: BatchRun) -> None:
        self._runner = runner
        self._ranks = runner.ranks
        self._exactness = exactness
        self._ways = ways
        self._way = way
        self._run = run
        assert run.loader.layer_splitter is not None
        self._splitter = run.loader.layer_splitter

    def run(self) -> BatchResult | None:
        """Run the batch and return its result. It is a late failure if a layer differs that unaudited batches cut."""
        run = self._run
        schedule = run.loader.audits
        had_news = schedule.has_news
        self._splitter.differing_layers.clear()
        result = self._ways.run(self._way, replace(run, repeats_calls=True))
        schedule.has_news = had_news  # The cuts that replace a layer's are new, and are no excuse for it.
        schedule.note_variations(self._splitter.variations)

        differing = set[str]().union(*self._ranks.gather(self._splitter.differing_layers))
        if not differing or schedule.unaudited_since is None or any(self._ranks.gather(schedule.has_news)):
            return result
        del result
        start_again(self._runner, run)
        if dependent := copy_context().run(self._unless_rounding, differing):
            self._exactness.record_late_failure(self._way.audited_mode, run, dependence.layer_differs(min(dependent)))
        return self._ways.run(self._way, replace(run, repeats_calls=True))

    def _unless_rounding(self, layers: set[str]) -> set[str]:
        """Return those of the layers that cannot be cut at a higher precision either, or all if none can be had."""
        for bits in [bits for bits in (64, 32) if bits > self._runner.bits]:
            try:
                with (
                    precision.without_tf32(),
                    widened(self._runner, self._run, bits) as wide,
                    self._splitter.checking_afresh(),
                ):
                    self._ways.run(self._way, replace(wide, repeats_calls=True))
                    return layers & self._splitter.uncut_layers
            except Exception:  # The step may insist on its own dtype, or the wider weights may not fit.
                continue
            finally:
                start_again(self._runner, self._run)
        return layers
