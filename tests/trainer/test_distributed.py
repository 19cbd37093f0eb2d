"""Compares two real gloo ranks with plain Lightning in one process."""

import os
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from isobatch.distributed import wait_for_gloo_before_forks
from support import rank_cases, unchanged
from support.modules import Gan, Logging, Skipping
from support.paths import REPOSITORY
from support.training import Classifier, CountingTagger, Tagger, fitted, gap, ours, plain, sentences, table

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks"), pytest.mark.timeout(700)]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Return what each rank ended with, for each case."""
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    command = [sys.executable, "-m", "support.rank_cases", str(folder)]
    ranks = [subprocess.Popen(command, cwd=REPOSITORY / "tests", env=env | {"LOCAL_RANK": str(n)}) for n in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(2))
    return {case: (first[case], second[case]) for case in first}


def assert_weights(ranks, expected):
    assert gap(ranks[0]["weights"], ranks[1]["weights"]) == 0
    assert gap(ranks[0]["weights"], expected) < 1e-5


def test_accumulated_batches_are_one_batch_of_all_ranks(results):
    assert_weights(results["accumulated-tokens"], fitted(plain(), Tagger, sentences(28)))
    assert_weights(results["accumulated-rows"], fitted(plain(), Classifier, DataLoader(table(), 40, shuffle=True)))


@pytest.mark.parametrize("seed", range(4))
def test_unequal_limits_give_one_processs_weights_and_logs(results, seed):
    reference = plain(gradient_clip_val=0.3)
    expected = fitted(reference, Logging, *rank_cases.loaders(seed), seed=seed)
    ranks = results[f"unequal-{seed}"]
    assert_weights(ranks, expected)
    assert ranks[0]["plan"].accumulation_steps < ranks[1]["plan"].accumulation_steps
    for rank in ranks:
        torch.testing.assert_close(rank["metrics"], reference.callback_metrics)
        torch.testing.assert_close(rank["history"], expected.history)
        assert rank["lr"] == reference.optimizers[0].param_groups[0]["lr"]


@pytest.mark.parametrize("name", unchanged.KINDS)
def test_an_unchanged_module_gets_one_processs_weights_and_logs(results, name):
    weights, logs, _ = unchanged.train(name, ours, max_micro_batch=100, **unchanged.KINDS[name].options)
    for rank in results[name]:
        assert gap(rank["weights"], weights) < 2e-5
        torch.testing.assert_close(rank["metrics"], logs, rtol=1e-4, atol=1e-5)


def test_layers_shrink_on_both_ranks_when_one_is_short_of_memory(results):
    ranks = results["layers-short-of-memory"]
    assert_weights(ranks, fitted(plain(), rank_cases.MixingWithLittleMemory, DataLoader(table(400), 200)))
    assert [(rank["plan"].mode, rank["plan"].micro_batch < 100) for rank in ranks] == [("layers", True)] * 2


def test_control_lightnings_ddp_does_not(results):
    assert gap(results["lightning"][0]["weights"], fitted(plain(), Classifier, DataLoader(table(), 40))) > 1e-2


def test_a_nan_on_one_rank_is_skipped_by_both(results):
    assert_weights(results["nan"], fitted(plain(), Skipping, DataLoader(table(), 40)))


def test_running_out_of_memory_in_one_ranks_backward(results):
    assert_weights(results["backward"], fitted(plain(), Classifier, DataLoader(table(), 40)))
    assert [rank["plan"].max_micro_batch <= 4 for rank in results["backward"]] == [False, True]


def test_a_rank_without_targets_adds_zero_and_unused_parameters_stay_untouched(results):
    assert_weights(results["no-targets"], fitted(plain(), rank_cases.PartlyLabelled, rank_cases.few_labels()))


def test_token_counts_and_custom_collation(results):
    assert_weights(results["tokens"], fitted(plain(), CountingTagger, sentences(23)))


def test_keyed_dropout_does_not_depend_on_the_world_size(results):
    assert_weights(results["dropout"], fitted(ours(), rank_cases.with_dropout, DataLoader(table(), 40, shuffle=True)))


def test_manual_optimisation(results):
    assert_weights(results["gan"], fitted(plain(), Gan, DataLoader(table(), 40)))


def test_a_loader_of_ready_batches(results):
    assert_weights(results["list"], fitted(plain(), Classifier, DataLoader(table(), 40)))


def test_a_batch_sampler_gets_the_epoch_and_each_rank_decodes_only_its_share(results):
    loader = DataLoader(table(), batch_sampler=rank_cases.Mixing())
    assert_weights(results["sampler"], fitted(ours(), Classifier, loader))
    decoded = [rank["decoded"] for rank in results["sampler"]]
    assert [len(rows) for rows in decoded] == [2 * 3 * 7, 2 * 3 * 6]
    assert decoded[0][:21] != decoded[0][21:]


def test_validation_sees_every_file_once(results):
    for rank in results["gather"]:
        assert {name: int(value) for name, value in rank.items()} == {f"{n:02}.wav": n for n in range(21)}


@pytest.mark.parametrize(("case", "message"), [("too-small", "does not fit"), ("disagree", "different batches")])
def test_one_ranks_failure_is_every_ranks(results, case, message):
    assert all(message in error for error in results[case])


def test_devices_alone_starts_the_ranks(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from support.training import *\n"
        "trainer = ours(devices=2, max_micro_batch=7)\n"
        "module = fitted(trainer, Classifier, DataLoader(table(), 40))\n"
        "torch.save(module.state_dict(), f'{trainer.global_rank}.pt')\n"
        "trainer.strategy.barrier()\n"
    )
    env = os.environ | {"PYTHONPATH": str(REPOSITORY / "tests")}
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200)
    assert "notional 40 = micro-batch 7 x 3 steps x 2 devices" in done.stderr, done.stderr
    assert gap(torch.load(tmp_path / "1.pt"), fitted(plain(), Classifier, DataLoader(table(), 40))) < 1e-5


@pytest.mark.parametrize("name", rank_cases.GATHERS)
def test_a_step_or_a_hook_that_gathers_gets_each_row_once(results, name):
    reference = plain()
    loader = DataLoader(table(), 40)
    assert_weights(results[name], fitted(reference, partial(rank_cases.Gathering, None), loader, loader))
    for rank in results[name]:
        torch.testing.assert_close(rank["metrics"], reference.callback_metrics, rtol=1e-3, atol=1e-4)


def test_a_step_that_only_averages_over_the_ranks_is_still_cut_by_step(results):
    assert_weights(results["averaging"], fitted(plain(), Classifier, DataLoader(table(), 40)))
    assert [rank["plan"].mode for rank in results["averaging"]] == ["step", "step"]


def test_offloading_on_two_ranks(results):
    assert_weights(results["offload"], fitted(plain(), rank_cases.MixingWithLittleMemory, DataLoader(table(400), 200)))


def test_all_gather_object_gives_every_rank_all_items(results):
    assert results["objects"] == (["rank 0", "rank 1"], ["rank 0", "rank 1"])


def test_exact_resume_without_a_seed_takes_rank_0s(results):
    assert results["default-seed"] == (7, 7)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="later versions reset the lock first")
@pytest.mark.parametrize(("name", "is_awaited"), [("pt_gloo_runloop", True), ("another", False)])
def test_a_fork_waits_until_gloos_threads_are_idle(name, is_awaited):
    named, forked, finished = threading.Event(), threading.Event(), threading.Event()

    def work():
        Path("/proc/thread-self/comm").write_text(name)
        named.set()
        until = time.monotonic() + (0.3 if is_awaited else 60)
        while time.monotonic() < until and not forked.is_set():
            pass
        finished.set()

    wait_for_gloo_before_forks()
    thread = threading.Thread(target=work)
    thread.start()
    named.wait()
    if (child := os.fork()) == 0:
        os._exit(finished.is_set())
    forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == is_awaited
