"""Hugging Face's `Trainer` gives on a GPU what it does on a CPU."""

import pytest

pytest.importorskip("transformers")

from support.trainer_tasks import RANDOM_TASKS, TASKS, adapted, plain, with_arguments

pytestmark = pytest.mark.gpu


def on_gpu(task, **given):
    return with_arguments(task, use_cpu=False, **given)


def on_host(outcome):
    outcome.weights = {name: weight.cpu() for name, weight in outcome.weights.items()}
    return outcome


@pytest.mark.parametrize("name", ["class weights and counters", "its own backward pass", "sampled answers"])
def test_a_cut_batch_gives_the_cpus_result(name):
    task = RANDOM_TASKS.get(name) or TASKS[name][1]
    on_host(adapted(on_gpu(task), max_micro_batch=5)).assert_matches(adapted(task), tolerance=1e-4)


def test_fp16_gives_the_whole_batchs_result_to_its_rounding():
    _, task = TASKS["a language model"]
    outcome = on_host(adapted(on_gpu(task, fp16=True), max_micro_batch=5))
    assert outcome.mode == "step"
    outcome.assert_matches(plain(task), tolerance=2e-3)
