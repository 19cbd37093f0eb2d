"""Defines the HuBERT pre-training recipe and its hooks.

The result does not depend on the micro-batch. `notional_batch` is in seconds of audio.

Modules that need torch are imported inside the functions, because the controller imports this one to check a sweep
file's parameters.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isobatch.errors import UsageError
from isobatch.recipes import Fingerprint, PreparedData, RecipeHooks, parse_config
from isobatch.recipes.hubert.config import HubertConfig

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule

__all__ = ["build"]


def build(config: Mapping[str, Any]) -> "tuple[LightningModule, LightningDataModule]":
    """Return the module and its data. The labels are made first, unless they are cached."""
    import torch

    from isobatch.recipes.hubert.corpus.cache import load_corpus
    from isobatch.recipes.hubert.data import SpeechDataModule
    from isobatch.recipes.hubert.module import Hubert

    hubert_config = parse_config(HubertConfig, config, "hubert")
    corpus = load_corpus(hubert_config.data)
    data = SpeechDataModule(corpus, hubert_config)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hubert_config.seed)
        module = Hubert(hubert_config, torch.from_numpy(corpus.frequencies), data.worst_case_batch)
    return module, data


def _is_data_param(name: str) -> bool:
    return name.startswith("data.") and name != "data.workers"


def _prepare(config: Mapping[str, Any], downloads: Sequence[str]) -> PreparedData:
    """Fetch the parts of LibriSpeech that `downloads` names, then make the labels unless they are cached."""
    from isobatch.recipes.hubert.corpus.audio import FRAME_RATE
    from isobatch.recipes.hubert.corpus.cache import load_corpus
    from isobatch.recipes.hubert.corpus.librispeech import download_librispeech

    data_config = parse_config(HubertConfig, config, "hubert").data
    if downloads:
        if data_config.root is None:
            raise UsageError("--download needs a folder to fill. Add --set data.root=FOLDER.")
        download_librispeech(Path(data_config.root).expanduser(), downloads)
    corpus = load_corpus(data_config)
    details = {
        "train_hours": int(corpus.train.rows["frames"].sum()) / FRAME_RATE / 3600,
        "validation_hours": int(corpus.validation.rows["frames"].sum()) / FRAME_RATE / 3600,
        "clusters": len(corpus.frequencies),
        "skipped": corpus.skipped,
        "fingerprint": corpus.fingerprint,
        "folder": str(corpus.folder),
    }
    summary = (
        "Ready: {train_hours:.3g} h to train on and {validation_hours:.3g} h to validate, in {clusters} clusters.\n"
        "  fingerprint {fingerprint}\n  folder {folder}"
    )
    return PreparedData(details, summary.format(**details))


def _data_fingerprint(data: Any) -> Fingerprint | None:
    """Return the fingerprint of the data's labels, or None if it holds no corpus of this recipe's."""
    from isobatch.recipes.hubert.corpus.audio import Corpus

    corpus = getattr(data, "corpus", None)
    if not isinstance(corpus, Corpus):
        return None
    advice = f"Give both the same audio, and replace {corpus.folder} with the folder that `sweep prepare` names there."
    return Fingerprint(corpus.fingerprint, advice)


def _export(checkpoint: Path, target: Path) -> str:
    from isobatch.recipes.hubert.network import weights

    constructor_call = weights.export(checkpoint, target)
    return f"It is a state dict for:\n  {constructor_call}"


build.hooks = RecipeHooks(  # type: ignore[attr-defined]
    config_model=HubertConfig,
    is_data_param=_is_data_param,
    prepare=_prepare,
    data_fingerprint=_data_fingerprint,
    export=_export,
)
