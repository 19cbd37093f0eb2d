"""Tests that an adapted `Trainer` computes what Hugging Face's own does on the whole batch at once."""

from functools import partial

import pytest
import torch
import transformers

from isobatch import DoesNotFitError
from isobatch.adapters.huggingface.steps import adapt
from isobatch.options import SplitOptions
from support import trainer_kinds
from support import trainer_tasks as tasks
from support.trainer_tasks import RANDOM_TASKS, TASKS, adapted, plain, with_arguments
from support.training import gap
from support.unchanged import KINDS

pytestmark = pytest.mark.filterwarnings("error::isobatch.SplitWarning")


def cases(names, quick=(), slow=()):
    """Mark each name as `long`, unless it is in one of the two lists."""
    marks = dict.fromkeys(slow, pytest.mark.slow) | dict.fromkeys(quick, ())
    return [pytest.param(name, marks=marks.get(name, pytest.mark.long)) for name in names]


@pytest.mark.parametrize(
    "name",
    cases(
        TASKS,
        quick=["a language model", "class weights and counters"],
        slow=set(TASKS) - {"LoRA and beams", "sentence classes"},
    ),
)
def test_a_cut_batch_gives_the_whole_batchs_weights_logs_and_predictions(name):
    mode, task = TASKS[name]
    outcome = adapted(task, max_micro_batch=5)
    assert outcome.mode == mode
    outcome.assert_matches(plain(task))


def test_a_batch_that_fits_gives_the_same_bits_and_control_hugging_faces_accumulation_does_not():
    reference = plain(tasks.tagger)
    outcome = adapted(tasks.tagger)
    assert (outcome.mode, gap(outcome.weights, reference.weights)) == ("whole", 0)
    accumulated = plain(tasks.tagger, per_device_train_batch_size=3, gradient_accumulation_steps=4)
    assert gap(accumulated.weights, reference.weights) > 1e-3


@pytest.mark.parametrize("name", cases(RANDOM_TASKS, quick=["dropout"], slow=["NEFTune"]))
def test_random_draws_do_not_depend_on_the_cut(name):
    task = RANDOM_TASKS[name]
    adapted(task, max_micro_batch=5).assert_matches(adapted(task))


@pytest.mark.slow
def test_control_native_draws_do():
    cut, whole = (adapted(RANDOM_TASKS["dropout"], randomness="native", max_micro_batch=rows) for rows in (5, 12))
    assert gap(cut.weights, whole.weights) > 1e-3


@pytest.mark.parametrize(
    "name",
    cases(trainer_kinds.NAMES, slow=["class weights", "a logged median", "a mean teacher", "BatchNorm", "dice"]),
)
def test_every_unchanged_kind_of_loss_is_exact(name):
    kind = KINDS[name]
    outcome = trainer_kinds.train(name, max_micro_batch=5)
    assert outcome.mode == kind.mode
    needs_adapter = kind.is_random or bool(kind.options)
    outcome.assert_matches(trainer_kinds.train(name, is_adapted=needs_adapter), tolerance=2e-5)


@pytest.mark.slow
def test_control_naming_the_step_mode_changes_a_loss_that_keeps_state():
    _, task = TASKS["a moving average"]
    assert gap(adapted(task, max_micro_batch=5, split="step").weights, plain(task).weights) > 1e-3


@pytest.mark.slow
def test_the_probe_finds_a_cut_for_a_limit_that_the_whole_batch_exceeds():
    with pytest.raises(DoesNotFitError, match='split="never"'):
        adapted(tasks.language_model, memory_limit=150_000, split="never")
    outcome = adapted(tasks.language_model, memory_limit=150_000)
    assert outcome.mode == "step"
    outcome.assert_matches(plain(tasks.language_model))


@pytest.mark.long
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_is_cut_to_fit_and_keeps_its_padding(tmp_path, beams):
    def predict(**options):
        task = partial(tasks.translator, generation_max_length=30, generation_num_beams=beams)
        trainer = tasks.make(task, tmp_path, per_device_eval_batch_size=tasks.ROWS)
        if options:
            adapt(trainer, SplitOptions(**options))
        return trainer.predict(trainer.train_dataset).predictions

    with pytest.raises(DoesNotFitError):
        predict(memory_limit=300_000, split="never")
    assert (predict(memory_limit=300_000) == predict()).all()


@pytest.mark.long
@pytest.mark.parametrize("rows", [4, 8, 12])
def test_pairs_that_are_stacked_in_one_batch_are_never_torn_apart(rows):
    task = with_arguments(tasks.preferences, gradient_checkpointing=False)
    adapted(task, max_micro_batch=rows).assert_matches(plain(task))


@pytest.mark.slow
def test_bf16_is_hugging_faces_own_and_survives_the_audit():
    task = with_arguments(tasks.language_model, bf16=True)
    reference = plain(task)
    assert (
        gap(adapted(task).weights, reference.weights) == 0 < gap(plain(tasks.language_model).weights, reference.weights)
    )
    outcome = adapted(task, max_micro_batch=5)
    assert outcome.mode == "step"
    outcome.assert_matches(reference, tolerance=1e-3)


@pytest.mark.long
def test_a_compiled_model():
    task = with_arguments(tasks.language_model, torch_compile=True, torch_compile_backend="aot_eager")
    adapted(task, max_micro_batch=5).assert_matches(plain(tasks.language_model))


@pytest.mark.slow
def test_model_init_and_logits_that_are_reduced_in_each_micro_batch():
    def task(args):
        data = tasks.sentences(tasks.next_tokens)
        return transformers.Trainer(
            model_init=lambda: tasks.gpt2(),
            args=args(),
            train_dataset=data,
            eval_dataset=data,
            preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
            compute_metrics=lambda prediction: {"hits": (prediction.predictions == prediction.label_ids).sum()},
        )

    adapted(task, max_micro_batch=5).assert_matches(plain(task))


def test_the_scripts_arguments_stay_its_own_over_several_trainers_and_calls(tmp_path):
    args = tasks.arguments(tmp_path, eval_strategy="no", auto_find_batch_size=True)
    args._n_gpu = 4  # As if the process saw that many.
    for _ in range(2):
        trainer = tasks.language_model(lambda: args)
        steps = adapt(trainer)
        assert adapt(trainer) is steps and steps.engine is None
        assert [trainer.train().global_step for _ in range(2)] == [3, 3]
        assert steps.batch_plan.notional == steps.notional_batch == 12
    trainer.save_model()
    saved = torch.load(tmp_path / "training_args.bin", weights_only=False)
    assert (saved.per_device_train_batch_size, saved.gradient_accumulation_steps) == (3, 4)
    assert saved.auto_find_batch_size and type(trainer).__name__ == "Trainer"


@pytest.mark.slow
@pytest.mark.parametrize("calls_the_class", [False, True])
def test_a_step_that_the_script_assigns_to_the_trainer_gets_the_same_draws_at_any_cut(tmp_path, calls_the_class):
    def train(**options):
        trainer = tasks.make(RANDOM_TASKS["dropout"], tmp_path)
        steps = adapt(trainer, SplitOptions(**options))
        own_step = trainer.training_step if calls_the_class else partial(tasks.OwnBackward.training_step, trainer)
        trainer.training_step = own_step
        trainer.callback_handler.callbacks = [transformers.DefaultFlowCallback()]
        return tasks.outcome_of(trainer), steps.batch_plan.mode

    outcome, mode = train(max_micro_batch=5)
    assert mode == ("step" if calls_the_class else "layers")
    outcome.assert_matches(train()[0])


@pytest.mark.slow
def test_a_step_with_its_own_backward_pass_is_fitted_to_a_memory_limit():
    _, task = TASKS["its own backward pass"]
    outcome = adapted(task, memory_limit=260_000)
    assert outcome.mode != "whole"
    outcome.assert_matches(plain(task))


@pytest.mark.slow
def test_a_prediction_step_that_the_script_assigns_to_the_trainer_has_its_logits_reduced():
    def task(args):
        trainer = tasks.language_model(args, preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))
        trainer.prediction_step = partial(transformers.Trainer.prediction_step, trainer)
        return trainer

    adapted(task, max_micro_batch=5).assert_matches(plain(task))
