import math

import pytest

import isosweep
from isosweep.errors import SweepError


def test_a_sweep_reads_alike_from_the_database_and_from_its_controller(service, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("SWEEP_HOME", str(service.home.home))
    ranges = {"notional_batch": {"values": [16, 64, 256]}, "lr": {"values": [0.001 * 2**power for power in range(5)]}}
    service.submit(name="<b>", method="grid", run_cap=None, parameters=ranges)
    local = isosweep.load()
    with pytest.raises(SweepError, match="No trial has completed"):
        local.best()
    assert local.dataframe().empty and "&lt;b&gt; is running" in local._repr_html_()
    while held := service.lease():
        best_lr = 0.0005 * held.params["notional_batch"] ** 0.5
        service.complete(held, 1 + math.log(held.params["lr"] / best_lr) ** 2)

    monkeypatch.setenv("SWEEP_HOME", str(tmp_path_factory.mktemp("elsewhere")))
    monkeypatch.setenv("SWEEP_URL", service.url)
    monkeypatch.setenv("SWEEP_TOKEN", service.home.stored_token("operator"))
    for sweep in (local, isosweep.load("<b>")):
        assert sweep.wait().trials() == service.trials() and sweep.best().value == pytest.approx(1)
        assert list(sweep.dataframe()["lr"]) == [trial.params["lr"] for trial in service.trials()]
        assert [(t.params, t.value) for t in sweep.study().trials] == [
            (t.params, t.value) for t in service.study("<b>")
        ]
        assert sweep.recommend(batch=100).lr == pytest.approx(0.005, rel=0.05)
