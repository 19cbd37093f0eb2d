import pytest

from isosweep.errors import InputError
from support.drafts import FLAGS, Drafted

pytestmark = pytest.mark.usefixtures("project")


def with_argparse(*declarations, rest=""):
    lines = [f"parser.add_argument({declaration})" for declaration in declarations]
    return "\n".join(
        ["import argparse", "parser = argparse.ArgumentParser()", *lines, "args = parser.parse_args()", rest]
    )


def test_ranges_are_centred_on_the_defaults():
    parameters = Drafted(FLAGS).sweep.parameters

    assert (parameters["lr"].kind, parameters["lr"].min, parameters["lr"].max) == ("log_uniform_values", 0.01, 1.0)
    assert list(parameters["batch_size"].choices) == [8, 16, 32, 64, 128]


@pytest.mark.parametrize(
    ("declaration", "choices"),
    [
        ("default=1", [1, 2, 4]),
        ("default=4", [2, 4, 8, 16]),
        ("default=50", [12, 25, 50, 100, 200]),
        ("default=24, choices=[24, 48]", [24, 48]),
    ],
)
def test_every_batch_is_one_that_the_script_can_take(declaration, choices):
    drafted = Drafted(with_argparse(f"'--batch', {declaration}"))
    assert list(drafted.sweep.parameters["batch"].choices) == choices


@pytest.mark.parametrize(
    ("declarations", "centres"),
    [
        (["'--test-batch-size', default=9", "'-b', '--batch-size', default=64"], {"batch-size": 64}),
        (["'--eval_batch_size', default=9", "'--train_batch_size', default=64"], {"train_batch_size": 64}),
        (["'--batchSize', default=64", "'--nEpochs', default=5"], {"batchSize": 64, "nEpochs": 5}),
        (["'--min-lr', default=1e-6", "'--lr-decay', default=.9", "'--lr_g', default=2e-4"], {"lr_g": 2e-4}),
        (["'--lr'", "'--lr-base', default=0.1", "'--warmup-epochs', default=5"], {"lr-base": 0.1}),
        (["'--alpha', default=0.3, help='Learning rate (default: 0.3)'"], {"alpha": 0.3}),
        (["'--n', dest='batch_size', default=2 ** 6"], {"n": 64}),
        (["'--lr', default='1e-5'", "'--seed', default=None"], {"lr": 1e-5, "seed": 1}),
        (
            ["'--lr', default=0.1", "'--epochs', default=-1", "'--max_steps', default=900"],
            {"lr": 0.1, "max_steps": 900},
        ),
    ],
)
def test_settings_are_recognised_by_name(declarations, centres):
    assert Drafted(with_argparse(*declarations)).centres == centres


def test_settings_are_recognised_by_their_use():
    rest = "SGD(weights, lr=args.eta)\nDataLoader(rows, args.m)"
    drafted = Drafted(with_argparse("'--eta', default=0.5", "'--m', default=16", "'--k', default=3", rest=rest))
    assert drafted.centres == {"eta": 0.5, "m": 16}


def test_flags_with_one_hyphen_keep_it():
    drafted = Drafted(with_argparse("'-lr', default=0.1", "'--bs', default=16", "'-save_dir'"))

    assert drafted.centres == {"-lr": 0.1, "--bs": 16}
    assert drafted.arguments == ["${args_no_hyphens}", "-save_dir=${trial_dir}"]


def test_the_arguments_go_in_the_command_and_replace_the_defaults():
    script = with_argparse("'data'", "'--amp', action='store_true'", "'--lr', default=0.1", "'-b', '--bs', default=8")
    drafted = Drafted(script, "--amp images --lr=3e-4 -b 256")

    assert drafted.arguments == ["--amp", "images", "--lr=3e-4", "-b", "256", "${args}"]
    assert drafted.centres == {"lr": 3e-4, "bs": 256}
    assert "requires" not in drafted.todo


def test_what_is_required_or_unknown_is_marked():
    declarations = ["'data'", "'--arch', required=True", "'--lr', required=True", "'--out_dir', required=True"]
    drafted = Drafted(with_argparse(*declarations))

    assert "# TODO: The script requires DATA --arch=VALUE. " in drafted.text
    assert "# TODO: lr has no default that could be read, so its range is a guess" in drafted.text
    assert "# TODO: No setting looks like the batch" in drafted.text
    assert drafted.arguments == ["${args}", "--out_dir=${trial_dir}"]


def test_a_script_with_no_rate_or_batch_gets_an_example_to_rename():
    drafted = Drafted(with_argparse("'lr', type=float", "'--depth', default=3"), "0.1")

    assert list(drafted.centres) == ["RENAME_ME"]
    assert "The script's numbers are depth" in drafted.todo
    assert "The argument lr (your arguments) has no flag" in drafted.todo


def test_options_and_constants_are_followed_through_imports():
    options = """
        import argparse
        from . import defaults

        def parse():
            parser = argparse.ArgumentParser()
            parser.add_argument("--lr", default=defaults.RATE * 2)
            parser.add_argument("--epochs", default=1)
            parser.set_defaults(epochs=defaults.Run.epochs)
            return parser.parse_args()
    """
    tool = """
        def main():
            parser.add_argument("--batch_size", default=5)
            parser.add_argument("corpus")

        if __name__ == "__main__":
            parser.add_argument("--seed", default=5)
            main()
    """
    files = {"pkg/options.py": options, "pkg/defaults.py": "RATE = 1e-3\nclass Run:\n  epochs = 7", "tool.py": tool}
    drafted = Drafted("import tool\nfrom pkg.options import parse\ndef main(): parse()\nmain()", files=files)

    assert drafted.centres == {"lr": 2e-3, "epochs": 7}
    assert "requires" not in drafted.todo


def test_a_script_with_relative_imports_runs_as_a_module():
    files = {"pkg/__init__.py": "", "pkg/options.py": FLAGS}
    drafted = Drafted("from .options import args\nprint(args)", files=files, name="pkg/train.py")

    assert drafted.sweep.program == "pkg.train"
    assert drafted.sweep.command[2:4] == ["-m", "${program}"]
    assert drafted.centres == {"lr": 0.1, "batch_size": 32}


def test_an_entry_point_that_nothing_calls_is_marked():
    assert "Nothing in the script calls its main" in Drafted(FLAGS + "def main(): ...").todo


SUBPARSERS = """
    import argparse
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers()
    sub = commands.add_parser("predict")
    sub.add_argument("weights")
    sub.add_argument("--batch", default=512)
    sub = commands.add_parser("learn")
    group = sub.add_argument_group("optimizer")
    group.add_argument("--lr", default=0.1)
    sub.add_argument("--batch", default=32)
"""
CLICK = """
    import click

    @click.group()
    def cli(): ...

    @cli.command()
    @click.argument("weights")
    def predict(weights): ...

    @cli.command("learn")
    @click.option("--lr", default=0.1)
    @click.option("--batch", "-b", "size", default=32)
    def run(lr, size): ...

    cli()
"""
TYPER = """
    import typer
    app = typer.Typer()

    @app.command()
    def predict(weights: str): ...

    @app.command()
    def learn(rate: float = typer.Option(0.1, "--lr"), batch: Annotated[int, typer.Option(help="Rows")] = 32): ...

    app()
"""
FIRE = """
    from fire import Fire
    def predict(weights): ...
    def learn(lr=0.1, *, batch=32): ...
    Fire({"predict": predict, "learn": learn})
"""


@pytest.mark.parametrize("script", [SUBPARSERS, CLICK, TYPER, FIRE], ids=["argparse", "click", "typer", "fire"])
@pytest.mark.parametrize("arguments", ["", "learn"])
def test_only_the_subcommand_that_trains_counts(script, arguments):
    drafted = Drafted(script, arguments)

    assert drafted.arguments == ["learn", "${args}"]
    assert drafted.centres == {"lr": 0.1, "batch": 32}
    assert "requires" not in drafted.todo
    assert ("The subcommand learn is taken" in drafted.text) == (not arguments)


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("import typer\ndef main(batch_size: int = 32): ...\ntyper.run(main)", "batch-size"),
        ("import fire\ndef main(batch_size=32): ...\nfire.Fire(main)", "batch_size"),
        ("from absl import flags\nflags.DEFINE_integer('batch_size', 32, '')", "batch_size"),
        (
            "import tyro\n@dataclass\nclass Data:\n  batch_size: int = 32\n"
            "@dataclass\nclass Args:\n  data: Data = field(default_factory=Data)\ntyro.cli(Args)",
            "data.batch-size",
        ),
    ],
)
def test_a_flag_is_spelt_as_its_library_spells_it(script, name):
    assert Drafted(script).centres == {name: 32}


def test_globals_that_another_file_sets_from_the_command_line():
    script = "lr = 6e-4\nbatch_size = 12\nout_dir = 'out'\nexec(open('override.py').read())\nlr = 1\nmodel_args = {}"
    files = {"override.py": "import sys\nglobals().update(parse(sys.argv))", "small.py": "batch_size = 64"}
    drafted = Drafted(script, "small.py", files)

    assert drafted.centres == {"lr": 6e-4, "batch_size": 64}
    assert drafted.arguments == ["small.py", "${args}", "--out_dir=${trial_dir}"]


HUGGING_FACE = """
    from transformers import HfArgumentParser, Trainer, TrainingArguments

    @dataclass
    class Model:
        name: str = field(metadata={"help": "Which model"})

    @dataclass
    class Training(TrainingArguments):
        learning_rate: float = field(default=2e-4)

    model, args = HfArgumentParser((Model, Training)).parse_args_into_dataclasses()
    Trainer(args=args, eval_dataset=rows).train()
"""


def test_hugging_faces_parser():
    drafted = Drafted(HUGGING_FACE, "--num_train_epochs 5 --eval_strategy epoch")

    assert drafted.centres == {
        "learning_rate": 2e-4,
        "per_device_train_batch_size": 8,
        "num_train_epochs": 5,
        "seed": 42,
    }
    assert drafted.arguments[-2:] == ["${args}", "--output_dir=${trial_dir}"]
    assert drafted.draft.doubts == [
        "The script requires --name=VALUE. Add that to `command`, or give it to `sweep init` after `--`."
    ]


def test_hugging_faces_steps_win_over_its_epochs():
    centres = Drafted(HUGGING_FACE, "--max_steps 500").centres
    assert centres["max_steps"] == 500
    assert "num_train_epochs" not in centres


def test_a_json_file_stays_the_only_argument_of_hugging_faces_parser():
    drafted = Drafted(HUGGING_FACE, "run.json", {"run.json": '{"learning_rate": 1e-5, "output_dir": "out"}'})

    assert drafted.arguments == ["${config:run.json}"]
    assert drafted.centres == {"learning_rate": 1e-5, "output_dir": "${trial_dir}"}


def test_a_seed_with_another_name_gets_the_sweeps_seed():
    drafted = Drafted(with_argparse("'--lr', default=0.1", "'--random-seed', default=13"))

    assert drafted.arguments == ["${args}", "--random-seed=${envvar:SWEEP_SEED}"]
    assert drafted.sweep.seed == 13


def test_a_fixed_seed_is_pointed_out():
    assert "train.py:7 fixes the seed" in Drafted(FLAGS + "torch.manual_seed(0)").text


@pytest.mark.parametrize(
    ("declaration", "is_output"),
    [
        ("'--output', help='The folder for results'", True),
        ("'--output', default='runs/model.pt'", False),
        ("'--checkpoint_dir'", True),
        ("'--model_dir', help='Where the pretrained model is'", False),
        ("'--data_dir'", False),
        ("'--exp_dir', help='The folder to load the pretrained encoder from'", False),
        ("'--run_dir', help='Resume from this run'", False),
        ("'--run_dir', help='Where to save checkpoints, and to resume from'", True),
        ("'--log_dir', default='logs/pretrain', help='The logs of the pretraining'", True),
    ],
)
def test_only_an_output_folder_becomes_the_trials_own(declaration, is_output):
    assert ("${trial_dir}" in Drafted(with_argparse("'--lr', default=0.1", declaration)).text) == is_output


@pytest.mark.parametrize(
    ("declaration", "doubt"),
    [
        ("'--exp_dir', default='first', help='Load the encoder from here'", "exp_dir seems to be an input"),
        ("'--exp_dir', help='Load the encoder from here, and save the head'", "may read from exp_dir"),
    ],
)
def test_a_folder_that_may_be_read_and_written_is_marked(declaration, doubt):
    assert doubt in Drafted(with_argparse("'--lr', default=0.1", declaration)).todo


@pytest.mark.parametrize(
    ("declaration", "rest"),
    [
        ("'--n', default=1000", "DataLoader(test_set, batch_size=args.n)"),
        ("'--n', default=1000", "val_loader = DataLoader(rows, args.n)"),
        ("'--n', default=1000", "DataLoader(MNIST(train=False), args.n)"),
        ("'--batch_size', default=1000, help='batch size for evaluation'", ""),
        ("'--batch_size', default=1000", "DataLoader(testset, args.batch_size)"),
    ],
)
def test_a_batch_for_evaluation_is_not_swept(declaration, rest):
    script = with_argparse(declaration, "'--m', default=64", rest=f"{rest}\nDataLoader(train_set, args.m)")
    assert Drafted(script).centres == {"m": 64}


def test_the_epoch_to_start_from_is_not_the_length():
    script = with_argparse("'--lr', default=0.1", "'--epoch', default=1, help='epoch to start training from'")
    assert Drafted(script).centres == {"lr": 0.1}


def test_the_parameters_come_before_a_bare_double_hyphen():
    assert Drafted(FLAGS, "--lr=0.5 -- rest").arguments == ["--lr=0.5", "${args}", "--", "rest"]


def test_an_unknown_way_of_reading_arguments_is_marked():
    assert "in a way that was not recognised" in Drafted("import sys\nrate = float(sys.argv[1])").todo


def test_a_script_that_takes_nothing_is_refused_with_the_remedy():
    with pytest.raises(InputError, match=r"train.py takes no parameters.*Give it a flag"):
        Drafted("rate = 0.1\nprint(rate)")


def test_a_seed_that_a_constant_fixes_is_noted():
    assert "fixes the seed" in Drafted(FLAGS + "SEED = 123\ntorch.manual_seed(SEED)").text


@pytest.mark.parametrize(("flag", "is_noted"), [("--name", True), ("--out_dir", False)])
def test_weights_outside_the_trials_folder_are_noted(flag, is_noted):
    drafted = Drafted(FLAGS + f"import torch\nparser.add_argument('{flag}')\ntorch.save(weights, path)")
    assert any("cannot fetch the weights" in note for note in drafted.draft.notes) == is_noted
