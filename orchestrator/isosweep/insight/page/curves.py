"""Learning curves against data seen, and the parameters' importance."""

from typing import Any

import numpy as np

from isosweep.insight.axes import is_number, varied
from isosweep.insight.findings import ranked
from isosweep.insight.page.drawing import BLUE, GREY, RED, Figure, about, axis, figure, text
from isosweep.protocol.chronicle import Chronicle
from isosweep.protocol.records import TrialCourse
from isosweep.sweepfile.schema import Sweep

MOST = 200
_LOOKS = {"best": (RED, 3, 1), "complete": (BLUE, 1.3, 0.45), "pruned": (GREY, 1, 0.6), "other": ("#b58a3c", 1, 0.6)}
_MOST_BARS = 12


def draw(chronicle: Chronicle) -> Figure | None:
    """The best `MOST` trials. The best of all is drawn last, on top."""
    sweep, best = chronicle.sweep, chronicle.status.best
    unranked = [trial for trial in chronicle.trials if trial.state not in ("complete", "pruned")]
    trials = [trial for trial in (*ranked(sweep, chronicle.trials), *unranked) if trial.curve][:MOST]
    if not trials:
        return None
    by_data = sweep.recipe is not None and all(is_number(trial.params.get("notional_batch")) for trial in trials)
    names, traces, listed = varied(chronicle.trials), [], set()
    for trial in reversed(trials):
        kind = "best" if best and trial.number == best.number else trial.state if trial.state in _LOOKS else "other"
        colour, width, opacity = _LOOKS[kind]
        name = {"best": f"best: trial {trial.number}", "other": "failed or unfinished"}.get(kind, kind)
        line = {"line": {"color": colour, "width": width}, "opacity": opacity, "mode": "lines+markers"}
        line["marker"] = {"size": [0] * (len(trial.curve) - 1) + [3 + 2 * width], "line": {"width": 0}}
        legend = {"name": name, "legendgroup": kind, "showlegend": kind not in listed}
        hover = about(trial, names, sweep.objective.name)
        traces.append({"x": _places(sweep, trial, by_data), "y": trial.curve, "hovertext": hover, **line, **legend})
        listed.add(kind)
    x = "data seen, in the notional batch's unit" if by_data else "updates" if sweep.recipe else "iteration"
    y = axis(text(sweep.objective.name), **_range(trials, sweep.objective.sign))
    return figure(traces, axis(x, rangemode="tozero"), y, 380, showlegend=True)


def _places(sweep: Sweep, trial: TrialCourse, by_data: bool) -> list[float]:
    if sweep.recipe is None:
        return [step + 1 for step in sweep.steps[: len(trial.curve)]]
    batch: Any = trial.params.get("notional_batch")
    updates = sweep.training.validation_updates(sweep.training.max_updates(batch))[: len(trial.curve)]
    return [update * (batch if by_data else 1) for update in updates]


def _range(trials: list[TrialCourse], sign: int) -> dict[str, Any]:
    """A curve that blew up leaves the picture, and does not flatten it."""
    values = sign * np.concatenate([trial.curve for trial in trials])
    least, usual = values.min(), np.quantile(values, 0.8, method="lower")
    most = least + 3 * (usual - least)
    return {"range": sorted([sign * (least - (most - least) / 20), sign * most])} if least < most < values.max() else {}


def draw_importances(shares: dict[str, float]) -> Figure | None:
    if not shares:
        return None
    names = list(shares)[:_MOST_BARS][::-1]
    bars = {"type": "bar", "orientation": "h", "marker": {"color": BLUE}, "hoverinfo": "skip", "cliponaxis": False}
    bars |= {"x": [shares[name] for name in names], "y": list(range(len(names))), "textposition": "outside"}
    bars["text"] = [f"{shares[name]:.0%}" for name in names]
    y = axis("", tickvals=bars["y"], ticktext=[text(name, 40) for name in names], showgrid=False)
    x = axis("share", tickformat=".0%", range=[0, 1.08])
    return figure([bars], x, y, 70 + 32 * len(names), margin={"l": 10, "r": 10, "t": 6, "b": 10})
