"""What a launch says of how the parameters reach a program."""

import pytest

from isosweep.code import comparison
from isosweep.code.parameter_checks import find_parser, parameter_warnings
from isosweep.code.shipment import make_shipment
from isosweep.errors import InputError
from isosweep.sweepfile.arguments import Parser
from support.folders import write
from support.service import sweep

BARE = ["python", "train.py"]


def program(command, **keys):
    return sweep(recipe=None, command=command, training={}, **keys)


@pytest.mark.parametrize(
    ("script", "command", "words"),
    [
        ("import hydra, wandb\nwandb.init(config=dict(cfg))", BARE, "none of the parameters"),
        ("import wandb\nwandb.config.update(args)\nprint(model.config)", BARE, "none of the parameters"),
        ("import yaml\nyaml.safe_load(open('c.yaml'))", [*BARE, "${args}"], "neither its arguments"),
        ("", ["installed-tool"], "unless it reads wandb.config"),
        ("import wandb\nlr = wandb.config.lr", BARE, None),
        ("import wandb\nwith wandb.init() as run:\n    run.config['lr']", BARE, None),
        ("import wandb\nconfig = wandb.init().config", BARE, None),
        ("import sys\nprint(sys.argv)", [*BARE, "${args_json}"], None),
        ("from a_library import main\nmain()", [*BARE, "${args}"], None),
    ],
)
def test_a_program_that_gets_its_parameters_in_no_way_is_pointed_out(project, script, command, words):
    write(project, {"train.py": script})
    assert [words in warning for warning in parameter_warnings(program(command))] == ([True] if words else [])


def test_a_name_that_the_config_lacks_is_pointed_out(project):
    write(project, {"train.py": "", "c.yaml": "model: {init_args: {lr: 1}}\nname: a\nsizes: [1]"})
    command = [*BARE, "--config=${config:c.yaml}"]
    parameters = {"model.lr": {"values": [1, 2]}, "name": {"value": "b"}, "sizes": {"value": [2]}}
    (warning,) = parameter_warnings(program(command, parameters=parameters))
    assert "c.yaml has no model.lr" in warning and "Did you mean 'model.init_args.lr'?" in warning
    assert not list(parameter_warnings(program([*command, "${args}"], parameters=parameters)))
    with pytest.raises(InputError, match=r"no place for the parameter name\.x"):
        list(parameter_warnings(program(command, parameters={"name.x": {"value": 1}})))
    assert "there is no config d.yaml" in next(parameter_warnings(program([*BARE, "${config:d.yaml}"])))


def test_the_config_must_be_the_same_on_every_agent(project, tmp_path_factory):
    write(project, {"train.py": "", "c.yaml": "x: 1\nepochs: 2", ".gitignore": "c.yaml"})
    command = [*BARE, "${config:c.yaml}"]
    launched = comparison.digests(program(command))
    write(project, {"c.yaml": "x: 1\nepochs: 3"})
    assert comparison.difference(launched).text == "c.yaml differs from the launcher's copy"
    with pytest.raises(InputError, match=r"Trials need c\.yaml, but it is ignored"):
        make_shipment(program(command, ship_code=True), None, tmp_path_factory.mktemp("state"))


@pytest.mark.parametrize(
    ("script", "parser"),
    [
        ("import hydra", Parser.HYDRA),
        ("from omegaconf import OmegaConf", Parser.HYDRA),
        ("from lightning.pytorch.cli import LightningCLI", Parser.JSONARGPARSE),
        ("import sacred  # not hydra", Parser.OTHER),
    ],
)
def test_the_parser_is_known_by_its_import(project, script, parser):
    write(project, {"train.py": "import helper", "helper.py": script})
    assert find_parser(program(BARE)) is parser
    assert find_parser(program(["installed-tool", "${args_no_hyphens}"])) is Parser.OTHER
    assert find_parser(program(["fairseq-hydra-train"])) is Parser.HYDRA
