"""Measures what it costs to pause one trial and start another in its slot."""

from collections import deque
from dataclasses import dataclass
from statistics import median

_MAX_SAMPLES = 15


@dataclass
class _Attempt:
    """Holds when a running attempt started and first reported, and the share of its data that it had seen then."""

    started_at: float
    share_at_start: float
    first_report: tuple[float, float] | None = None
    is_measured: bool = False
    told_to_pause_at: float | None = None


class SwitchCost:
    """Estimates the cost from the times at which attempts start, report and end, in seconds on any one clock.

    An attempt's first report comes later than its pace between reports explains. The difference is its start: the
    download, building the model and the probe. The time from a pause to the attempt's end is added to that.
    """

    def __init__(self) -> None:
        self._attempts: dict[int, _Attempt] = {}
        self._start_seconds: deque[float] = deque(maxlen=_MAX_SAMPLES)
        self._stop_seconds: deque[float] = deque(maxlen=_MAX_SAMPLES)
        self._whole_trial_seconds: deque[float] = deque(maxlen=_MAX_SAMPLES)

    @property
    def share(self) -> float | None:
        """The cost as a share of a whole trial's training, or None until an attempt has reported twice."""
        if not self._whole_trial_seconds:
            return None
        seconds = median(self._start_seconds) + median(self._stop_seconds or [0])
        whole_trial_seconds = median(self._whole_trial_seconds)
        return seconds / whole_trial_seconds if whole_trial_seconds else None

    def on_start(self, number: int, share: float, now: float) -> None:
        """Record that a trial which has seen that share of its data has got a slot."""
        self._attempts[number] = _Attempt(now, share)

    def on_report(self, number: int, share: float, now: float) -> None:
        """Record that a running trial has reached a review."""
        attempt = self._attempts.get(number)
        if attempt is None or attempt.is_measured:
            return
        if attempt.first_report is None:
            attempt.first_report = (now, share)
            return
        first_at, first_share = attempt.first_report
        if share <= first_share:
            return
        whole_trial_seconds = (now - first_at) / (share - first_share)
        training_seconds = whole_trial_seconds * (first_share - attempt.share_at_start)
        self._start_seconds.append(max(0, first_at - attempt.started_at - training_seconds))
        self._whole_trial_seconds.append(whole_trial_seconds)
        attempt.is_measured = True

    def on_pause(self, number: int, now: float) -> None:
        """Record that a running trial has been told to pause."""
        if number in self._attempts:
            self._attempts[number].told_to_pause_at = now

    def on_end(self, number: int, now: float) -> None:
        """Record that a trial has given up its slot."""
        attempt = self._attempts.pop(number, None)
        if attempt is not None and attempt.told_to_pause_at is not None:
            self._stop_seconds.append(now - attempt.told_to_pause_at)
