"""Runs scripts that print or log several numbers, and checks that the drafted sweep takes the right one."""

import re
from contextlib import redirect_stdout
from io import StringIO
from textwrap import dedent

import pytest

from support.drafts import FLAGS, Drafted

pytestmark = pytest.mark.usefixtures("project")

# Each loader holds its own loss. The wrong values are lower than the right one, so that they would win.
RIGHT, WRONG = 0.75, 0.25
LOADERS = f"train_loader = trainloader = [{WRONG}]\nval_loader = test_loader = testloader = [{RIGHT}]\n"


def drafted(code):
    return Drafted(FLAGS + LOADERS + dedent(code))


def values_read(code, metric):
    logged = []

    class Writer:
        def add_scalar(self, name, value):
            logged.append((name, value))

    with redirect_stdout(StringIO()) as stream:
        exec(LOADERS + dedent(code), {"right": RIGHT, "wrong": WRONG, "writer": Writer()})
    if not metric.pattern:
        return [value for name, value in logged if name == metric.name]
    matches = [re.search(metric.pattern, line) for line in stream.getvalue().splitlines()]
    return [float(match[1]) for match in matches if match]


def evaluating(line, *calls):
    rounds = "".join(f"\n  {call}" for call in calls)
    return f"def test(loader, name=''):\n  loss = loader[0]\n  {line}\nfor epoch in range(2):{rounds}\n"


def each_epoch(*lines):
    return "for epoch in range(2):\n" + "".join(f"  {line}\n" for line in lines)


PRINT = "print(f'Loss: {loss:.4f}')"
IN_ORDER = ("test(train_loader)", "test(test_loader)")
LABELLED = ("test(val_loader, 'val')", "test(train_loader, 'train')")
OWN_LABELS = ("test(train_loader, 'seen')", "test(test_loader, 'unseen')")
EPOCH = "print(f'epoch {epoch} val loss: {right:.4f}')"
BATCHES = "def validate(loader):\n  for rows in loader:\n    {}\n  {}\nvalidate(val_loader)"

SCRIPTS = {
    "wanted last": evaluating(PRINT, *IN_ORDER),
    "wanted last, logged": evaluating("writer.add_scalar('loss', loss)", *IN_ORDER),
    "named for test": evaluating("print(f'Test set: loss {loss:.4f}')", "test(trainloader)", "test(testloader)"),
    "logged as test": evaluating("writer.add_scalar('test/loss', loss)", *IN_ORDER),
    "loop of loaders": evaluating(PRINT, "for loader in (train_loader, test_loader): test(loader)"),
    "label": evaluating("print(f'{name} loss: {loss:.4f}')", *LABELLED),
    "label after": evaluating("print(f'Loss: {loss:.4f} for {name}')", *LABELLED),
    "label, logged": evaluating("writer.add_scalar(f'{name}/loss', loss)", *LABELLED),
    "own labels": evaluating("print(f'{name} loss: {loss:.4f}')", *OWN_LABELS),
    "own labels, logged": evaluating("writer.add_scalar(f'{name}/loss', loss)", *OWN_LABELS),
    "branch": evaluating("if name == 'val': print(f'val loss {loss:.4f}')", *LABELLED),
    "initial": "print(f'Initial val loss: {wrong:.4f}')\n" + each_epoch(EPOCH),
    "resumed": "print(f'Resumed from checkpoint with val loss {wrong:.4f}')\n" + each_epoch(EPOCH),
    "before the loop": "print(f'Val loss: {wrong:.4f}')\n" + each_epoch(EPOCH),
    "early stopping": each_epoch("print(f'Validation loss decreased ({wrong:.6f} --> {right:.6f}).')", EPOCH),
    "only an arrow": each_epoch("print(f'Validation loss decreased ({wrong:.6f} --> {right:.6f}).')"),
    "average": BATCHES.format("print(f'val loss {wrong:.3f}')", "print(f'mean val loss {right:.3f}')"),
    "average, logged": BATCHES.format("writer.add_scalar('val/loss', wrong)", "writer.add_scalar('val/nll', right)"),
    "amid training": "for rows in train_loader:\n  print(f'val loss {right:.3f}')",
    "two stages": "print(f'Train/Val loss: {wrong:.3f} / {right:.3f}')",
    "two stages, reversed": "print('Loss (val, train): %.3f, %.3f' % (right, wrong))",
    "two measures": "print(f'val acc/loss: {wrong:.3f}/{right:.3f}')",
    "another's stage": "print(f'val acc: {right:.3f} | loss: {wrong:.3f}')",
    "heading": "print(f'[val] acc: {wrong:.3f} | loss: {right:.3f}')",
    "terms": "print(f'val kl loss: {wrong:.3f}, val total loss: {right:.3f}')",
    "MNIST": """
        def train(train_loader, epoch):
            for batch_idx, rows in enumerate(train_loader):
                print('Train Epoch: {} [{}/{} ({:.0f}%)]\\tLoss: {:.6f}'.format(epoch, 1, 2, 50, wrong))

        def test(test_loader):
            for test_loss in test_loader:
                pass
            print('\\nTest set: Average loss: {:.4f}, Accuracy: {}/{} ({:.0f}%)\\n'.format(test_loss, 1, 2, 50))

        for epoch in range(2):
            train(train_loader, epoch)
            test(test_loader)
    """,
}


@pytest.mark.parametrize("code", SCRIPTS.values(), ids=SCRIPTS)
def test_the_trials_value_is_the_right_one(code):
    found = drafted(code)
    values = values_read(code, found.sweep.metric)

    assert found.todo == ""
    assert set(values[-1:] if found.sweep.metric.summary == "last" else values) == {RIGHT}


def test_no_trial_is_paused_on_values_from_other_data():
    found = drafted("folder = 'SWEEP_CHECKPOINT_DIR'\n" + evaluating(PRINT, *IN_ORDER))
    assert "method: bayes" in found.text


@pytest.mark.parametrize(
    ("code", "doubt"),
    [
        (evaluating(PRINT, *reversed(IN_ORDER)), "for different data"),
        (evaluating(PRINT, "test(train_loader)", "if epoch % 5: test(test_loader)"), "for different data"),
        (evaluating(PRINT, "test(val_loader)") + "test(test_loader)", "for different data"),
        (evaluating(PRINT, "test(first_loader)", "test(second_loader)"), "for different data"),
        ("import wandb\n" + evaluating("wandb.log({'acc': loss})", *reversed(IN_ORDER)), "for different data"),
        (evaluating(PRINT, "test(val_loader)") + f"def train():\n  {PRINT}", "for different data"),
        (evaluating("print(f'Test loss {loss}')", "test(train_loader)"), "measured on the training data"),
        ("print(f'Initial val loss {a}')", "before the training"),
        ("for rows in val_loader:\n  print(f'val loss {a}')", "for single batches"),
        ("print(f'{a:.3f} train loss {b:.3f} val loss {c:.3f} val acc')", "several numbers and labels"),
        ("print(f'val ppl {a:,.0f}')", "1,234 is not read"),
        ("w.add_scalar('val/kl_loss', a); w.add_scalar('val/recon_loss', a)", "one of several losses"),
        ("w.add_scalar('val/davies_bouldin_score', a)", "whether less"),
        ("w.add_scalar('val/neg_loss', a)", "whether less"),
    ],
)
def test_what_the_source_cannot_decide_is_marked(code, doubt):
    assert doubt in drafted(code).todo


def test_another_line_with_the_same_name_is_listed():
    assert "Other candidates: val_loss (printed at" in drafted(SCRIPTS["initial"]).text


def test_commas_between_thousands_are_in_the_group():
    pattern = drafted("print(f'val ppl {a:,.2f}, {b} rows')").sweep.metric.pattern
    assert re.search(pattern, "val ppl 1,234.56, 500 rows")[1] == "1,234.56"


@pytest.mark.parametrize(
    ("names", "goal"),
    [
        (["val/neg_mse"], "maximize"),
        (["val/neg_log_loss"], "maximize"),
        (["val/neg_log_likelihood"], "minimize"),
        (["val/brier_score"], "minimize"),
        (["val/f1_score"], "maximize"),
        (["val/loss_std", "val/accuracy"], "maximize"),
        (["val/loss_std", "test/accuracy"], "maximize"),
        (["val/kl_loss", "val/total_loss"], "minimize"),
        (["val/loss/kl", "val/loss/total"], "minimize"),
    ],
)
def test_the_last_name_is_chosen_with_its_goal(names, goal):
    found = drafted("".join(f"w.add_scalar('{name}', a)\n" for name in names))
    assert (found.metric, found.todo) == ((names[-1], goal), "")


def test_a_monitored_counter_is_no_metric():
    code = "import lightning\nlightning.Trainer(ModelCheckpoint(monitor='global_step', mode='max'))\n"
    found = drafted(code + "self.log('global_step', a)\nself.log('val_acc', a)")
    assert found.metric == ("val_acc", "maximize")
