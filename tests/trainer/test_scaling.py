import pytest

import isobatch


def test_scaling_rules():
    assert isobatch.scale_lr(0.1, 256, 64) == pytest.approx(0.2)
    assert isobatch.scale_lr(0.1, 256, 64, rule="linear") == pytest.approx(0.4)
    assert isobatch.scale_lr(
        0.1, 256, 64, rule=lambda lr, notional, reference: lr + notional - reference
    ) == pytest.approx(192.1)
    with pytest.raises(ValueError, match="'linear', 'sqrt'"):
        isobatch.scale_lr(0.1, 256, 64, rule="cubic")
