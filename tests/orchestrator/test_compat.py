"""Each private name of another library that isosweep uses. A failure here says which one an upgrade has broken."""

import json
import os
import subprocess
import sys
from importlib import import_module

import pytest
import torch
import wandb
from torch.utils.flop_counter import FlopCounterMode

from isosweep import _compat


def python(code, tmp_path, env=None):
    """Run the code in a new process, since most of these change the interpreter, and return what it prints."""
    script = tmp_path / "script.py"
    script.write_text(f"from isosweep import _compat\n{code}")
    env = os.environ | {"HOME": str(tmp_path), "WANDB_SILENT": "true"} | (env or {})
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("name", [*_compat.WANDB_LATE_IMPORTS, *_compat.TORCH_LATE_IMPORTS])
def test_a_preloaded_module_exists(name):
    assert import_module(name).__name__ == name


@pytest.mark.parametrize("name", _compat.WANDB_NO_MACHINE_SETTINGS)
def test_wandb_has_the_setting(name):
    assert name in wandb.Settings.model_fields


def test_wandbs_run_class_has_the_methods_that_are_patched():
    assert {"log", "define_metric", "finish", _compat.WANDB_INTERNAL_FINISH} <= vars(
        _compat.wandb_run_class(wandb)
    ).keys()


def test_wandbs_error_for_a_dead_process_is_recognised():
    from wandb.sdk.mailbox import MailboxClosedError

    assert _compat.is_wandb_process_error(MailboxClosedError())
    assert not _compat.is_wandb_process_error(ValueError())


def test_wandbs_retry_settings_are_read_from_the_environment():
    _compat.delay_wandb_retries(77)
    settings = wandb.Settings()
    settings.update_from_env_vars(dict(os.environ))
    assert settings.x_graphql_timeout_seconds == 77
    assert settings.x_graphql_retry_wait_min_seconds == settings.x_graphql_retry_wait_max_seconds == 77


def test_wandb_uses_the_cached_package_list(tmp_path):
    code = """
import inspect, wandb.util
from wandb.sdk import wandb_run
_compat.cache_wandb_package_list()
print("wandb" in [package.key for package in wandb.util.working_set()], "working_set" in inspect.getsource(wandb_run))
"""
    assert python(code, tmp_path) == "True True"


def test_wandbs_summary_keys_process_name_and_offline_file(tmp_path):
    code = """
import json, pathlib, psutil, wandb
run = wandb.init(mode="offline", id="abc", settings=_compat.WANDB_NO_MACHINE_SETTINGS)
run.log({"histogram": wandb.Histogram([1, 2])})
summary = _compat.wandb_summary(run)
processes = [child.name() for child in psutil.Process().children()]
folder = pathlib.Path(run.settings.sync_dir)
run.finish()
print(json.dumps([summary, processes, _compat.is_unsynced_wandb_run(folder, "abc")]))
"""
    summary, processes, is_unsynced = json.loads(python(code, tmp_path))
    assert _compat.WANDB_STEP_KEY in summary
    assert _compat.WANDB_TIMESTAMP_KEY in summary
    assert _compat.WANDB_MEDIA_TYPE_KEY in summary["histogram"]
    assert _compat.WANDB_CORE_PROCESS in processes
    assert is_unsynced


def test_wandbs_queries_can_be_sent_and_wrapped_and_a_sweep_takes_more_runs(tmp_path, wandb_server):
    code = """
import wandb
queries = []
def recording(send):
    def send_and_record(service, query, *args, **kwargs):
        queries.append(query)
        return send(service, query, *args, **kwargs)
    return send_and_record
_compat.wrap_wandb_graphql(recording)
api = wandb.Api()
sweep_id = wandb.sweep({"method": "random", "parameters": {"a": {"value": 1}}}, entity="team", project="p")
_compat.add_runs_to_wandb_sweep(api, sweep_id, ["earlier"], "team", "p")
print(_compat.wandb_graphql(api, "query Viewer { viewer { entity } }", {})["viewer"]["entity"])
print(sum("upsertSweep" in query for query in queries))
"""
    assert python(code, tmp_path, wandb_server.env).split()[-2:] == ["team", "2"]
    assert wandb_server.members("sweep0") == {"earlier"}


def test_lightning_counts_an_epochs_batches_and_validates_when_it_is_told_to():
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.demos.boring_classes import BoringModel

    validated_after = []

    class ValidateAfterThirdBatch(Callback):
        def on_train_batch_end(self, trainer, *arguments):
            is_due = _compat.batches_started_in_epoch(trainer) == 3
            _compat.set_validation_interval(trainer, 1 if is_due else 1000)

        def on_validation_start(self, trainer, module):
            validated_after.append(trainer.global_step)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    schedule = {"max_steps": 5, "check_val_every_n_epoch": None, "val_check_interval": 1000, "num_sanity_val_steps": 0}
    Trainer(callbacks=[ValidateAfterThirdBatch()], **quiet, **schedule).fit(BoringModel())
    assert validated_after == [3]


def test_lightnings_dummy_experiment_takes_any_call():
    assert _compat.dummy_experiment().log({"loss": 1}) is None


def test_a_process_that_torch_spawns_knows_its_index(tmp_path):
    code = """
import os, torch.multiprocessing
def show(index):
    os.write(1, f"{index}={_compat.torch_spawn_index()} ".encode())
torch.multiprocessing.start_processes(show, nprocs=2, start_method="fork")
"""
    assert sorted(python(code, tmp_path).split()) == ["0=0", "1=1"]


def test_submitit_writes_a_script_whose_module_exists(tmp_path):
    script = _compat.sbatch_script(tmp_path, 3, {"partition": "gpu"})
    assert "#SBATCH --partition=gpu" in script
    assert "#SBATCH --array=0-2" in script
    assert import_module(script.split(" -m ")[1].split()[0])


def test_the_fork_server_can_be_stopped_and_left(tmp_path):
    code = """
import multiprocessing, os
def show_server():
    _compat.detach_from_fork_server()
    print(os.getppid(), flush=True)
if __name__ == "__main__":
    for stop in (False, True, False):
        process = multiprocessing.get_context("forkserver").Process(target=show_server)
        process.start()
        process.join()
        if stop:
            _compat.stop_fork_server()
"""
    first, second, third = python(code, tmp_path).split()
    assert first == second != third


def test_inherited_exit_handlers_are_dropped_and_new_ones_run_after_the_threads(tmp_path):
    code = """
import atexit, os, threading, weakref
atexit.register(print, "inherited handler")
weakref.finalize(os, print, "inherited finalizer")
_compat.reset_exit_handlers()
atexit.register(print, "handler", flush=True)
weakref.finalize(os, print, "finalizer", flush=True)
threading.Timer(0.1, print, ["thread"]).start()
_compat.run_exit_handlers()
os._exit(0)
"""
    assert python(code, tmp_path).splitlines() == ["thread", "finalizer", "handler"]


def test_warnings_print_as_usual_again(tmp_path):
    code = """
import sys, warnings
sys.stderr = sys.stdout
warnings.showwarning = lambda *arguments: None
_compat.restore_showwarning()
warnings.warn("shown")
"""
    assert "UserWarning: shown" in python(code, tmp_path)


def test_lightning_opens_the_training_loader_on_request():
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import LambdaCallback
    from lightning.pytorch.demos.boring_classes import BoringModel

    lengths = []

    def measure(trainer, module, stage):
        lengths.append(trainer.num_training_batches)
        _compat.load_training_data(trainer)
        lengths.append(trainer.num_training_batches)

    Trainer(barebones=True, max_steps=1, accelerator="cpu", callbacks=[LambdaCallback(setup=measure)]).fit(
        BoringModel()
    )
    assert lengths == [float("inf"), 64]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_what_a_lightning_trainer_is_doing_and_where_it_saves(package, tmp_path):
    lightning, seen = import_module(package), set()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.lr = torch.nn.Parameter(torch.ones(())), 0.1

        def setup(self, stage):
            seen.add(("only tunes", any(map(_compat.only_tunes, self.trainer.callbacks))))

        def training_step(self, batch):
            running, is_tuning = _compat.running_trainer()
            seen.add("tuning" if is_tuning else running is trainer)
            return self.weight * batch[0].mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    class Saving(lightning.callbacks.ModelCheckpoint):
        pass

    _compat.wrap_checkpoint_folder(Saving, lambda trainer, folder: f"{folder}/own")
    logger, loader = lightning.loggers.CSVLogger(tmp_path), [torch.ones(2)]
    trainer = lightning.Trainer(max_steps=1, default_root_dir=tmp_path, logger=logger, callbacks=[Saving(tmp_path)])
    lightning.tuner.Tuner(trainer).lr_find(Module(), loader, num_training=2)
    assert seen == {("only tunes", True), "tuning"}
    trainer.fit(Module(), loader)
    assert seen > {("only tunes", False), True} and _compat.running_trainer() == (None, False)
    assert list(tmp_path.glob("own/**/*.ckpt")) and _compat.is_lightning_rank_zero(logger)
    assert "state_dict" in (checkpoint := _compat.weights_checkpoint(trainer)) and "optimizer_states" not in checkpoint


def test_continue_csv_logs(tmp_path):
    class Writer(import_module("lightning.pytorch.loggers.csv_logs").ExperimentWriter):
        pass

    _compat.continue_csv_logs(Writer, os.path.exists)
    for step, values in enumerate([{"loss": 1}, {"accuracy": 2}]):
        writer = Writer(str(tmp_path))
        writer.log_metrics(values, step)
        writer.save()
    assert (tmp_path / "metrics.csv").read_text().split() == ["accuracy,loss,step", ",1,0", "2,,1"]


def test_unobserved():
    with torch.device("meta"), FlopCounterMode(display=False) as counter, _compat.unobserved():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).sum() == 8
    assert counter.get_total_flops() == 0


def test_archives_open_their_files_through_the_replacement(tmp_path):
    code = """
import bz2, tarfile
_compat.replace_open_in_archives(lambda name, mode: print(name) or open(name, mode))
tarfile.open("a.tar", "w").close()
bz2.open("b.bz2", "w").close()
"""
    assert python(code, tmp_path).split() == ["a.tar", "b.bz2"]
