import logging
import math
import re
from contextlib import redirect_stdout
from io import StringIO
from textwrap import dedent

import pytest

from support.drafts import FLAGS, Drafted

pytestmark = pytest.mark.usefixtures("project")

LIGHTNING = "import lightning\nlightning.Trainer()\n"
HUGGING_FACE = "from transformers import Trainer, TrainingArguments\n"


def drafted(code, header=""):
    return Drafted(FLAGS + header + dedent(code))


def module(validation, rest=""):
    return f"""
        class Net(LightningModule):
            def training_step(self, batch):
                self.log("train_loss", loss)
                self.shared(batch, "train")

            def test_step(self, batch):
                self.log("test_loss", loss)

            def validation_step(self, batch):
                {validation}

            {rest}
    """


@pytest.mark.parametrize(
    ("code", "metric"),
    [
        (module("self.log('val_acc', a); self.log('val_loss', b)"), ("val_loss", "minimize")),
        (module("self.log('valid/F1', a)"), ("valid/F1", "maximize")),
        (module("self.log('wer', a)"), ("wer", "minimize")),
        (module("pass"), ("test_loss", "minimize")),
        (module("logs = {'n': 1}; logs['val_mae'] = a; self.log_dict(logs)"), ("val_mae", "minimize")),
        (module("self.log_dict(self.scores())", "def scores(self): return dict(val_auc=1)"), ("val_auc", "maximize")),
        (
            module("self.shared(batch, stage='val')", "def shared(self, batch, stage): self.log(f'{stage}_loss', a)"),
            ("val_loss", "minimize"),
        ),
        (
            module("self.shared(batch, 'dev')", "def shared(self, batch, mode): self.log('%s/iou' % mode, a)"),
            ("dev/iou", "maximize"),
        ),
        (
            module("self.log_dict(self.m(x))", "def setup(self): self.m = MetricCollection({'acc': a}, prefix='val_')"),
            ("val_acc", "maximize"),
        ),
        (
            module("self.log('val_loss', a); self.log('val/obj', b)", "ModelCheckpoint(monitor='val/obj', mode='max')"),
            ("val/obj", "maximize"),
        ),
        (module("self.log('val/loss', a)", "EarlyStopping(monitor='val_loss')"), ("val/loss", "minimize")),
    ],
)
def test_lightnings_metrics(code, metric):
    found = drafted(code, LIGHTNING)

    assert found.metric == metric
    assert found.todo == ""
    assert re.search("# Other candidates: .*train_loss", found.text)


@pytest.mark.parametrize(
    ("code", "metric"),
    [
        ("import wandb\nwandb.log({'epoch': 1, 'loss': a, 'val/top1': b})", ("val/top1", "maximize")),
        ("import wandb as w\nr = w.init()\nr.log({'test_error': a})", ("test_error", "minimize")),
        ("from isosweep import report\nreport(reward=a)\nprint('val loss', b)", ("reward", "maximize")),
        ("for part in ('train', 'test'):\n  w.add_scalar('Loss/' + part, a)", ("Loss/test", "minimize")),
        ("import wandb\nwandb.log({'val_acc': a})\nprint('val loss', b)", ("val_acc", "maximize")),
        ("import wandb\nif args.wandb:\n  wandb.log({'val/acc': a})\nprint('val loss', b)", ("val_loss", "minimize")),
    ],
)
def test_other_loggers(code, metric):
    found = drafted(code)
    assert (found.metric, found.todo) == (metric, "")


@pytest.mark.parametrize(
    ("training_arguments", "metric"),
    [("", ("eval_loss", "minimize")), ("metric_for_best_model='f1'", ("eval_f1", "maximize"))],
)
def test_hugging_faces_metrics(training_arguments, metric):
    code = f"""
        def score(predictions):
            return {{"accuracy": 1}}

        args = TrainingArguments(eval_strategy="epoch", {training_arguments})
        Trainer(args=args, eval_dataset=a, compute_metrics=score)
    """
    found = drafted(code, HUGGING_FACE)

    assert (found.metric, found.todo) == (metric, "")
    assert "eval_accuracy" in found.text


@pytest.mark.parametrize(
    ("code", "doubt"),
    [
        ("", "No metric was found"),
        ("import wandb\nwandb.log({'val_thing': a})", "Nothing says whether less of val_thing is better"),
        ("print(f'train loss {a}')", "measured on the training data"),
        ("print(f'loss {a}')", "Nothing says on which data loss is measured"),
        ("for rows in loader:\n  print(f'loss {a}')", "is given for single batches"),
        ("if args.tensorboard:\n  w.add_scalar('val_loss', a)", "is logged only if args.tensorboard"),
        (LIGHTNING + "ModelCheckpoint(monitor='val_map')", "no call that logs it was found"),
        (HUGGING_FACE + "Trainer(eval_dataset=a).train()", "is logged only if eval_strategy"),
        (HUGGING_FACE + "Trainer(train_dataset=a).train()", "measured on the training data"),
        ("print(f'{name} val loss {a}')\nprint(f'best val loss {b}')", "also matches another line"),
    ],
)
def test_what_is_not_sure_is_marked(code, doubt):
    assert doubt in drafted(code).todo


PRINTS = {
    "format": (
        """
        print("Train Epoch: {} [{}/{} ({:.0f}%)]\\tLoss: {:.6f}".format(1, 2, 3, 4, other))
        print("\\nTest set: Average loss: {:.9g}, Accuracy: {}/{} ({:.0f}%)\\n".format(value, 5, 6, other))
        """,
        "test_loss",
    ),
    "count": ("print('Test accuracy: {}/{} ({:.9g}%)'.format(5, 6, value))", "test_accuracy"),
    "f-string": ("print(f'step {3}: train loss {other:.4f}, val loss {value:.9g} (*)')", "val_loss"),
    "padded": ("print(f'| epoch {3:3d} | time {other:5.2f}s | valid loss {value:20.9g} | ppl {other}')", "val_loss"),
    "equals": ("val_loss = value\nprint(f'{other=} {val_loss=}')", "val_loss"),
    "percent": ("print('[%d, %5d] 100%% dev_error=%.9g' % (1, 2, value))", "val_error"),
    "logging": ("log.info('Epoch %d: loss %s', 1, other)\nlog.info('Epoch %d: val loss %s', 1, value)", "val_loss"),
    "commas": ("print('Epoch', 3, 'Validation accuracy:', value, 'lr', other)", "val_accuracy"),
    "sum": ("print('val' + ' loss: ' + str(value))", "val_loss"),
    "named": ("print('{e} Val Acc@1 {top:.9g}'.format(e=3, top=value))", "val_acc"),
    "variable": ("line = f'test mse {value}'\nprint(line)", "test_mse"),
    "stages": ("for part in ['train', 'val']:\n  print(f'{part} Loss: {value if part == VAL else other}')", "val_loss"),
    "function": ("def evaluate():\n  print(f'Loss: {value}')\nevaluate()\nprint(f'Epoch 1 Loss: {other}')", "val_loss"),
    "best": ("print(f'best val loss {other}')\nprint(f'val loss {value}')", "val_loss"),
    "no label": ("epoch, val_loss = 3, value\nprint(epoch, val_loss)\nprint('took', other)", "val_loss"),
    "dict": ("print({'loss': other, 'val_loss': value})", "val_loss"),
    "quotes": ("""print(f'''it's a "val" \\\\ loss: {value} # x''')""", "val_loss"),
}


def output_of(code, value):
    stream = StringIO()
    log = logging.Logger("script")
    log.addHandler(logging.StreamHandler(stream))
    log.handlers[0].setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with redirect_stdout(stream):
        exec(dedent(code), {"value": value, "other": 77.0, "log": log, "VAL": "val"})
    return stream.getvalue().splitlines()


@pytest.mark.parametrize(("code", "name"), PRINTS.values(), ids=PRINTS)
def test_a_pattern_reads_its_value_from_the_real_output_and_nothing_else(code, name):
    found = drafted(code)
    assert (found.sweep.metric.name, found.todo) == (name, "")

    for value in (0.25, -3.0, 1.5e-07, 2e30, math.inf, -math.inf, math.nan):
        matches = [re.search(found.sweep.metric.pattern, line) for line in output_of(code, value)]
        assert [float(match[1]) for match in matches if match] == [pytest.approx(value, nan_ok=True)]


def test_a_printed_tensor_is_read():
    pattern = drafted("print('val loss', loss)").sweep.metric.pattern
    assert re.search(pattern, "val loss tensor(0.1250, device='cuda:0')")[1] == "0.1250"


@pytest.mark.parametrize(
    "code",
    [
        "print('val loss', a, file=results)",
        "log.debug('val loss %f', a)",
        "print(f'Using the loss function {name}')",
        "print(f'Best val loss at epoch {epoch}')",
        "print(f'An error occurred: {error}')",
        "print(f'Validation rows: {len(rows)}')",
    ],
)
def test_other_output_is_no_metric(code):
    assert drafted(code).sweep.metric is None
