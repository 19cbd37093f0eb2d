"""A program's W&B run: the one that it opens itself, or else one that is kept for it."""

from pathlib import Path
from typing import Any

from isosweep.protocol.agent_api import Cause
from isosweep.protocol.records import TrialRecord
from isosweep.tracking import wandb_client
from isosweep.tracking.history import History
from isosweep.tracking.wandb_client import FinishTimeout
from isosweep.tracking.wandb_exporter import Run
from isosweep.trial.messages import Job


class Tracker:
    def __init__(self, job: Job, scratch: Path) -> None:
        assert job.tracking is not None
        self._job, self._tracking = job, job.tracking
        self._history = History(scratch, job.tracking.attempt)
        self._facts: dict[str, Any] = {"git_commit": job.tracking.commit, "agent": job.agent}
        self._ours: Run | None = None
        self._cutoff: FinishTimeout | None = None
        self._has_its_own = self._is_online = False

    def opening(self) -> dict[str, Any]:
        """The arguments for its `wandb.init`: `fixed` replace its own, and `defaults` give way to them."""
        sweep, tracking = self._job.sweep, self._tracking
        if self._ours is not None:
            self._ours.finish(None)
        self._ours, self._has_its_own = None, True
        self.closed()
        self._cutoff = None
        # With a native sweep the client takes these from the environment, and warns if it is given them too.
        place = {"id": tracking.run_id, **wandb_client.run_project(sweep, tracking)}
        fixed = dict.fromkeys(place) if tracking.sweep_id else place
        return {
            "fixed": {**fixed, "resume": "allow"},
            "defaults": wandb_client.default_run_name(sweep, self._job.number),
            "tags": wandb_client.run_tags(tracking.attempt),
        }

    def opened(self, about: dict[str, Any], config: dict[str, Any], is_online: bool) -> None:
        self._history.add(open=about | {"commit": about.get("commit") or self._tracking.commit})
        self._history.add(config=config)
        self._is_online = is_online

    def missing_rows(self, summary: dict[str, Any]) -> dict[str, Any]:
        return self._history.missing_rows(summary)

    def define(self, arguments: dict[str, Any]) -> None:
        self._history.add(define=arguments)

    def configure(self, fields: dict[str, Any]) -> None:
        self._facts |= fields
        if self._ours is not None:
            self._ours.configure(fields)

    def log(self, values: dict[str, Any], is_tracked: bool, progress: int, **place: int | None) -> dict[str, int]:
        """Returns what the program must log beside them. They are not `is_tracked` if it has no run open."""
        if is_tracked or self._has_its_own:
            return self._history.log(values, **place)
        self._our_run().log(values, values.get("trainer/global_step", progress))
        return {}

    def closing(self, theirs: dict[str, Any], value: float | None, tags: list[str]) -> dict[str, Any]:
        """What it must add to its run's `summary` and `tags`."""
        sweep, ours = self._job.sweep, wandb_client.sweep_config(self._job.sweep, self._facts)
        self._history.add(config=theirs["config"])
        self._history.add(summary={name: item for name, item in theirs["summary"].items() if name[:1] != "_"} | ours)
        self._history.add(tags=theirs["tags"] + tags)
        self._cutoff = FinishTimeout() if self._is_online else None
        return {"summary": ours | ({} if value is None else {sweep.objective.name: value}), "tags": tags}

    def closed(self) -> bool:
        """Returns whether W&B had to be cut off."""
        if self._cutoff is not None:
            self._cutoff.cancel()
        return self._cutoff is not None and self._cutoff.has_fired

    def finish(self, outcome: TrialRecord | None, cause: Cause | None = None) -> None:
        """A trial that has ended gets a run even if the program logged nothing."""
        self.closed()
        if self._ours is not None or (outcome is not None and not self._has_its_own):
            self._our_run().finish(outcome, cause)

    def _our_run(self) -> Run:
        if self._ours is None:
            job = self._job
            self._ours = Run(job.sweep, job.number, job.params, self._tracking, job.folder, self._history)
            self._ours.configure(self._facts)
        return self._ours
