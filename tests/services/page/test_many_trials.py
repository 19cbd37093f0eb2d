"""The page of a sweep of 1,000 trials, as a file and live, in a browser."""

import pytest

from isosweep.settings import Settings
from isosweep.storage.database import Database
from support import large_sweep
from support.commands import Commands
from support.dashboard import serving

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.service]

METRICS = ("train/loss", "val/acc", *(f"layer_{number}/norm" for number in range(6)))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    home = tmp_path_factory.mktemp("large")
    return home, large_sweep.store(Database(str(home / "sweeps.db")), metrics=METRICS, points=8)


@pytest.fixture(params=["file", "live"])
def trials(request, stored, page):
    """Opens the page, and gives its trials."""
    home, trials = stored
    if request.param == "file":
        Commands(home).run("report", "-o", home / "report.html")
        page.open_file(home / "report.html")
        yield trials
    else:
        with serving(Settings(home=home)) as address:
            page.open(address).wait_until_drawn()
            yield trials
            page.assert_no_errors()


def numbers_of(trials, condition):
    return {trial.number for trial in trials if condition(trial)}


def test_a_thousand_trials_can_be_sorted_filtered_and_compared(trials, page):
    best = min((trial for trial in trials if trial.state == "complete"), key=lambda trial: trial.value)
    assert "for 12 epochs" in page.text("h1") and "within the noise" in page.text("#verdict")
    assert sorted(page.numbers()) == list(range(1000)) and page.numbers()[0] == best.number
    assert len(page.texts("#parallel .line")) == 1000 and "The best 200 of 1,000" in page.text("#curves-0-caption")
    assert [page.find(f"#metric-{panel}").get_property("value") for panel in (0, 1)] == ["val/loss", "train/loss"]
    assert [y for _, y in page.curves(0)[best.number]] == pytest.approx(best.curve, rel=1e-5)

    check_sorting(page, trials)
    check_filters(page, trials)
    check_metrics(page, trials)
    check_parallel_coordinates(page, trials)
    page.assert_no_errors()


def check_sorting(page, trials):
    momentums = sorted((trial.params["momentum"], trial.number) for trial in trials if "momentum" in trial.params)
    for expected in (momentums, momentums[::-1]):
        page.click("#trials .sort[value='param:momentum']")
        assert page.numbers()[: len(expected)] == [number for _, number in expected]
        assert set(page.column("momentum")[len(expected) :]) == {"–"}  # noqa: RUF001
    page.click("#trials .sort[value='param:batch_size']")
    assert list(dict.fromkeys(page.column("batch_size"))) == ["16", "32", "64", "128", "256"]


def check_filters(page, trials):
    page.filter("not finite")
    assert set(page.numbers()) == numbers_of(trials, lambda trial: trial.state == "failed")
    page.filter("lr < 1e-3, batch_size>=128 and optimizer != sgd")
    page.click("#states [value='pruned']")
    pruned = [trial for trial in trials if trial.state == "pruned" and trial.params["optimizer"] != "sgd"]
    expected = numbers_of(pruned, lambda trial: trial.params["lr"] < 1e-3 and trial.params["batch_size"] >= 128)
    assert set(page.numbers()) == set(page.curves(0)) == set(page.curves(1)) == expected != set()
    assert len(page.texts("#parallel .line")) == len(expected)
    marks = page.traces("landscape")
    assert {trace["customdata"][at] for trace in marks for at in trace.get("selectedpoints", ())} == expected
    page.click("#states [value='pruned']")
    page.filter("batch_size = 16 rate < 1")
    assert "No column is called rate" in page.text("#filter-problem") and set(page.column("batch_size")) == {"16"}


def check_metrics(page, trials):
    page.filter("layer_5/norm > 2")
    expected = numbers_of(trials, lambda trial: trial.metrics["layer_5/norm"] > 2)
    assert set(page.numbers()) == expected != set()
    page.select("#metric-1", "val/acc")
    page.select("#add-column", "metric:layer_3/norm")
    listed = [trials[number] for number in page.numbers()]
    cells = [float(cell) for cell in page.column("layer_3/norm")]
    assert cells == pytest.approx([trial.metrics["layer_3/norm"] for trial in listed], rel=1e-4)
    assert page.curves(1)[listed[0].number][-1][1] == pytest.approx(listed[0].metrics["val/acc"], rel=1e-5)


def check_parallel_coordinates(page, trials):
    page.filter("optimizer = lion")
    axes = page.texts("#parallel .title title")
    assert set(axes[:5]) == set(large_sweep.PARAMETERS) - {"epochs"} and axes[5:] == ["layer_3/norm", "val/loss"]
    assert "none" in page.texts("#parallel [data-key='param:momentum'] text")
    page.drag("#parallel [data-key='param:lr'] .handle", (0, 0), (0, 148))
    highest = max(trials[number].params["lr"] for number in page.numbers())
    assert highest == pytest.approx(1e-3, rel=0.15)  # The middle of a logarithmic axis from 5e-5 to 2e-2.
    lion = [trial for trial in trials if trial.params["optimizer"] == "lion"]
    assert set(page.numbers()) == numbers_of(lion, lambda trial: trial.params["lr"] <= highest)

    page.filter("momentum > 0.9")
    page.drag("#parallel [data-key='param:batch_size'] .handle", (0, -148), (0, -50))
    assert set(page.column("batch_size")) == {"128", "256"} and "batch_size" in page.text("#ranges button:last-child")
    page.click("#ranges button:last-child")
    assert len(set(page.column("batch_size"))) == 5
