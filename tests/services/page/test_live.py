"""The page that `sweep dashboard` serves, in a browser, while its sweep runs."""

import re

import pytest

from isosweep.protocol.agent_api import Progress, Report
from isosweep.protocol.curves import AttemptCurve
from support.dashboard import serving
from support.shell import eventually

pytestmark = [
    pytest.mark.xdist_group("browser"),
    pytest.mark.service,
    pytest.mark.parametrize("database", ["sqlite"], indirect=True),
]

PROGRAM = {"recipe": None, "program": "t.py", "training": {}}
VIEW = """[
    document.getElementById('metric-1').value,
    document.getElementById('filter').value,
    document.querySelector('[aria-sort] .sort').value,
    document.getElementById('curves-0').layout.xaxis.range,
    document.getElementById('curves-0').layout.yaxis.range,
    document.getElementById('trials').scrollTop,
    Math.round(document.getElementById('trials').getBoundingClientRect().top / 4),
    document.getElementById('trial-title').textContent,
]"""


def start_trial(service, value):
    held = service.lease("worker")
    for step in range(3):
        service.report(held.token, Report(step=step, value=value + 2 - step, updates=step + 1))
    curves = {f"m{number}": AttemptCurve(axis="step", x=[1, 2], y=[number, value]) for number in range(9)}
    service.agent.progress(held.token, Progress(curves=curves))
    return held


def test_the_page_follows_a_sweep_and_keeps_what_the_reader_has_chosen(service, page):
    with serving(service.home) as address:
        page.open(address)
        eventually(lambda: "No sweep yet" in page.text())
        service.submit(**PROGRAM, run_cap=30)
        watched = start_trial(service, 0.5)
        service.agent.add_log(watched.token, 0, b"\x1b[32mstarting\x1b[0m\n")
        for number in range(1, 22):
            service.complete(start_trial(service, number), number)
        eventually(lambda: "22 of 22" in page.text() and "worker" in page.text("#agents"))

        page.select("#metric-1", "m7")
        page.filter("v < 100")
        page.click("#trials .sort[value='trial:trial']")
        page.drag("#curves-0 .nsewdrag", (-60, -60), (60, 60))
        page.click("#trials [data-trial='0'] td")
        eventually(lambda: page.text("#log") == "starting\n")
        page.evaluate("arguments[0].scrollTop = 90", page.find("#trials"))
        view = page.evaluate(VIEW)
        assert view[3][0] > 0.5 and view[5] == 90

        service.agent.add_log(watched.token, 18, b"10%\r100%\n")
        service.complete(start_trial(service, -40), -40)
        service.complete(start_trial(service, 200), 200)
        eventually(lambda: "23 of 24" in page.text("#count") and page.text("#log") == "starting\n100%\n")
        page.wait_until_drawn()
        assert page.evaluate(VIEW) == view
        assert "Trial 22 gave the lowest v so far" in page.text() and page.curves(1)[22] == [(1, 7), (2, -40)]
        page.assert_no_errors()

    eventually(lambda: "The dashboard does not answer" in page.text())
    assert len(page.numbers()) == 23


def test_two_dashboards_each_work_once_their_printed_address_has_been_opened(service, database, shell, page):
    service.submit(name="earlier")
    service.complete(service.lease(), 0.4375)
    service.submit(name="watched")
    commands = [shell.start("dashboard", "--port=0", f"--db={database.file}") for _ in range(2)]
    roots = []
    for command in commands:
        command.wait_for("read-only")
        address, root, token = re.search(r"((http://\S+/)\?token=(\S+))", command.output).groups()
        roots.append(root)
        assert "needs a token" in page.open(root).text()
        assert "Sweep watched" in page.open(address).text()
        assert token not in str(page.evaluate("[location.href, document.referrer, document.cookie]"))
        assert command.output.count(token) == 1

    page.open(roots[0])
    eventually(lambda: page.texts("#sweeps a") == ["watchedrunning", "earlierrunning"])
    page.click("#sweeps a:last-child")
    eventually(lambda: "0.4375" in page.text() and "optuna-dashboard" in page.text())
    page.find("#optuna-link").click()
    eventually(lambda: "Optuna Dashboard" in page.driver.title and "earlier" in page.text())
