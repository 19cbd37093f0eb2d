"""`sweep prepare` and `sweep export`, which need torch but no training."""

from itertools import islice, product
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule

from isobatch.recipes.hubert.assemble import checked
from isobatch.recipes.hubert.corpus.audio import FRAME_RATE
from isobatch.recipes.hubert.corpus.cache import load_corpus
from isobatch.recipes.hubert.corpus.datasets import download
from isobatch.recipes.hubert.network import weights
from isosweep.errors import InputError
from isosweep.sweepfile.command import expanded
from isosweep.sweepfile.schema import Params, Sweep
from isosweep.trial import recipe_runner
from isosweep.trial.messages import Channel, Job, TaskResult

_MOST_CORPORA = 100


def prepare(job: Job, channel: Channel) -> None:
    if job.sweep.recipe == "hubert":
        recipe_runner.prepare_process(job)
        corpora = {found["folder"]: found for found in (_corpus(job, params) for params in _data_settings(job.sweep))}
        channel.send(TaskResult({"corpora": [*corpora.values()]}, "\n".join(map(_described, corpora.values()))))
        return
    if job.downloads:
        raise InputError("--download fetches LibriSpeech for the hubert recipe, and this sweep has another.")
    if isinstance(data := recipe_runner.build(job).train, LightningDataModule):
        data.prepare_data()
    channel.send(TaskResult({"corpora": []}, "The recipe was built once, so whatever it caches is ready."))


def export(paths: tuple[Path, Path], channel: Channel) -> None:
    model = weights.export(*paths)
    channel.send(TaskResult({}, f"Wrote {paths[1]}. It is a state dict for:\n  {model}"))


def _data_settings(sweep: Sweep) -> list[Params]:
    """The first sample, with each combination of the listed values under `data`."""
    lists = {name: p.choices for name, p in sweep.parameters.items() if name.startswith("data.") and p.choices}
    chosen = islice(product(*lists.values()), _MOST_CORPORA)
    return [sweep.conditions.active(sweep.sample(0) | dict(zip(lists, values, strict=True))) for values in chosen]


def _corpus(job: Job, params: Params) -> dict[str, Any]:
    config = checked(expanded(job.sweep.recipe_config(params))).data
    if job.downloads and config.root is None:
        raise InputError("--download needs a folder to fill. Add --set data.root=FOLDER.")
    if job.downloads and config.root is not None:
        download(Path(config.root).expanduser(), job.downloads)
    corpus = load_corpus(config)
    sides = {"train": corpus.train, "validation": corpus.validation}
    return {
        **{f"{side}_hours": int(clips.rows["frames"].sum()) / FRAME_RATE / 3600 for side, clips in sides.items()},
        "clusters": len(corpus.frequencies),
        "skipped": corpus.skipped,
        "fingerprint": corpus.fingerprint,
        "folder": str(corpus.folder),
    }


def _described(corpus: dict[str, Any]) -> str:
    return (
        "Ready: {train_hours:.3g} h to train on and {validation_hours:.3g} h to validate, in {clusters} clusters.\n"
        "  fingerprint {fingerprint}\n  folder {folder}"
    ).format(**corpus)
