"""What the report says and draws, in a browser."""

import math

import pytest

from isosweep.protocol.agent_api import Outcome, Progress, Report
from support import planted
from support.commands import Commands

pytestmark = [
    pytest.mark.xdist_group("browser"),
    pytest.mark.service,
    pytest.mark.parametrize("database", ["sqlite"], indirect=True),
]

FIGURES = "[...document.querySelectorAll('.js-plotly-plot')].map(plot => plot.id)"


@pytest.fixture
def shown(service, page, tmp_path):
    def show():
        env = {"SWEEP_URL": service.url, "SWEEP_TOKEN": service.home.stored_token("operator")}
        Commands(tmp_path / "elsewhere", **env).run("report", "-o", tmp_path / "report.html")
        return page.open_file(tmp_path / "report.html")

    return show


def train(service, agent, value, validations=2):
    held = service.lease(agent)
    service.agent.progress(held.token, Progress(plan=f"the plan of {agent}", micro_batch=8, accumulation_steps=2))
    for step in range(validations):
        service.report(held.token, Report(step=step, value=value(held.params) + 1 - step, updates=step + 1))
    return held


def test_the_answer_comes_first_and_the_figures_hold_the_trials(service, shown, page):
    def loss(params):
        return planted.loss(params["notional_batch"], params["lr"], 0.5)

    ranges = planted.RANGES | {"notional_batch": {"values": [64, 128, 256]}, "idle": {"values": ["a", "b", "c"]}}
    service.submit(parameters=ranges, run_cap=30, training={"budget": {"units": 1024}, "validations": 2})
    service.fail(train(service, "flaky", loss, 1), "killed", "Its machine went away.")
    for number in range(30):
        held = train(service, f"agent-{number % 2}", loss)
        service.complete(held, loss(held.params))
    text, best = shown(), service.status().best
    assert text.splitlines()[2].startswith(f"Use notional_batch 64, lr {best.params['lr']:.4g}")
    assert "notional_batch, 64, is at the lower edge" in text and "The best lr" not in text
    assert "to the power 0.50" in text and "1 trial had to be taken up again, and 1 of those gave a result" in text
    assert page.evaluate(FIGURES) == ["landscape", "importance", "curves-0", "timeline"]
    landscape, timeline = (
        {trace.get("name"): trace for trace in page.traces(name)} for name in ("landscape", "timeline")
    )
    assert landscape["complete"]["y"] == [trial.params["lr"] for trial in service.trials()]
    assert [x for x, _ in page.curves(0)[best.number]] == [512, 1024]
    assert [len(timeline[name]["x"]) for name in ("complete", "start-up and probe", "fault", "resumed")] == [
        30,
        31,
        1,
        1,
    ]
    assert "Its machine went away." in timeline["fault"]["hovertext"][0]
    assert page.evaluate("document.getElementById('importance').layout.yaxis.ticktext")[0] == "idle"


def test_a_sweep_with_no_result_yet_has_a_report(service, shown):
    service.submit()
    assert "No trial has completed" in shown()
    service.agent.finish(train(service, "a", lambda _: 1.0).token, Outcome(state="pruned", value=1))
    service.lease()
    assert "1 running, 1 pruned" in shown()


def test_a_sweep_with_no_metric_still_shows_what_its_trials_logged(service, shown, page):
    service.submit(recipe=None, program="t.py", training={}, metric=None)
    for number in range(2):
        service.complete(service.lease(), None, metrics={"accuracy": number / 2})
    shown()
    assert page.column("accuracy") == ["0", "0.5"] and page.text("#verdict, h1").startswith("No trial has")


def test_a_ladder_states_its_budget_draws_its_trend_and_ranks_its_leaders(service, shown, page):
    training = {"budget": {"units": [1000, 4000, 16000]}, "validations": 2}
    service.submit(parameters=planted.RANGES, run_cap=21, training=training, repeat={"top": 2, "seeds": 3})
    while held := service.lease():
        loss = planted.loss_at_budget(
            held.params["notional_batch"], held.params["lr"], held.sweep.training.budget.units
        )
        service.complete(held, loss + 0.1 * math.sin(held.number**2) * (held.sweep.seed > 0))
    text = shown()
    assert text.splitlines()[2].endswith(", for a budget of 16,000 units") and "It cannot be told apart" in text
    assert "For a budget of 64,000 units, the trend gives" in text and "The leaders over new seeds" in text
    traces = page.traces("trend")
    low, high, fitted, trials, _ = traces[:5]
    assert len(traces) == 10 and len(trials["x"]) == 21 and low["y"][-1] < fitted["y"][-1] < high["y"][-1]
    assert "sweep repeat s --top 2 --seeds 6" in text and page.numbers()[0] == service.status().best.number


def test_values_at_the_ends_of_a_floats_range_are_drawn(service, shown, page):
    service.submit(
        parameters={"x": {"min": -1e307, "max": 1e307}, "y": {"values": [None, True, [1], 2**60]}}, run_cap=8
    )
    for value in (1.7e308, -1.7e308, 5e-324, 0, 1, 1, 1e200, -1e-200):
        service.complete(train(service, "a", lambda _, value=value: value), value)
    shown()
    assert page.column("v")[0] == "-1.7e+308" and len(page.texts("#parallel .line")) == 8
    assert set(page.column("y")) <= {"null", "true", "[1]", str(2**60)}
