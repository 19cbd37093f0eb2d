"""Compares a teacher's features with those of torchaudio's encoder."""

import pytest
import torch

from isobatch.recipes.hubert.config import ModelConfig
from isobatch.recipes.hubert.network import weights
from isobatch.recipes.hubert.network.teacher import layer_output
from support.stock_hubert import stock_model


@pytest.mark.parametrize("size", ["small", "base", "large"])
@torch.no_grad()
def test_each_layers_output_is_torchaudios_bit_for_bit(size, tmp_path):
    config = ModelConfig(size=size, layers=2, width=64, heads=2, compile=True)
    stock = stock_model(config, 2).wav2vec2.eval()
    for parameter in stock.parameters():  # New norms and biases would do next to nothing.
        parameter += 0.05 * torch.randn_like(parameter)
    checkpoint = {"state_dict": stock.state_dict(), weights.CHECKPOINT_KEY: {"model": config.model_dump()}}
    torch.save(checkpoint, tmp_path / "teacher.ckpt")
    encoder, _ = weights.load_encoder(tmp_path / "teacher.ckpt")
    samples = torch.randn(8080)
    (first, second), _ = stock.extract_features(samples[None])
    assert torch.equal(layer_output(encoder, samples, 1), first[0])
    assert torch.equal(layer_output(encoder, samples, 2), second[0])
    assert not torch.allclose(first, second, atol=0.01)


def test_a_state_dict_with_the_old_names_of_weight_norm_is_a_teacher(tmp_path):
    stock = stock_model(ModelConfig(), 2).wav2vec2
    old_names = {
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): value
        for name, value in stock.state_dict().items()
    }
    assert "encoder.transformer.pos_conv_embed.conv.weight_g" in old_names
    torch.save(old_names, tmp_path / "teacher.pt")
    encoder, _ = weights.load_encoder(tmp_path / "teacher.pt")
    torch.testing.assert_close(encoder.state_dict(), stock.state_dict(), atol=0, rtol=0)
