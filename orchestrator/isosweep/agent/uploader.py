"""Sends an attempt's heartbeats, reports, checkpoints and logs, and retries them, so that training never waits."""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Self

from isosweep.agent.context import CHECK_SECONDS, REMINDER_SECONDS, Context, Stopped
from isosweep.agent.log_buffer import LogBuffer
from isosweep.checkpoints.remote import delete_unlisted_at_urls, open_store
from isosweep.checkpoints.saved import Saved
from isosweep.checkpoints.store import StoreError
from isosweep.client.errors import LeaseLost, NotStored, RequestTooLarge, Unreachable
from isosweep.errors import InputError
from isosweep.protocol.agent_api import MAX_REPORTS, Assignment, Heartbeat, Progress, Report
from isosweep.protocol.records import Checkpoint
from isosweep.settings import redacted

_RETRY_SECONDS = 0.5
_LOG_SECONDS = 1
_TRIM_SECONDS = 0.05
_HISTORY_SECONDS = 1
"""How long a checkpoint waits for the rows that were logged before it, which a resumed trial will not log again."""
_MAX_BACKOFF_SECONDS = 30
_MAX_BACKOFF_SECONDS_AFTER_END = 5
_GIVE_UP_LEASES = 2
_MIN_GIVE_UP_SECONDS = 15
"""The least time for which an ended attempt's upload is retried. It gets `_GIVE_UP_LEASES` leases if that is more."""
_MAX_METRICS_PER_REQUEST = 2000
"""How many metrics the reports in one request may have together, which keeps it under a proxy's usual limit."""


class CheckpointUpload:
    """Sends one saved checkpoint. However often that is tried, the file is hashed once, and stored once."""

    def __init__(self, context: Context, assignment: Assignment, saved: Saved) -> None:
        self._client = context.client
        self._assignment = assignment
        self._is_stored = False
        self.saved = saved

    def replaces(self, older: Self) -> bool:
        """Return whether this checkpoint serves every purpose of the older one, which then need not be sent."""
        return self.saved.resumable >= older.saved.resumable and self.saved.is_result >= older.saved.is_result

    def send(self, check: Callable[[], None]) -> None:
        """Store the file and have the controller record it. `check` is called meanwhile, and may raise to cancel."""
        token = self._assignment.token
        stored = self._assignment.checkpoints

        def upload(checkpoint: Checkpoint, chunks: Iterable[bytes]) -> None:
            self._client.upload(token, checkpoint, _with_check(chunks, check))

        store = open_store(stored.url, partial(self._client.checkpoint, token), upload)
        may_be_recorded = self._is_stored  # An earlier try may have lost only the controller's reply.
        if not self._is_stored:
            store.put(stored.folder, self._checkpoint, self.saved.file)
            self._is_stored = True
        if stored.url is None:  # The controller has received the file itself, and so has recorded it.
            return
        try:
            receipt = self._client.register(token, self._checkpoint)
        except LeaseLost:
            if not may_be_recorded:
                with suppress(StoreError):
                    store.delete(stored.folder, self._checkpoint.name)
            raise
        delete_unlisted_at_urls(receipt.folders_to_clean)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        saved = self.saved
        with saved.file.open("rb") as file:
            checkpoint = Checkpoint(
                attempt=self._assignment.attempt,
                updates=saved.updates,
                progress=saved.progress,
                sha256=hashlib.file_digest(file, "sha256").hexdigest(),
                size=saved.file.stat().st_size,
                resumable=saved.resumable,
                is_result=saved.is_result,
            )
        return checkpoint if saved.audit_mark is None else checkpoint.with_audit_mark(saved.audit_mark)


@dataclass(eq=False)
class _QueuedUpload:
    """Holds a checkpoint that is waiting to be sent, with what must be sent before it and how often it has failed."""

    upload: CheckpointUpload
    messages_before: int
    """How many messages were queued before the checkpoint, which never arrives ahead of them."""
    history_bytes_before: int
    queued_at: float
    failures: int = 0
    failing_since: float | None = None


class Uploader:
    """Keeps an attempt's lease alive, and delivers what its trial produces, while it is open as a context manager.

    Heartbeats, reports, checkpoints and logs each have a thread, so that a flood of one never holds another back.
    """

    def __init__(self, context: Context, assignment: Assignment, log_file: Path) -> None:
        self._context = context
        self._assignment = assignment
        self._messages: deque[Progress | Report] = deque()
        self._messages_sent = 0
        self._uploads: list[_QueuedUpload] = []
        self._warnings: set[str] = set()
        self._ended_at: float | None = None
        self._has_sent_logs = False
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._error: BaseException | None = None
        self.log = LogBuffer(log_file, context.client, assignment.token, self.warn)
        self.trial_seconds = assignment.seconds
        """How long the trial has run over all its attempts, not counting waits for a device or the controller."""
        self.updates: int | None = None
        self.is_controller_unreachable = False
        self.pruned_at: Report | None = None
        """The report at which the controller has pruned the trial. No later report or checkpoint is sent."""
        self.should_pause = False
        """Whether the controller has asked for the trial's slot."""
        self.why_not_stored: str | None = None
        """Why the weights behind the value or the attempt's last checkpoint were given up. No later one is sent."""
        self._has_stored = bool(assignment.checkpoints.checkpoints)

    def __enter__(self) -> Self:
        for work in (self._send_heartbeats, self._send_messages, self._send_uploads, self._send_logs, self._trim_log):
            threading.Thread(target=self._run_thread, args=(work,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        self._notify()

    def raise_if_ended(self) -> None:
        """Raise the error that ended a sending thread, such as `LeaseLost`, or `Stopped` if the uploader is closed."""
        if self._error is not None:
            raise self._error
        if self._closed.is_set():
            raise Stopped

    def queue_message(self, message: Progress | Report) -> None:
        """Queue a message for the controller. Messages arrive in the order in which they were queued."""
        with self._changed:
            self._messages.append(message)
            self._changed.notify_all()

    def queue_checkpoint(self, upload: CheckpointUpload) -> None:
        """Queue a checkpoint, and delete the waiting ones that it replaces, so that they do not fill this disk."""
        history_bytes = self.log.history_size
        with self._changed:
            for waiting in self._uploads[1:]:  # The first one may be on its way already.
                if upload.replaces(waiting.upload):
                    self._drop(waiting)
            messages_queued = self._messages_sent + len(self._messages)
            self._uploads.append(_QueuedUpload(upload, messages_queued, history_bytes, time.monotonic()))
            self._changed.notify_all()

    def warn(self, line: str) -> None:
        """Print a warning, add it to the trial's log and send it to the controller, once for each attempt."""
        line = redacted(line)
        if line not in self._warnings:
            self._warnings.add(line)
            self._context.echo_once(line)
            self.log.add(line)
            self.queue_message(Progress(note=line))

    def wait_for_reports(self, give_up: Callable[[], bool]) -> bool:
        """Wait until the controller has every report so far, or until `give_up()`, and return whether it has."""
        return self._wait_for_delivery(lambda: not self._messages, give_up)

    def drain(self, give_up: Callable[[], bool]) -> bool:
        """Mark the trial as ended, wait until all that it left is delivered, and return whether it was."""
        self._ended_at = time.monotonic()
        self._notify()
        return self._wait_for_delivery(
            lambda: self._has_sent_logs and not self._uploads and not self._messages, give_up
        )

    def _wait_for_delivery(self, is_delivered: Callable[[], bool], give_up: Callable[[], bool]) -> bool:
        with self._changed:
            while not is_delivered() and self._error is None and not give_up():
                self._changed.wait(CHECK_SECONDS)
            delivered = is_delivered()
        self.raise_if_ended()
        return delivered

    def _send_heartbeats(self) -> None:
        client = self._context.client
        lease_seconds = self._assignment.lease_seconds
        pause = min(1, lease_seconds / 4)
        while not self._closed.wait(pause):
            heartbeat = Heartbeat(agent=self._context.info, updates=self.updates, seconds=self.trial_seconds)
            try:
                pause = client.heartbeat(self._assignment.token, heartbeat, timeout=lease_seconds / 3).next_seconds
            except Unreachable as error:
                self._mark_unreachable(error)
                pause = min(1, lease_seconds / 10)
            else:
                if not self._messages:  # Otherwise the outage lasts until a message gets through.
                    self.is_controller_unreachable = False

    def _send_messages(self) -> None:
        while True:
            self._wait_until(lambda: self._messages)
            try:
                count = self._send_next_messages()
            except Unreachable as error:
                self._mark_unreachable(error)
                self._closed.wait(_RETRY_SECONDS)
                continue
            with self._changed:
                for _ in range(count):
                    self._messages.popleft()
                self._messages_sent += count
                self.is_controller_unreachable = False
                self._changed.notify_all()

    def _send_next_messages(self) -> int:
        """Send the first message, or the reports that have queued up at the front, and return how many that was."""
        client = self._context.client
        token = self._assignment.token
        with self._changed:
            first = self._messages[0]
            reports = _leading_reports(self._messages)
        if isinstance(first, Progress):
            try:
                client.progress(token, first)
            except RequestTooLarge as error:
                if not first.curves:
                    raise
                self.warn(f"Warning: the curves of a trial's other metrics were left out. {error}")
            return 1
        if self.pruned_at is None:
            try:
                decisions = client.reports(token, reports)
            except RequestTooLarge as error:
                self.warn(f"Warning: a trial's other metrics were left out of its reports. {error}")
                reports = [reports[0].model_copy(update={"metrics": {}})]
                decisions = client.reports(token, reports)
            self.pruned_at = next((report for report in reports if report.step == decisions.pruned_at), None)
            self.should_pause |= decisions.pause
        return len(reports)

    def _send_uploads(self) -> None:
        while True:
            self._wait_until(lambda: self._uploads and self._messages_sent >= self._uploads[0].messages_before)
            self._try_upload(self._uploads[0])

    def _try_upload(self, queued: _QueuedUpload) -> None:
        """Try once to send a checkpoint, and take it off the queue unless it is to be tried again."""
        seconds_left = max(0, queued.queued_at + _HISTORY_SECONDS - time.monotonic())
        self._wait_until(lambda: self.log.history_offset >= queued.history_bytes_before, seconds_left)
        try:
            if self.pruned_at is None and self.why_not_stored is None:
                queued.upload.send(self.raise_if_ended)
                self._has_stored = True
        except RequestTooLarge as error:
            advice = "Or keep checkpoints elsewhere, with training.checkpoint_url."
            self.warn(f"Warning: a checkpoint was not kept, and training goes on. {error} {advice}")
            if self._has_stored and queued.upload.saved.is_result:  # Ending would delete the ones that did pass.
                self.why_not_stored = f"{error} {advice}"
        except (Unreachable, NotStored, StoreError, InputError, OSError) as error:
            if self._back_off(queued, error):
                return
        with self._changed:
            self._drop(queued)

    def _back_off(self, queued: _QueuedUpload, error: Exception) -> bool:
        """Pause after a failed upload, and return whether it is worth another try."""

        def is_replaced() -> bool:
            return any(later.upload.replaces(queued.upload) for later in self._uploads[1:])

        if isinstance(error, Unreachable):
            self._wait_until(is_replaced, _RETRY_SECONDS)
            if self.is_controller_unreachable:  # Other calls fail too, so the upload is not at fault, and has no limit.
                queued.failures = 0
                queued.failing_since = None
                return not is_replaced()
        queued.failures += 1
        queued.failing_since = queued.failing_since or time.monotonic()
        patience = max(_MIN_GIVE_UP_SECONDS, _GIVE_UP_LEASES * self._assignment.lease_seconds)
        if self._ended_at and time.monotonic() - max(self._ended_at, queued.failing_since) > patience:
            self.warn(f"Warning: a checkpoint was not kept. {error}")
            if queued.upload.saved.is_result or queued is self._uploads[-1]:
                self.why_not_stored = str(error)
            return False
        if queued.failures > 1 or not isinstance(error, Unreachable):
            self.warn(f"Warning: a checkpoint's upload failed, and is tried again. {error}")
        backoff = _RETRY_SECONDS * 2 ** min(queued.failures - 1, 10)
        if self._ended_at is None:
            self._wait_until(lambda: is_replaced() or self._ended_at, min(backoff, _MAX_BACKOFF_SECONDS))
        else:
            self._wait_until(is_replaced, min(backoff, _MAX_BACKOFF_SECONDS_AFTER_END))
        return not is_replaced()

    def _drop(self, queued: _QueuedUpload) -> None:
        """Take a checkpoint off the queue, and delete its file. The caller holds the lock."""
        self._uploads.remove(queued)
        with suppress(OSError):
            queued.upload.saved.file.unlink()
        self._changed.notify_all()

    def _send_logs(self) -> None:
        """Send the log and the W&B history once a second, and at once for a new checkpoint or at the trial's end."""
        flushed_at = time.monotonic()
        has_more = False

        def is_urgent() -> bool:
            has_new_checkpoint = any(queued.queued_at > flushed_at for queued in self._uploads[-1:])
            return has_new_checkpoint or self._ended_at is not None

        while not self._has_sent_logs:
            self._wait_until(is_urgent, 0 if has_more else _LOG_SECONDS)
            flushed_at = time.monotonic()
            is_last = self._ended_at is not None
            history_size = self.log.history_size
            try:
                has_more = self.log.flush_history() and self.log.history_offset < history_size
                self._notify()
                has_more |= self.log.flush(is_last)
            except Unreachable as error:
                self._mark_unreachable(error)
                self._closed.wait(_RETRY_SECONDS)
                has_more = True
            self._has_sent_logs = is_last and not has_more
        self._notify()

    def _trim_log(self) -> None:
        while not self._closed.wait(_TRIM_SECONDS):
            self.log.trim()

    def _wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """Wait in a sending thread for a condition or a timeout. Raises `Stopped` once the uploader is closed."""
        with self._changed:
            self._changed.wait_for(lambda: condition() or self._closed.is_set(), timeout)
        if self._closed.is_set():
            raise Stopped

    def _mark_unreachable(self, error: Unreachable) -> None:
        self._context.echo_once(f"{error} Training goes on.", again_after=REMINDER_SECONDS)
        self.is_controller_unreachable = True
        self._notify()

    def _run_thread(self, work: Callable[[], None]) -> None:
        """Do a thread's work, and keep the first error of any thread for `raise_if_ended`."""
        try:
            work()
        except BaseException as error:
            self._error = self._error or error
            self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _leading_reports(messages: deque[Progress | Report]) -> list[Report]:
    """Return as many of the reports at the front of the queue as one request may hold."""
    reports: list[Report] = []
    metric_count = 0
    for message in islice(messages, MAX_REPORTS):
        if not isinstance(message, Report):
            break
        metric_count += len(message.metrics)
        if reports and metric_count > _MAX_METRICS_PER_REQUEST:
            break
        reports.append(message)
    return reports


def _with_check(chunks: Iterable[bytes], check: Callable[[], None]) -> Iterator[bytes]:
    """Yield the chunks, calling `check` before each one."""
    for chunk in chunks:
        check()
        yield chunk
