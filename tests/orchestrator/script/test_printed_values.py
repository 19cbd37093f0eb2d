"""Which values `metric.pattern` finds in a program's output."""

import pytest

from isosweep.script.printed_values import PrintedValues


def found(pattern, text):
    """Return the values and the warnings, which must not depend on how the text is cut into writes."""
    results = []
    for pieces in ([text], text):
        warnings = []
        printed = PrintedValues(pattern, warnings.append)
        results.append(([str(value) for piece in pieces for _, value in printed.add(piece)], warnings))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("loss: 0.25\nnothing\nloss: 3, acc: 1\r\nloss: 0.5.\nloss: 9", ["0.25", "3.0", "0.5"]),
        ("\rloss: 3\rloss: 2\rloss: 1\n", ["1.0"]),
        ("\x1b[32mloss: \x1b[1m0.5\x1b[0m\n", ["0.5"]),
        ("\rloss: 3\x1b[A\nwandb: loss: 4\n", []),
        ("\rloss: 3\x1b[Aloss: 2\n", ["2.0"]),
        ("loss: 1.5e-05\nloss: -0.5\nloss: nan\nloss: -inf\n", ["1.5e-05", "-0.5", "nan", "-inf"]),
        ("loss: 1,234.56\nloss: 1,234,567\n", ["1234.56", "1234567.0"]),
        ("rate: nan, no loss\n", []),
    ],
)
@pytest.mark.parametrize("pattern", [r"loss: ([0-9.]+)", r"loss: (\S+)"])
def test_each_finished_line_gives_its_value(pattern, text, values):
    assert found(pattern, text) == (values, [])


@pytest.mark.parametrize("pattern", [r"loss (\d+\.\d{4})", r"loss.*?([\d.]+)"])
def test_a_loose_or_a_strict_group_gives_the_whole_number(pattern):
    text = "loss nan acc 0.5000\nloss -0.2500 lr 1e-05\nloss 0.1250 lr 1e-05\n"
    assert found(pattern, text) == (["nan", "-0.25", "0.125"], [])


def test_a_doubtful_match_gets_one_warning():
    values, (warning,) = found(r"loss: (\S+)", "loss: 1,5\nloss: high\nloss: 2\n")
    assert values == ["2.0"] and "'1,5', which is no number" in warning
    values, (warning,) = found(r"loss: (\S+)", "train_loss: 1 val_loss: 2\n")
    assert values == ["1.0"] and "matches more than once" in warning
