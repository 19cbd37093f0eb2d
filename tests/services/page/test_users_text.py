"""Whatever a user has named or printed stays text: in the file, in the live page and in a notebook."""

import pytest
from selenium.webdriver import ActionChains

import isosweep
from isosweep.protocol.agent_api import Progress, Report
from isosweep.protocol.curves import AttemptCurve
from support.commands import Commands
from support.dashboard import serving
from support.shell import eventually

pytestmark = [
    pytest.mark.xdist_group("browser"),
    pytest.mark.service,
    pytest.mark.parametrize("database", ["sqlite"], indirect=True),
]

MARKUP = "<img src=x onerror=document.title=1></script><a href='/x'>%{x}{{7*7}}`b`&lt;<!--"
FOREIGN = "document.querySelectorAll('img, :is(main, aside, #tooltip) a[*|href], #sweeps a *:not(small)').length"
NAMES = ("__proto__", "constructor", f"m{MARKUP}")


@pytest.fixture(autouse=True)
def stored_sweep(service):
    parameters = {MARKUP: {"min": 0.0, "max": 1.0}, "__proto__": {"values": [MARKUP, "__proto__", "toString"]}}
    service.submit(name=MARKUP, metric={"name": MARKUP}, parameters=parameters, run_cap=10)
    for number in range(9):
        held = service.lease(MARKUP)
        curves = {name: AttemptCurve(axis="step", x=[1, 2], y=[at, number]) for at, name in enumerate(NAMES)}
        service.agent.progress(held.token, Progress(plan=MARKUP, curves=curves))
        service.agent.add_log(held.token, 0, MARKUP.encode())
        service.report(held.token, Report(step=0, value=number, updates=1))
        service.complete(held, number) if number < 8 else service.fail(held, error=MARKUP)
    service.lease(MARKUP)


def check_page(page):
    assert page.driver.title == f"Sweep {MARKUP}" and f"{MARKUP} " in page.text("h1") and MARKUP in page.text("#notes")
    assert set(page.column("agent")) == {MARKUP} and MARKUP in page.column("note")
    assert {MARKUP, "__proto__"} <= set(page.column("__proto__"))
    for at, name in enumerate(NAMES):
        page.select("#metric-1", name)
        assert page.curves(1)[3] == [(1, at), (2, 3)] and page.texts("#curves-1 .ytitle")[0][:50] == name[:50]

    for figure in ("landscape", "timeline"):
        page.evaluate("Plotly.Fx.hover(arguments[0], [{curveNumber: 0, pointNumber: 0}])", figure)
    ActionChains(page.driver, duration=0).move_to_element(page.find("#curves-1 .point")).perform()
    eventually(lambda: MARKUP[:30] in page.text("#tooltip"))
    assert page.evaluate(FOREIGN) == 0

    page.filter("metrics.__proto__ >= 7")
    assert page.numbers() == [7, 8]
    page.filter(f'"{MARKUP}" <= 1 "x{MARKUP}" < 1')
    assert page.numbers() == [0, 1] and MARKUP in page.text("#filter-problem")
    page.filter("")
    page.drag("#parallel [data-key='param:__proto__'] .handle", (0, -140), (0, 140))
    page.click("#trials [data-trial='8'] td")
    assert MARKUP[:30] in page.text("#ranges") and page.texts("#trial-facts dd")[0] == MARKUP
    assert page.evaluate(FOREIGN) == 0 and page.driver.title == f"Sweep {MARKUP}"
    page.assert_no_errors()


def test_in_the_file(service, page, tmp_path):
    Commands(service.home.home).run("report", "-o", tmp_path / "report.html")
    page.open_file(tmp_path / "report.html")
    check_page(page)


def test_in_the_live_page(service, page):
    with serving(service.home) as address:
        page.open(address).wait_until_drawn()
        check_page(page)
        eventually(lambda: page.text("#log") == MARKUP and MARKUP in page.text("#agents"))
        assert page.texts("#sweeps a") == [f"{MARKUP}running"] and page.evaluate(FOREIGN) == 0
        page.click("#sweeps a")
        assert page.driver.title == f"Sweep {MARKUP}"


def test_in_a_notebook(service, page, tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEP_HOME", str(service.home.home))
    cell = tmp_path / "cell.html"
    cell.write_text(f"<meta charset='utf-8'>{isosweep.load()._repr_html_()}", encoding="utf-8")
    assert MARKUP in page.open(cell.as_uri()).text() and page.evaluate(FOREIGN) == 0
    page.driver.switch_to.frame(page.find("iframe"))
    page.wait_until_drawn()
    page.filter("state = failed")
    assert page.numbers() == [8] and page.evaluate(FOREIGN) == 0
    page.assert_no_errors()
