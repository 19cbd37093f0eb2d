"""Tests exporting the encoder."""

import pytest
import torch
import torchaudio

from isobatch import UsageError
from isobatch.recipes.hubert import build
from isobatch.recipes.hubert.network import weights
from isobatch.recipes.hubert.network.encoder import encode


def test_the_exported_encoder_loads_in_torchaudio_and_gives_our_features(tmp_path):
    module, data = build({"notional_batch": 1, "max_updates": 1, "model": {"size": "base"}, "data": {"clusters": 50}})
    checkpoint = {"state_dict": module.state_dict()}
    module.on_save_checkpoint(checkpoint)
    torch.save(checkpoint, tmp_path / "best.ckpt")
    assert weights.export(tmp_path / "best.ckpt", tmp_path / "encoder.pt") == "torchaudio.models.hubert_base()"
    batch = next(iter(data.train_dataloader()))
    stock = torchaudio.models.hubert_base().eval()
    with torch.no_grad():
        found, _ = encode(module.eval().model, batch._replace(masked=batch.masked & False), torch.arange(50))
        assert not torch.allclose(stock(batch.waveforms)[0][0], found, atol=0.1)
        stock.load_state_dict(torch.load(tmp_path / "encoder.pt"), strict=True)
        torch.testing.assert_close(found, stock(batch.waveforms)[0][0], atol=1e-4, rtol=1e-4)
    for source, message in (("best.ckpt", "already exists"), ("missing", "Cannot read")):
        with pytest.raises(UsageError, match=message):
            weights.export(tmp_path / source, tmp_path / ("encoder.pt" if source == "best.ckpt" else "new.pt"))
