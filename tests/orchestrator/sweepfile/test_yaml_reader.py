"""Tests how a sweep file's bytes become values."""

import json

import pytest
import yaml

from isosweep.errors import InputError
from support.sweep_files import PROGRAM_HEAD, RECIPE_FILE, with_x


@pytest.mark.parametrize(
    "saved",
    [
        RECIPE_FILE.replace("\n", "\r\n"),
        RECIPE_FILE.encode("utf-8-sig"),
        RECIPE_FILE.encode("utf-16"),
        f"\ufeff{RECIPE_FILE}".encode("utf-16-be"),
        f"---\n# a comment\n{RECIPE_FILE}\n\n",
    ],
    ids=["crlf", "bom", "utf-16", "utf-16-be", "comments"],
)
def test_however_it_was_saved(read_sweep, saved):
    assert read_sweep(saved) == read_sweep()


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (RECIPE_FILE.encode("cp1252"), "s.yaml:11: this line is not UTF-8 text. Save the file as UTF-8."),
        (RECIPE_FILE.encode("utf-16-le"), "Save the file as UTF-8."),
        (RECIPE_FILE.replace("é", "e").encode("utf-16-be"), "s.yaml:1: this line is not UTF-8 text."),
        (RECIPE_FILE.encode("utf-32"), "s.yaml:1: this line is not UTF-8 text."),
        (f"{RECIPE_FILE}\x1a", "s.yaml:14: this line has the control character U+001A. Remove it."),
        (f"{RECIPE_FILE}\x1a".encode("utf-16"), "s.yaml:14: this line has the control character U+001A."),
    ],
    ids=["cp1252", "utf-16-le without a bom", "utf-16-be without a bom", "utf-32", "ctrl-z", "ctrl-z in utf-16"],
)
def test_any_other_file_is_told_how_to_save_it(read_sweep, saved, message):
    with pytest.raises(InputError) as raised:
        read_sweep(saved)
    assert message in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("\n  ", "\n\xa0\xa0", 6),
        ("  budget", "\xa0 budget", 13),
        ("    max", "  \xa0\xa0max", 10),
        ("method: ", "method:\xa0", 2),
        (", goal", ",\xa0goal", 3),
        ("goal: ", "goal:\xa0", 3),
        ("{value: café}", "{values: [a,\xa0b]}", 11),
        ("{value: café}", "\n    values:\n    - a\n    -\xa0b", 14),
        ("{value: café}", "\n    value: 3\xa0# three", 12),
        ("{value: café}", "\n    value: 3\xa0", 12),
        ("note:", "note\xa0:", 11),
    ],
)
def test_a_no_break_space_in_place_of_a_space_is_refused_with_its_line(read_sweep, old, new, line, encoding):
    with pytest.raises(InputError, match=f"s.yaml:{line}: this line has a no-break space"):
        read_sweep(RECIPE_FILE.replace(old, new).encode(encoding))


def test_a_no_break_space_is_kept_inside_text_and_allowed_in_a_comment(read):
    sweep = read(with_x("{values: [10\xa0km, '\xa0a,\xa0b']}  # see:\xa0here\xa0")).sweep
    assert sweep.parameters["x"].values == ["10\xa0km", "\xa0a,\xa0b"]


def test_limits(read_sweep):
    laughs = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 25))
    for text in (laughs, "a: &a [*a]", "a: " + "[" * 5000 + "]" * 5000, "#" * (2**20 + 1)):
        with pytest.raises(InputError, match="at most"):
            read_sweep(text)


def test_plain_values_mean_what_they_do_to_wandb(read):
    texts = ["no", "On", "y", "010", "008", "0x1F", "1_000", "1:30", "None", "~", "1.", ".5", "-7", "=", "1.2.3", "0o7"]
    found = read(with_x(f"{{values: [{', '.join(texts)}, 1e-4, 3E6, 1.0e4, !!float 1e-5, 2024-01-01]}}"))
    from_pyyaml = ["=" if text == "=" else yaml.safe_load(text) for text in texts]
    assert repr(found.sweep.parameters["x"].values) == repr([*from_pyyaml, 1e-4, 3e6, 1e4, 1e-5, "2024-01-01"])


def test_anchors_and_json_escapes_give_the_plain_files_sweep(read):
    plain = read(f"{PROGRAM_HEAD}parameters:\n  on: {{min: 1, max: 4}}\n  b: {{min: 1, max: 9}}\n  é: {{value: 🙂}}\n")
    anchor = "common: &c {min: 1, max: 4}\n"
    shared = f"{anchor}{PROGRAM_HEAD}parameters:\n  on: *c\n  b: {{<<: *c, max: 9}}\n  é: {{value: 🙂}}\n"
    as_json = json.dumps(plain.sweep.model_dump(mode="json", exclude={"nesting", "floats", "training", "limits"}))
    for other in (read(shared), read(as_json)):
        assert (other.sweep.fingerprint, other.warnings) == (plain.sweep.fingerprint, [])
    assert list(plain.sweep.parameters) == ["on", "b", "é"]
