"""Compares a new model with torchaudio's: its modules, the order of its parameters, and their values for a seed."""

import pytest
import torch
import torchaudio
from torch import nn

from isobatch.recipes.hubert.config import ModelConfig
from isobatch.recipes.hubert.network.initial_weights import initial_model
from support.stock_hubert import stock_model


def seeded(seed, function, *arguments, **options):
    torch.manual_seed(seed)
    return function(*arguments, **options)


def differing_weights(model, reference):
    """Return the names of the weights that differ in any bit, once the models are seen to be laid out alike."""
    assert list(dict(model.named_modules())) == list(dict(reference.named_modules()))
    assert list(dict(model.named_parameters())) == list(dict(reference.named_parameters()))
    found, expected = model.state_dict(), reference.state_dict()
    assert list(found) == list(expected)
    return [name for name in expected if not torch.equal(found[name], expected[name])]


def test_base_starts_from_the_weights_of_torchaudios_base():
    reference = seeded(1, torchaudio.models.hubert_pretrain_base, num_classes=50)
    assert differing_weights(seeded(1, initial_model, ModelConfig(size="base"), 50), reference) == []


@pytest.mark.parametrize("size", ["large", "xlarge"])
def test_a_deep_size_starts_from_torchaudios_weights_for_the_same_seed_only(size):
    config = ModelConfig(size=size, layers=2, width=48)
    reference = seeded(1, stock_model, config, 50)
    assert differing_weights(seeded(1, initial_model, config, 50), reference) == []
    assert differing_weights(seeded(2, initial_model, config, 50), reference)


@pytest.mark.parametrize("size", ["large", "xlarge"])
def test_a_deep_size_has_the_shapes_of_torchaudios(size):
    with torch.device("meta"):
        model = initial_model(ModelConfig(size=size), 500).wav2vec2
        reference = getattr(torchaudio.models, f"hubert_{size}")()
    assert [weight.shape for weight in model.parameters()] == [weight.shape for weight in reference.parameters()]


def test_the_small_size_starts_from_torchaudios_weights_with_some_drawn_again():
    model = seeded(1, initial_model, ModelConfig(), 50)
    reference = seeded(1, stock_model, ModelConfig(), 50)
    assert differing_weights(model, reference)
    nn.init.normal_(reference.logit_generator.label_embeddings, std=0.05)
    nn.init.normal_(reference.mask_generator.mask_embedding, std=0.05)
    for module in reference.wav2vec2.encoder.transformer.modules():
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.02 * (768 / 64) ** 0.5)
    assert differing_weights(model, reference) == []
