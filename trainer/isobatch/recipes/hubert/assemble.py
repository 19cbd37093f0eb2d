"""From a config to the module and its data."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import ValidationError

from isobatch.errors import UsageError
from isobatch.recipes.hubert.config import HubertConfig
from isobatch.recipes.hubert.corpus.cache import load_corpus
from isobatch.recipes.hubert.data import SpeechData
from isobatch.recipes.hubert.module import Hubert


def checked(values: Mapping[str, Any]) -> HubertConfig:
    try:
        return HubertConfig.model_validate(values)
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise UsageError(f"The hubert recipe cannot use its parameters. {problems}.") from None


def assemble(values: Mapping[str, Any]) -> tuple[Hubert, SpeechData]:
    config = checked(values)
    corpus = load_corpus(config.data)
    data = SpeechData(corpus, config)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return Hubert(config, torch.from_numpy(corpus.frequencies), data.worst_case_batch), data
