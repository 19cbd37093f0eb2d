import pytest

from support import chaos


@pytest.mark.service
def test_every_kind_of_fault_loses_no_trial_and_changes_no_value_weights_or_other_file(shell, postgres, network):
    found = chaos.run(shell, postgres, network, trials=32, faults=len(chaos.FAULTS), agents=2, seed=0)
    assert found.faults.keys() == set(chaos.FAULTS) and found.attempts.total() > 32
    assert (found.lost, found.recorded_twice) == (0, 0) and found.worst_difference < 1e-5
    assert found.weights_checked == 10 and found.worst_weights < 1e-5 and found.changed_files == []
