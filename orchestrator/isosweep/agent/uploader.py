"""Keeping a lease alive and delivering a trial's news, so that training never waits for an absent controller."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from isosweep.agent.checkpoints import CheckpointUpload
from isosweep.agent.context import CHECK_SECONDS, Context, Stopped
from isosweep.agent.log_buffer import LogBuffer
from isosweep.client.connection import NotStored, TooLarge, Unreachable
from isosweep.errors import InputError
from isosweep.protocol.agent_api import Assignment, Heartbeat, Progress, Report
from isosweep.remote_checkpoints import StoreError
from isosweep.settings import redacted

_RETRY_SECONDS = 0.5
_LOG_SECONDS = 1
_TRIM_SECONDS = 0.05
_HISTORY_SECONDS = 1
"""How long a checkpoint waits for the rows that were logged before it, which a resumed trial will not log again."""
_UPLOAD_PAUSE_SECONDS = 30
"""The longest pause between two tries of an upload."""
_LAST_UPLOAD_SECONDS = 60
"""How long the upload of an ended attempt's checkpoint may go on failing."""
_BATCH_METRICS = 2000
"""How many metrics the reports in one request may have together, which keeps it under a proxy's usual limit."""


@dataclass(eq=False)
class _Upload:
    parcel: CheckpointUpload
    news_before: int
    """How many reports and other messages had been posted. A checkpoint is never ahead of the reports before it."""
    history_before: int
    posted_at: float
    failures: int = 0
    failing_since: float | None = None


class Uploader:
    """Heartbeats, reports, checkpoints and logs each have a thread, so that no stream of one holds another back."""

    def __init__(self, context: Context, assignment: Assignment, log: Path) -> None:
        self._context, self._assignment = context, assignment
        self.logbook = LogBuffer(log, context.client, assignment.token, self.warn)
        self._news: deque[Progress | Report] = deque()
        self._news_sent = 0
        self._uploads: list[_Upload] = []
        self._warned: set[str] = set()
        self._ended_at: float | None = None
        self._has_sent_logs = False
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._error: BaseException | None = None
        self.seconds = assignment.seconds
        """For which the trial has run, over all its attempts. Waiting for a device or the controller is not in it."""
        self.away_since: float | None = None
        self.pruned_at: Report | None = None
        self.updates: int | None = None

    def __enter__(self) -> "Uploader":
        for work in (self._beat, self._send_news, self._send_checkpoints, self._send_logs, self._trim_log):
            threading.Thread(target=self._guarded, args=(work,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        self._notify()

    def check(self) -> None:
        """Raises `LeaseLost` once the controller has said so."""
        if self._error is not None:
            raise self._error
        if self._closed.is_set():
            raise Stopped

    def post(self, news: Progress | Report) -> None:
        with self._changed:
            self._news.append(news)
            self._changed.notify_all()

    def post_checkpoint(self, parcel: CheckpointUpload) -> None:
        """It replaces those that are waiting behind the first, so that checkpoints do not fill this disk."""
        history_size = self.logbook.history_size
        with self._changed:
            for older in [waiting for waiting in self._uploads[1:] if parcel.replaces(waiting.parcel)]:
                self._drop(older)
            self._uploads.append(_Upload(parcel, self._news_sent + len(self._news), history_size, time.monotonic()))
            self._changed.notify_all()

    def warn(self, line: str) -> None:
        if (line := redacted(line)) not in self._warned:
            self._warned.add(line)
            self._context.say_once(line)
            self.logbook.add(line)
            self.post(Progress(note=line))

    def wait_for_reports(self, give_up: Callable[[], bool]) -> bool:
        """Wait until the controller has every report so far, and return whether it has."""
        return self._wait(lambda: not self._news, give_up)

    def wait_for_everything(self, give_up: Callable[[], bool]) -> bool:
        """Wait until all that an ended attempt left has been delivered, and return whether it has."""
        self._ended_at = time.monotonic()
        self._notify()
        return self._wait(lambda: self._has_sent_logs and not self._uploads and not self._news, give_up)

    def _wait(self, is_done: Callable[[], bool], give_up: Callable[[], bool]) -> bool:
        with self._changed:
            while not is_done() and self._error is None and not give_up():
                self._changed.wait(CHECK_SECONDS)
            done = is_done()
        self.check()
        return done

    def _wait_until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """For the sending threads. Raises `Stopped` once the attempt is over."""
        with self._changed:
            self._changed.wait_for(lambda: condition() or self._closed.is_set(), seconds)
        if self._closed.is_set():
            raise Stopped

    def _beat(self) -> None:
        context, lease_seconds = self._context, self._assignment.lease_seconds
        pause = min(1, lease_seconds / 4)
        while not self._closed.wait(pause):
            beat = Heartbeat(agent=context.info, updates=self.updates, seconds=self.seconds)
            try:
                pause = context.client.heartbeat(self._assignment.token, beat, lease_seconds / 3).next_seconds
            except Unreachable as error:
                self._is_away(error)
                pause = min(1, lease_seconds / 10)
            else:
                self.away_since = self.away_since if self._news else None

    def _send_news(self) -> None:
        while True:
            self._wait_until(lambda: self._news)
            try:
                count = self._send_next_news()
            except Unreachable as error:
                self._is_away(error)
                self._closed.wait(_RETRY_SECONDS)
                continue
            with self._changed:
                for _ in range(count):
                    self._news.popleft()
                self._news_sent += count
                self.away_since = None
                self._changed.notify_all()

    def _send_next_news(self) -> int:
        """Send the first message, or the reports that have queued up at the front. Returns how many that was."""
        client, token = self._context.client, self._assignment.token
        with self._changed:
            first, reports = self._news[0], _leading_reports(self._news, self._assignment.most_reports)
        if isinstance(first, Progress):
            client.progress(token, first)
            return 1
        if self.pruned_at is None:
            try:
                verdicts = client.reports(token, reports)
            except TooLarge as error:
                self.warn(f"Warning: a trial's other metrics were left out of its reports. {error}")
                reports = [reports[0].model_copy(update={"metrics": {}})]
                verdicts = client.reports(token, reports)
            self.pruned_at = next((report for report in reports if report.step == verdicts.pruned_at), None)
        return len(reports)

    def _send_checkpoints(self) -> None:
        while True:
            self._wait_until(lambda: self._uploads and self._news_sent >= self._uploads[0].news_before)
            self._send_checkpoint(self._uploads[0])

    def _send_checkpoint(self, upload: _Upload) -> None:
        """Make one try, and take the upload off the queue unless it is to be tried again."""
        patience = upload.posted_at + _HISTORY_SECONDS - time.monotonic()
        self._wait_until(lambda: self.logbook.history_read >= upload.history_before, max(0, patience))
        try:
            if self.pruned_at is None:
                upload.parcel.send(self.check)
        except TooLarge as error:
            other_way = "Or keep checkpoints elsewhere, with training.checkpoint_url."
            self.warn(f"Warning: a checkpoint was not kept, and training goes on. {error} {other_way}")
        except (Unreachable, NotStored, StoreError, InputError, OSError) as error:
            if self._waits_to_retry(upload, error):
                return
        with self._changed:
            self._drop(upload)

    def _waits_to_retry(self, upload: _Upload, error: Exception) -> bool:
        """Pause after a failed upload. Returns False if it is not worth another try."""

        def is_replaced() -> bool:
            return any(later.parcel.replaces(upload.parcel) for later in self._uploads[1:])

        if isinstance(error, Unreachable):  # if heartbeats fail too, the upload is not at fault, and waits for ever
            self._wait_until(is_replaced, _RETRY_SECONDS)
            if self.away_since is not None:
                upload.failures, upload.failing_since = 0, None
                return not is_replaced()
        upload.failures += 1
        upload.failing_since = upload.failing_since or time.monotonic()
        if self._ended_at and time.monotonic() - max(self._ended_at, upload.failing_since) > _LAST_UPLOAD_SECONDS:
            self.warn(f"Warning: a checkpoint was not kept. {error}")
            return False
        if upload.failures > 1 or not isinstance(error, Unreachable):
            self.warn(f"Warning: a checkpoint's upload failed, and is tried again. {error}")
        had_ended = self._ended_at is not None
        pause = min(_RETRY_SECONDS * 2 ** min(upload.failures - 1, 10), _UPLOAD_PAUSE_SECONDS / (6 if had_ended else 1))
        self._wait_until(lambda: is_replaced() or (self._ended_at and not had_ended), pause)
        return not is_replaced()

    def _drop(self, upload: _Upload) -> None:
        self._uploads.remove(upload)
        with suppress(OSError):
            upload.parcel.saved.file.unlink()
        self._changed.notify_all()

    def _send_logs(self) -> None:
        logbook, has_more = self.logbook, False

        def is_wanted() -> bool:
            latest = self._uploads[-1:]
            return bool(self._ended_at) or any(upload.posted_at > looked_at for upload in latest)

        looked_at = time.monotonic()
        while not self._has_sent_logs:
            self._wait_until(is_wanted, 0 if has_more else _LOG_SECONDS)
            looked_at, is_last, size = time.monotonic(), self._ended_at is not None, logbook.history_size
            try:
                has_more = logbook.ship_history() and logbook.history_read < size
                self._notify()
                has_more |= logbook.ship(is_last)
            except Unreachable as error:
                self._is_away(error)
                self._closed.wait(_RETRY_SECONDS)
                has_more = True
            self._has_sent_logs = is_last and not has_more
        self._notify()

    def _trim_log(self) -> None:
        while not self._closed.wait(_TRIM_SECONDS):
            self.logbook.trim()

    def _is_away(self, error: Unreachable) -> None:
        self._context.say_once(f"{error} Training goes on.", again_after=600)
        self.away_since = self.away_since or time.monotonic()
        self._notify()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = self._error or error
            self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _leading_reports(news: deque[Progress | Report], most: int) -> list[Report]:
    """Return as many of the reports at the front of the queue as one request may hold."""
    reports: list[Report] = []
    metrics = 0
    for item in islice(news, most):
        if not isinstance(item, Report) or (reports and metrics + len(item.metrics) > _BATCH_METRICS):
            break
        reports.append(item)
        metrics += len(item.metrics)
    return reports
