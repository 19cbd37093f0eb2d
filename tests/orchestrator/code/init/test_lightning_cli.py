import pytest

from isosweep.errors import InputError
from support.drafts import Drafted

pytestmark = pytest.mark.usefixtures("project")

PARTS = """
    import torch

    class Base(LightningModule):
        def __init__(self, lr: float = 0.02, batch_size: int = 1): ...

        def validation_step(self, batch):
            self.log("val_loss", loss)

    class Model(Base):
        def __init__(self, width: int = 8, **others): ...

    class WithOptimizer(LightningModule):
        def __init__(self, optimizer: OptimizerCallable = torch.optim.Adam): ...

    class Own(torch.optim.SGD):
        def __init__(self, weights, lr=0.001): ...

    class WithOwn(LightningModule):
        def __init__(self, make=Own): ...

    class WithLambda(LightningModule):
        def __init__(self, make=lambda weights: torch.optim.RMSprop(weights, lr=0.001)): ...

    class Data(LightningDataModule):
        def __init__(self, batch_size: int = 32, val_batch_size: int = 500): ...
"""
SEED = "--seed_everything=${envvar:SWEEP_SEED}"


def drafted(call, arguments="", files=None):
    script = f"""
        from lightning.pytorch import cli
        from parts import Data, Model, WithLambda, WithOptimizer, WithOwn

        class Cli(cli.LightningCLI):
            def add_arguments_to_parser(self, parser):
                parser.link_arguments("data.batch_size", "model.batch_size")

        {call}
    """
    return Drafted(script, arguments, {"parts.py": PARTS, **(files or {})})


def test_defaults_come_from_the_signatures():
    found = drafted("Cli(Model, Data, trainer_defaults={'max_epochs': 6})")

    assert found.arguments == ["fit", "${args}", SEED]
    assert found.centres == {"model.lr": 0.02, "data.batch_size": 32, "trainer.max_epochs": 6}
    assert (found.sweep.method, found.sweep.training.replace_trainer) == ("freeze_thaw", True)
    assert found.todo == ""


def test_there_is_no_subcommand_if_the_script_calls_fit():
    assert drafted("Cli(Model, Data, run=False)").arguments == ["${args}", SEED]


def test_later_files_and_flags_win():
    files = {
        "a.yaml": "seed_everything: 9\nmodel: {class_path: parts.Model, init_args: {lr: 0.5}}\ndata: {batch_size: 8}",
        "b.yaml": "batch_size: 128",
    }
    found = drafted("Cli(datamodule_class=Data)", "fit -c a.yaml --data b.yaml --model.lr 0.3", files)

    assert found.centres == {"model.init_args.lr": 0.3, "data.batch_size": 128}
    assert found.sweep.seed == 9


def test_a_class_that_only_the_config_names_is_read():
    files = {
        "a.yaml": "model: {class_path: nets.Net}",
        "nets.py": "class Net:\n  def __init__(self, learning_rate=.4): ...",
    }
    assert drafted("Cli()", "--config a.yaml", files).centres == {"model.init_args.learning_rate": 0.4}


@pytest.mark.parametrize(
    ("call", "arguments", "name"),
    [
        ("Cli(WithOptimizer)", "", "model.optimizer.init_args.lr"),
        ("Cli(WithOwn)", "", "model.make.init_args.lr"),
        ("Cli(WithLambda)", "", "model.make.init_args.lr"),
        ("Cli(Data)", "--optimizer Adam", "optimizer.init_args.lr"),
    ],
)
def test_an_optimizers_own_default(call, arguments, name):
    assert drafted(call, arguments).centres[name] == 1e-3


def test_a_file_that_refers_to_a_parameter_gets_it():
    config = "model: {lr: 0.5}\ndata: {batch_size: 8}\nlr_scheduler: {init_args: {max_lr: '${model.lr}'}}"
    found = drafted("Cli(Model, Data)", "fit --config a.yaml", {"a.yaml": config})

    assert found.arguments == ["fit", "--config", "${config:a.yaml}", "${args}", SEED]
    assert found.centres == {"model.lr": 0.5, "data.batch_size": 8}


def test_other_interpolations_are_pointed_out():
    found = drafted("Cli(Model, Data)", "fit -c a.yaml", {"a.yaml": "model: {width: '${data.val_batch_size}'}"})

    assert found.arguments == ["fit", "-c", "a.yaml", "${args}", SEED]
    assert "To sweep a value that a.yaml interpolates, write ${config:a.yaml}" in found.text


def test_default_config_files():
    call = "Cli(Model, Data, parser_kwargs={'fit': {'default_config_files': ['base.yaml']}})"
    found = drafted(call, files={"base.yaml": "model: {lr: 0.5}"})

    assert found.arguments == ["fit", "${args}", SEED]
    assert found.centres["model.lr"] == 0.5


def test_the_only_config_is_taken_and_one_of_several_is_not():
    found = drafted("Cli(Model, Data)", files={"configs/a.yaml": "model: {lr: 0.5}"})
    assert found.arguments[:2] == ["fit", "--config=configs/a.yaml"]
    assert "configs/a.yaml is the only one here" in found.text

    found = drafted("Cli(Model, Data)", files={"configs/b.yaml": "model: {lr: 0.7}"})
    assert found.centres["model.lr"] == 0.02
    assert "No config file is used, and there are 2 here" in found.todo


def test_a_missing_model_is_marked():
    assert "requires --model=CLASS" in drafted("Cli(datamodule_class=Data)").todo


@pytest.mark.parametrize(
    ("arguments", "message"), [("test", "does not train"), ("-c no.yaml", "Cannot read the config")]
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        drafted("Cli(Model, Data)", arguments)
