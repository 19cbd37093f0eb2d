"""The report and the dashboard, in a browser."""

import math
import re

import pytest

from isosweep.protocol.agent_api import Outcome, Progress, Report
from support import browser, planted
from support.shell import eventually

pytestmark = [
    pytest.mark.xdist_group("browser"),
    pytest.mark.service,
    pytest.mark.parametrize("database", ["sqlite"], indirect=True),
]

MARKUP = "</script><img src=x onerror=document.title=1><a href='//a.example'>%{x}{{7*7}}</a>"
FIGURES = "return [...document.querySelectorAll('.js-plotly-plot')].map(plot => plot.id)"


@pytest.fixture(scope="module")
def driver():
    if not browser.is_installed():
        pytest.skip("needs chromium and chromedriver")
    with browser.chromium() as driver:
        yield driver


@pytest.fixture
def shown(service, shell, driver):
    def show():
        shell.run("report", env={"SWEEP_URL": service.url, "SWEEP_TOKEN": service.home.stored_token("operator")})
        return browser.show_report(driver, shell.folder / "report.html")

    return show


def train(service, agent, value, validations=2):
    held = service.lease(agent)
    service.agent.progress(held.token, Progress(plan=f"the plan of {agent}", micro_batch=8, accumulation_steps=2))
    for step in range(validations):
        service.report(held.token, Report(step=step, value=value(held.params) + 1 - step, updates=step + 1))
    return held


def test_the_answer_comes_first_and_the_figures_hold_the_trials(service, shown, driver):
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
    assert driver.execute_script(FIGURES) == ["landscape", "curves", "importance", "timeline"]
    landscape, curves, timeline = (
        {trace.get("name"): trace for trace in driver.execute_script(f"return document.getElementById('{name}').data")}
        for name in ("landscape", "curves", "timeline")
    )
    assert landscape["complete"]["y"] == [trial.params["lr"] for trial in service.trials()]
    assert curves[f"best: trial {best.number}"]["x"] == [512, 1024]
    assert [len(timeline[name]["x"]) for name in ("complete", "start-up and probe", "fault", "resumed")] == [
        30,
        31,
        1,
        1,
    ]
    assert "Its machine went away." in timeline["fault"]["hovertext"][0]
    assert driver.execute_script("return document.getElementById('importance').layout.yaxis.ticktext")[0] == "idle"


def test_users_text_stays_text(service, shown, driver):
    parameters = {MARKUP: {"min": 0.0, "max": 1.0}, "word": {"values": [MARKUP, "b"]}}
    service.submit(name=MARKUP, metric={"name": MARKUP}, parameters=parameters, run_cap=9)
    for number in range(8):
        service.complete(train(service, MARKUP, lambda _: 1.0), number)
    service.fail(train(service, MARKUP, lambda _: 1.0), error=MARKUP)
    assert shown().count(MARKUP) > 5 and driver.title == f"Sweep {MARKUP}"
    for figure in driver.execute_script(FIGURES):
        driver.execute_script("Plotly.Fx.hover(arguments[0], [{curveNumber: 0, pointNumber: 0}])", figure)
    assert driver.execute_script("return document.querySelectorAll('img, a[*|href]').length") == 0
    assert driver.execute_script("return document.querySelector('#curves .ytitle').textContent")[:40] == MARKUP[:40]


def test_a_sweep_with_no_result_yet_has_a_report(service, shown):
    service.submit()
    assert "No trial has completed" in shown()
    service.agent.finish(train(service, "a", lambda _: 1.0).token, Outcome(state="pruned", value=1))
    service.lease()
    assert "1 running, 1 pruned" in shown()


def test_a_ladder_states_its_budget_draws_its_trend_and_ranks_its_leaders(service, shown, driver):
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
    traces = driver.execute_script("return document.getElementById('trend').data")
    low, high, fitted, trials, _ = traces[:5]
    assert len(traces) == 10 and len(trials["x"]) == 21 and low["y"][-1] < fitted["y"][-1] < high["y"][-1]


def test_two_dashboards_each_work_once_their_printed_address_has_been_opened(service, database, shell, driver):
    def page_text():
        return driver.execute_script("return document.body.innerText")

    service.submit(name="watched")
    service.complete(service.lease(), 0.4375)
    commands = [shell.start("dashboard", "--port=0", f"--db={database.file}") for _ in range(2)]
    roots = []
    for command in commands:
        command.wait_for("read-only")
        address, root, token = re.search(r"((http://\S+/)\?token=(\S+))", command.output).groups()
        roots.append(root)
        driver.get(root)
        assert "needs a token" in page_text()
        driver.get(address)
        eventually(lambda: "watched" in page_text())
        assert token not in str(driver.execute_script("return [location.href, document.referrer, document.cookie]"))
        assert command.output.count(token) == 1
    driver.get(f"{roots[0]}dashboard/studies/1/trials")
    eventually(lambda: "0.4375" in page_text())
    driver.get("about:blank")
    driver.get_log("browser")  # The refusals would fail a later test of the report.
