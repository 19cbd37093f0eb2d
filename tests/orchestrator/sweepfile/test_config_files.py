"""Merging parameters into a project's config has the effect of editing it by hand, as the script's parser reads it."""

import json
import tomllib

import pytest
import yaml
from omegaconf import OmegaConf

from isosweep.errors import InputError
from isosweep.sweepfile.config_files import assign_to_files, merged_text, read_settings


@pytest.fixture
def merge(tmp_path):
    def merge(name, content, params):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return merged_text(tmp_path / name, params)

    return merge


@pytest.mark.parametrize(
    ("name", "content", "parse"),
    [
        ("c.yaml", "opt: {lr: 0.1, name: adam}\nlayers:\n- size: 1\n- size: 2\na.b: 1\n", yaml.safe_load),
        ("c.json", '{"opt": {"lr": 0.1, "name": "adam"}, "layers": [{"size": 1}, {"size": 2}], "a.b": 1}', json.loads),
        (
            "c.json",
            '{"opt": {"lr": 0.1, "name": "adam"}, "layers": [{"size": 1}, {"size": 2}], "a.b": 1}',
            yaml.safe_load,
        ),
        (
            "c.toml",
            '"a.b" = 1\n[opt]\nlr = 0.1\nname = "adam"\n[[layers]]\nsize = 1\n[[layers]]\nsize = 2',
            tomllib.loads,
        ),
    ],
)
@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_values_go_to_their_dotted_names(merge, tmp_path, name, content, parse, saved):
    texts = ["no", "1e3", "a: b # é\n", "${x}"]
    params = {"opt.lr": 1e-5, "layers.1.size": 1.0, "a.b": texts, "new.deep": {"on": True}}
    assert repr(sorted(parse(merge(name, saved(content), params)).items())) == repr(
        [
            ("a.b", texts),
            ("layers", [{"size": 1}, {"size": 1.0}]),
            ("new", {"deep": {"on": True}}),
            ("opt", {"lr": 1e-5, "name": "adam"}),
        ]
    )
    settings = {"opt.lr": 0.1, "opt.name": "adam", "layers.0.size": 1, "layers.1.size": 2, "a.b": 1}
    assert read_settings(tmp_path / name) == settings


ANCHORS = """
lr: &lr 0.1
warm: *lr
train: &train {batch: 8, augment: {flip: true}}
val: *train
test: {<<: *train, name: t}
empty:
"""


@pytest.mark.parametrize(
    ("params", "old", "new"),
    [
        ({"lr": [1]}, "0.1", "[1]"),
        ({"warm": 0.5}, "*lr", "0.5"),
        ({"train.batch": 4}, "batch: 8", "batch: 4"),
        ({"val.augment.flip": None}, "val: *train", "val: {batch: 8, augment: {flip: null}}"),
        ({"test.augment.flip": False}, "name: t", "name: t, augment: {flip: false}"),
        ({"empty.x": 1}, "empty:", "empty: {x: 1}"),
    ],
)
def test_anchors_act_as_after_an_edit_by_hand(merge, params, old, new):
    merged = yaml.safe_load(merge("c.yaml", ANCHORS, params))
    assert merged == yaml.safe_load(ANCHORS.replace(old, new)) != yaml.safe_load(ANCHORS)


def test_what_is_not_swept_keeps_its_meaning(merge):
    text = (
        "x: 0\na: [1e-4, !!float 1e-4, !!str 12, '12', yes, 010, -1, ~, 2026-01-01, .5, é]\nb: {none: , 1: on}\n"
        "c: |\n  two\n  lines\nd: 1:30\ne: 12:30 noon\nf: !!python/tuple [1, 2]\ng: plain\n  folded\nh: ''\n"
    )
    assert repr(yaml.full_load(merge("c.yaml", text, {"x": 0}))) == repr(yaml.full_load(text))


def test_interpolations_and_own_tags_stay(merge):
    merged = OmegaConf.create(
        merge("c.yaml", "lr: 1\nmodel:\n  lr: ${lr}\n  name: run-${lr}\n  m: ???\n", {"lr": 1e-5})
    )
    assert OmegaConf.to_container(merged.model, resolve=True) == {"lr": 1e-5, "name": "run-1e-05", "m": "???"}
    text = merge("c.yaml", "lr: 1\nopt: !name:torch.optim.Adam\n  lr: !ref <lr>\n  eps: 1\n", {"opt.eps": 2})
    ((_, _), (_, optimizer)) = yaml.compose(text).value
    assert optimizer.tag == "!name:torch.optim.Adam"
    assert [(node.tag, node.value) for _, node in optimizer.value] == [("!ref", "<lr>"), ("tag:yaml.org,2002:int", "2")]


def test_a_swept_value_keeps_a_tag_that_suits_it(merge):
    text = "a: !path x\nb: !!python/tuple [1]\nc: !ref <x>\nd: !PLACEHOLDER\ne: !!float 1"
    merged = yaml.compose(merge("c.yaml", text, {"a": "y", "b": [2], "c": 1, "d": "z", "e": "t"}))
    assert [node.tag.split(":")[-1] for _, node in merged.value] == ["!path", "python/tuple", "int", "str", "str"]


def test_null_takes_a_key_out_of_toml(merge):
    assert tomllib.loads(merge("c.toml", "a = 1\nb = 2", {"a": None})) == {"b": 2}


@pytest.mark.parametrize(
    ("name", "content", "params", "words"),
    [
        ("c.yaml", "model: resnet", {"model.lr": 1}, "model is a single value"),
        ("c.json", '{"model": "resnet"}', {"model.lr": 1}, "model is a single value"),
        ("c.yaml", "a: [1]", {"a.3": 1}, "no item 3"),
        ("c.json", '{"a": [1]}', {"a.x": 1}, "no item x"),
        ("c.yaml", "a: 1\nb: [", {}, r"c.yaml:\d: not valid YAML"),
        ("c.yaml", "a: 1\n---\nb: 2", {}, "not valid YAML"),
        ("c.yaml", "- 1", {}, "keys and values"),
        ("c.yaml", "a:\n\xa0\xa0b: 1", {}, "c.yaml:2: .*no-break space"),
        ("c.yaml", "a:\xa0b\nc: 1", {}, "c.yaml:1: .*no-break space"),
        ("c.yaml", b"a: caf\xe9", {}, "UTF-8"),
        ("c.json", '{"a": 1,}', {}, "not valid JSON"),
        ("c.toml", "a = ", {}, "not valid TOML"),
        ("c.toml", "a = 1", {"a": [None]}, "cannot hold a null"),
        ("c.py", "a = 1", {}, "must end with"),
        pytest.param("c.yaml", " " * 2**23, {}, "at most 4 MiB", id="large"),
    ],
)
def test_a_config_that_cannot_take_the_parameters_is_refused(merge, name, content, params, words):
    with pytest.raises(InputError, match=words):
        merge(name, content, params)


def test_aliases_that_expand_without_bound_are_refused(tmp_path):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 20)]
    (tmp_path / "c.yaml").write_text("\n".join(["a0: &a0 1", *levels]))
    with pytest.raises(InputError, match="aliases expanded"):
        read_settings(tmp_path / "c.yaml")


def test_of_several_configs_each_gets_the_names_that_it_has(tmp_path):
    model, data = tmp_path / "model.yaml", tmp_path / "data.json"
    model.write_text("lr: 1\nseed: 0")
    data.write_text('{"loader": {"batch": 1}, "seed": 0}')
    assigned = assign_to_files([model, data], ["lr", "loader", "seed", "new"])
    assert assigned == {model: ["lr", "seed", "new"], data: ["loader", "seed"]}
