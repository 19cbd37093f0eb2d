import shlex
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf

from isosweep.code.init.inputs.hydra import hydra_interface
from isosweep.code.init.source.project import Project
from isosweep.errors import InputError
from support.drafts import Drafted

pytestmark = pytest.mark.usefixtures("project")

SCRIPT = """
    import hydra

    @hydra.main(version_base="1.3", config_path="../conf", config_name="train.yaml")
    def main(config): ...

    main()
"""
FILES = {
    "conf/train.yaml": """
        # @package _global_
        defaults:
          - _self_
          - data: small
          - model: net.yaml
          - optimizer@model.optimizer: adam
          - callbacks: [save, stop]
          - paths/local
          - logger: null
          - experiment: null
          - optional machine: default
          - override hydra/job_logging: disabled
        seed: null
        trainer: {_target_: lightning.pytorch.Trainer, min_epochs: 1, max_epochs: 10}
    """,
    "conf/other.yaml": "defaults: [train, _self_]\nseed: 5",
    "conf/data/small.yaml": "batch_size: 32\nrows: 100",
    "conf/data/large.yaml": "defaults: [small, _self_]\nbatch_size: 256",
    "conf/model/net.yaml": "defaults: [{head: linear}, {/data@probe: small}]\n_target_: src.net.Net\nwidth: 4",
    "conf/model/head/linear.yaml": "depth: 1",
    "conf/model/head/deep.yaml": "# @package head\ndepth: 3",
    "conf/optimizer/adam.yaml": "_target_: torch.optim.Adam\nlr: 1e-3",
    "conf/optimizer/sgd.yaml": "_target_: torch.optim.SGD\nlr: 0.1",
    "conf/callbacks/save.yaml": "save: {monitor: val/acc, mode: max, dirpath: '${paths.output_dir}/weights'}",
    "conf/callbacks/stop.yaml": "stop: {patience: 3}",
    "conf/paths/local.yaml": "output_dir: ${hydra:runtime.output_dir}",
    "conf/logger/csv.yaml": "csv: {name: run}",
    "conf/extra/debug.yaml": "# @package _global_\ntrainer: {max_epochs: 1}",
    "conf/experiment/long.yaml": """
        # @package _global_
        defaults:
          - override /data: large
          - override /optimizer@model.optimizer: sgd
          - override /model/head: deep
        seed: 12
        trainer: {max_epochs: 90}
    """,
    "src/net.py": """
        class Net(LightningModule):
            def validation_step(self, batch):
                self.log("val/loss", loss)
                self.log("val/acc", accuracy)
    """,
}


def leaves(value, name=""):
    if not isinstance(value, dict):
        return {name[1:]: value}
    return {leaf: item for key, inner in value.items() for leaf, item in leaves(inner, f"{name}.{key}").items()}


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "experiment=long",
        "experiment=long data=small model.width=9",
        "optimizer@model.optimizer=sgd model/head=deep logger=csv",
        "+extra=debug callbacks=[stop] ++model.bias=2 ~data.rows",
        "~data",
    ],
)
def test_the_config_is_the_one_that_hydra_composes(overrides):
    Drafted(SCRIPT, files=FILES, name="src/train.py")
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base="1.3"):
        composed = hydra.compose("train", shlex.split(overrides))

    interface = hydra_interface(Project(Path("src/train.py")), shlex.split(overrides))

    assert interface.config == leaves(OmegaConf.to_container(composed))
    assert interface.doubts == []


def test_a_project_with_groups():
    drafted = Drafted(SCRIPT, "experiment=long", FILES, name="src/train.py")

    assert drafted.arguments == ["experiment=long", "${args_no_hyphens}", "hydra.run.dir='${trial_dir}'"]
    assert drafted.centres == {"model.optimizer.lr": 0.1, "data.batch_size": 256, "trainer.max_epochs": 90, "seed": 12}
    assert drafted.metric == ("val/acc", "maximize")
    assert (drafted.sweep.method, drafted.sweep.training.replace_trainer) == ("freeze_thaw", True)
    assert drafted.todo == ""


def test_another_primary_config():
    assert Drafted(SCRIPT, "--config-name other", FILES, name="src/train.py").centres["seed"] == 5


def with_config(text, arguments="", **files):
    return Drafted(SCRIPT, arguments, {"conf/train.yaml": text, **files}, name="src/train.py")


def test_the_source_of_an_interpolation_is_swept():
    config = (
        "base: 0.3\nopt: {lr: '${base}'}\ndata: {rows: 16, batch_size: '${.rows}'}\nmodel: {lr: '${mul:${base},2}'}"
    )
    assert with_config(config).centres == {"base": 0.3, "data.rows": 16}


def test_a_value_that_only_a_signature_has_is_added():
    files = {"data.py": "class Data:\n  def __init__(self, batch_size=64): ..."}
    drafted = with_config("data: {_target_: data.Data}\nopt: {_target_: torch.optim.Adam}", **files)
    assert drafted.centres == {"+opt.lr": 1e-3, "+data.batch_size": 64}


def test_what_is_missing_is_marked():
    drafted = with_config("defaults: [{data: '???'}, {model: absent}, train]\nlr: 0.1\nroot: ???")

    assert "The script requires data=VALUE root=VALUE." in drafted.todo
    assert "model/absent was not found" in drafted.todo


def test_dataclass_configs():
    script = """
        import hydra

        @dataclass
        class Sgd:
            lr: float = 0.05

        @dataclass
        class Data:
            batch_size: int = 8

        @dataclass
        class Config:
            defaults: list = field(default_factory=lambda: ["_self_", {"optimizer": "sgd"}])
            data: Data = field(default_factory=lambda: Data(batch_size=64))
            epochs: int = 4

        store = ConfigStore.instance()
        store.store(name="config", node=Config)
        store.store(group="optimizer", name="sgd", node=Sgd)

        @hydra.main(version_base=None, config_name="config")
        def main(config): ...

        main()
    """
    assert Drafted(script).centres == {"optimizer.lr": 0.05, "data.batch_size": 64, "epochs": 4}


def test_a_multirun_is_refused():
    with pytest.raises(InputError, match="Leave Hydra's --multirun out"):
        with_config("lr: 0.1", "-m lr=1,2")
