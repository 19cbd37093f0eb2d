import pytest

from isosweep.errors import InputError
from support.drafts import FLAGS, Drafted

pytestmark = pytest.mark.usefixtures("project")

YAML = "train: {batch_size: 32, epochs: 3}\nval: {batch_size: 100}\nopt: {lr: 1e-3}\nscheduler: {max_lr: 5, epochs: 1}"
CENTRES = {"opt.lr": 1e-3, "train.batch_size": 32, "train.epochs": 3}


def taking(declaration):
    return f"import argparse, yaml\nparser = argparse.ArgumentParser()\nparser.add_argument({declaration})\n"


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        (taking("'--conf_file', default='./confs/a.yaml'"), "", ["--conf_file=${config:confs/a.yaml}"]),
        (taking("'--cfg', default=Path(__file__).parent / 'confs' / 'a.yaml'"), "", ["--cfg=${config:confs/a.yaml}"]),
        (taking("'-c', default='other.yaml'"), "-c confs/a.yaml", ["-c", "${config:confs/a.yaml}"]),
        (taking("'--config'"), "--config=confs/a.yaml", ["--config=${config:confs/a.yaml}"]),
        (taking("'file'"), "confs/a.yaml", ["${config:confs/a.yaml}"]),
        ("import sys, yaml\nyaml.safe_load(open(sys.argv[1]))", "confs/a.yaml", ["${config:confs/a.yaml}"]),
    ],
)
def test_the_config_is_replaced_by_the_trials_copy(script, arguments, expected):
    drafted = Drafted(script, arguments, {"confs/a.yaml": YAML})

    assert drafted.arguments == expected
    assert drafted.centres == CENTRES
    assert "requires" not in drafted.todo


@pytest.mark.parametrize(("name", "text"), [("a.json", '{"opt": {"lr": 0.2}}'), ("a.toml", "[opt]\nlr = 0.2")])
def test_json_and_toml(name, text):
    assert Drafted(taking(f"'--config', default='{name}'"), files={name: text}).centres == {"opt.lr": 0.2}


@pytest.mark.parametrize("script", [taking("'config'"), "import sys, yaml\nyaml.safe_load(open(sys.argv[1]))"])
def test_the_only_config_is_taken_and_that_is_said(script):
    drafted = Drafted(script, files={"configs/a.yaml": YAML, "environment.yaml": "name: x"})

    assert drafted.arguments == ["${config:configs/a.yaml}"]
    assert "configs/a.yaml is the only one here" in drafted.text


def test_one_of_several_configs_is_not_guessed():
    drafted = Drafted(taking("'--config', required=True"), files={"a.yaml": YAML, "b.yaml": YAML})

    assert "${config" not in drafted.text
    assert "with `-- --config FILE`" in drafted.todo


def test_a_batch_that_is_a_list_is_scaled_as_a_whole():
    drafted = Drafted(taking("'config'"), "a.yaml", {"a.yaml": "batch_size: [4, 4, 8]"})
    assert list(drafted.sweep.parameters["batch_size"].choices) == [[2, 2, 4], [4, 4, 8], [8, 8, 16], [16, 16, 32]]


def test_folders_and_seeds_beside_a_config():
    script = taking("'config'") + "parser.add_argument('--log_dir', required=True)"
    drafted = Drafted(script, "a.yaml", {"a.yaml": "lr: 0.1\nrun: {save_dir: out, seed: 3}"})

    assert drafted.arguments == ["${config:a.yaml}", "--log_dir=${trial_dir}"]
    assert drafted.centres == {"lr": 0.1, "run.save_dir": "${trial_dir}", "run.seed": "${envvar:SWEEP_SEED}"}
    assert "\nseed: 3 " in drafted.text
    assert "requires" not in drafted.todo


def test_flags_take_their_defaults_from_a_config_that_sets_them():
    script = FLAGS + "parser.add_argument('--config')\nparser.set_defaults(**load(args.config))"
    drafted = Drafted(script, "--config a.yaml", {"a.yaml": "lr: 0.5"})

    assert drafted.arguments == ["--config", "a.yaml", "${args}"]
    assert drafted.centres == {"lr": 0.5, "batch_size": 32}


def test_a_config_that_may_win_over_a_flag_is_marked():
    drafted = Drafted(FLAGS + "parser.add_argument('--config', default='a.yaml')", files={"a.yaml": "opt: {lr: 0.5}"})
    assert "a.yaml sets opt.lr too. Check that the flag lr wins" in drafted.todo


def test_data_in_json_is_not_taken_for_a_config():
    assert Drafted(FLAGS, "--train_file rows.json", {"rows.json": "[1, 2]"}).centres == {"lr": 0.1, "batch_size": 32}


FIXED = "import yaml\nPATH = 'config.yaml'\nconfig = yaml.safe_load(open(PATH))\n"


def test_a_fixed_path_is_refused_with_the_remedy():
    with pytest.raises(InputError, match=r'takes no parameters.*train.py:3 reads config.yaml.*"--config"'):
        Drafted(FIXED, files={"config.yaml": YAML})


def test_a_fixed_path_beside_other_flags_is_marked():
    assert "reads config.yaml by a fixed path" in Drafted(FIXED + taking("'--gpu'"), files={"config.yaml": YAML}).todo


def test_omegaconf_merges_arguments_into_a_fixed_config():
    script = "from omegaconf import OmegaConf\nOmegaConf.merge(OmegaConf.load('config.yaml'), OmegaConf.from_cli())"
    drafted = Drafted(script, "train.epochs=9", {"config.yaml": YAML})

    assert drafted.arguments == ["train.epochs=9", "${args_no_hyphens}"]
    assert drafted.centres == CENTRES | {"train.epochs": 9}


@pytest.mark.parametrize(
    "script",
    [
        "defaults = dict(lr=0.1, batch_size=32)\nwandb.init(config=defaults)\nconfig = wandb.config",
        "with wandb.init(config={'lr': 0.1, 'batch_size': 32}) as run:\n  train(run.config)",
        "@dataclass\nclass C:\n  lr: float = 0.1\n  batch_size: int = 32\n"
        "wandb.init(config=asdict(C()))\nwandb.config.lr",
    ],
)
def test_wandb_config(script):
    drafted = Drafted("import wandb\n" + script)

    assert drafted.arguments == []
    assert drafted.centres == {"lr": 0.1, "batch_size": 32}


def test_wandb_config_without_defaults_is_marked():
    assert "lr has no default" in Drafted("import wandb\nwandb.init()\nconfig = wandb.config\nuse(config['lr'])").todo


def test_a_config_that_wandb_only_records_takes_nothing():
    with pytest.raises(InputError, match="takes no parameters"):
        Drafted("import wandb\nwandb.init(config={'lr': 0.1})\nwandb.config.update({'depth': 2})")


def overriding(declaration, arguments=""):
    script = taking("'--config', default='a.yaml'") + f"parser.add_argument({declaration})\nprint('val loss', loss)"
    return Drafted(script, arguments, {"a.yaml": YAML})


@pytest.mark.parametrize(
    ("declaration", "arguments", "centre"),
    [
        ("'--lr'", "--lr 0.003", {"opt.lr": 0.003}),
        ("'--lr'", "--lr=0.003", {"opt.lr": 0.003}),
        ("'-b', '--batch-size'", "-b 8", {"train.batch_size": 8}),
        ("'--epochs'", "--epochs 7", {"train.epochs": 7}),
        ("'--lr'", "", {}),
    ],
)
def test_a_flag_that_would_override_the_config_gives_the_centre_and_leaves_the_command(declaration, arguments, centre):
    drafted = overriding(declaration, arguments)

    assert drafted.arguments == ["--config=${config:a.yaml}"]
    assert (drafted.centres, drafted.todo) == (CENTRES | centre, "")


@pytest.mark.parametrize(
    ("declaration", "arguments", "doubt"),
    [
        ("'--lr', default=0.003", "", "may override opt.lr of a.yaml"),
        ("'--lr', default=0.003", "--lr 0.1", "may override opt.lr of a.yaml"),
        ("'--learning_rate'", "--learning_rate 0.1", "may override opt.lr of a.yaml"),
        ("'--lr', default=choose_rate()", "", "may override opt.lr of a.yaml"),
        ("'--opts', nargs='*'", "--opts opt.lr 0.1", "Your arguments set opt.lr"),
    ],
)
def test_a_flag_that_may_still_override_the_config_is_marked(declaration, arguments, doubt):
    assert doubt in overriding(declaration, arguments).todo


OPTIONAL_CONFIG = taking("'-c', '--config'") + "parser.add_argument('--lr')\nparser.add_argument('--batch_size')"


@pytest.mark.parametrize("arguments", ["", "--config=a.yaml"])
def test_the_config_is_swept_if_the_flags_only_override_it(arguments):
    drafted = Drafted(OPTIONAL_CONFIG, arguments, {"a.yaml": YAML + "\nsave_dir: saved"})

    assert drafted.arguments == ["--config=${config:a.yaml}"]
    assert drafted.centres == CENTRES | {"save_dir": "${trial_dir}"}


def test_one_of_several_optional_configs_is_asked_for():
    assert "with `-- --config FILE`" in Drafted(OPTIONAL_CONFIG, files={"a.yaml": YAML, "b.yaml": YAML}).todo


def test_an_optional_config_is_left_out_if_the_flags_have_defaults():
    assert Drafted(FLAGS + "parser.add_argument('--config')", files={"a.yaml": YAML}).arguments == ["${args}"]
