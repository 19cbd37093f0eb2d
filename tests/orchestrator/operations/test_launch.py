"""Checks that a sweep can be launched, changed and read from Python, with nothing printed."""

import pytest

from isosweep.controller.listen import Listen
from isosweep.errors import InputError
from isosweep.operations.control import apply_action
from isosweep.operations.launch import LaunchOptions, launch_sweep
from isosweep.operations.results import open_results
from isosweep.protocol.operator_api import ActionRequest
from isosweep.settings import Settings
from support.service import sweep

ON_A_FREE_PORT = LaunchOptions(Listen(port=0))


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEP_HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    return Settings.load()


def test_a_sweep_is_changed_with_its_controller_and_then_without_it(settings, capfd):
    warnings = []
    with launch_sweep(settings, sweep(), ON_A_FREE_PORT, warnings.append):
        paused = apply_action("pause", ActionRequest(), database=None)
    cancelled = apply_action("cancel", ActionRequest(), database=None)
    assert (paused.result.status.state, paused.has_controller) == ("paused", True)
    assert (open_results(None).status("s").state, cancelled.has_controller) == ("cancelled", False)
    assert capfd.readouterr() == ("", "")


def test_a_second_launch_submits_to_the_running_controller_unless_a_flag_contradicts_it(settings, tmp_path):
    warnings = []
    with launch_sweep(settings, sweep(), ON_A_FREE_PORT, warnings.append) as first:
        with launch_sweep(settings, sweep(name="t"), ON_A_FREE_PORT, warnings.append) as second:
            assert (second.accepted.name, second.server, second.address) == ("t", None, first.address)
        on_another_database = LaunchOptions(Listen(), database=str(tmp_path / "other.db"))
        with (
            pytest.raises(InputError, match="does not match --db"),
            launch_sweep(settings, sweep(), on_another_database, warnings.append),
        ):
            pass


@pytest.mark.parametrize(
    ("agents", "given", "expected"), [(0, [], []), (2, [], [None, None]), (2, [5], [5, 5]), (2, [5, 7], [5, 7])]
)
def test_local_agents_get_one_memory_limit_for_all_or_one_each(agents, given, expected):
    assert LaunchOptions(Listen(), agents=agents, memory_limits=given).limit_of_each_agent == expected


@pytest.mark.parametrize(("agents", "given"), [(0, [5]), (1, [5, 7]), (3, [5, 7])])
def test_memory_limits_that_do_not_match_the_agents_are_refused(agents, given):
    with pytest.raises(InputError, match="once for each"):
        LaunchOptions(Listen(), agents=agents, memory_limits=given)


@pytest.mark.parametrize("no_tls", [False, True])
def test_a_launch_does_not_join_a_controller_that_differs_in_tls(settings, no_tls):
    same, other = (LaunchOptions(Listen("0.0.0.0", port=0, no_tls=flag)) for flag in (no_tls, not no_tls))
    with launch_sweep(settings, sweep(), same, print) as first:
        assert first.address.url.startswith("http://" if no_tls else "https://")
        with launch_sweep(settings, sweep(name="t"), same, print) as second:
            assert second.server is None
        with pytest.raises(InputError, match="does not match --host"), launch_sweep(settings, sweep(), other, print):
            pass


@pytest.mark.parametrize("file", ["certificate", "key"])
def test_no_tls_with_a_certificate_or_a_key_is_refused(file, tmp_path):
    with pytest.raises(InputError, match="--no-tls contradicts"):
        Listen(no_tls=True, **{file: tmp_path / "sweep.pem"})
