"""Manifests and labels as fairseq and torchaudio write them, and checkpoints as teachers."""

import re

import numpy as np
import pytest
import soundfile
import torch
import torchaudio

from isobatch import UsageError
from isobatch.recipes.hubert import build
from isobatch.recipes.hubert.config import DataConfig
from isobatch.recipes.hubert.corpus.cache import load_corpus
from isobatch.recipes.hubert.network import weights
from isobatch.recipes.hubert.network.encoder import encode
from support.training import ours

SAMPLES = {"train": [16000, 24123, 8400, 20000], "valid": [12000]}
LAYOUTS = {"fairseq": ("{}.tsv", "{}.km"), "torchaudio": ("tsv/librispeech_{}.tsv", "label/label_{}.pt")}


def ids(samples, rate):
    return [(7 * n + samples) % 500 for n in range((samples - 400) // (16000 // rate) + 1)]


@pytest.fixture
def written(tmp_path):
    def written(layout="fairseq", rate=100, change=lambda text: text, encoding="utf-8"):
        (tmp_path / "é audio").mkdir(exist_ok=True)
        for split, lengths in SAMPLES.items():
            for samples in lengths:
                noise = np.random.default_rng(samples).normal(0, 0.1, samples)
                soundfile.write(tmp_path / "é audio" / f"{samples}.flac", noise, 16000)
            rows = f"{tmp_path / 'é audio'}\n" + "".join(f"{samples}.flac\t{samples}\n" for samples in lengths)
            labels = "".join(" ".join(map(str, ids(samples, rate))) + "\n" for samples in lengths)
            for name, text in zip(LAYOUTS[layout], (rows, labels), strict=True):
                (path := tmp_path / "lists" / name.format(split)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(change(text).encode(encoding))
        return str(tmp_path / "lists")

    return written


def load(manifest, **config):
    return load_corpus(DataConfig(manifest=manifest, **config))


def labels_of(clips):
    return [clips.labels(index).tolist() for index in range(len(clips.rows))]


@pytest.mark.parametrize("rate", [100, 50])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_they_are_read_as_they_are(written, layout, rate):
    corpus = load(written(layout, rate))
    for clips, lengths in zip((corpus.train, corpus.validation), SAMPLES.values(), strict=True):
        assert labels_of(clips) == [ids(samples, rate)[:: rate // 50] for samples in lengths]
    assert len(corpus.frequencies) == 1 + max(map(max, labels_of(corpus.train) + labels_of(corpus.validation))) > 490


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text.replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: text.replace("\n", " \n") + "\n\n", "utf-16"),
        (str.rstrip, "utf-8"),
        (lambda text: re.sub(r"(?m)^(.*)\t", r'"\1";', text), "utf-8"),
    ],
)
def test_however_they_were_saved(written, change, encoding):
    assert load(written()).fingerprint == load(written(change=change, encoding=encoding)).fingerprint


def test_the_parts_may_lie_apart_or_be_left_out(written, tmp_path):
    expected = load(manifest := written()).fingerprint
    (tmp_path / "é audio").rename(root := tmp_path / "moved")
    with pytest.raises(UsageError, match=r"train\.tsv:1: .* Set data\.root"):
        load(manifest)
    (tmp_path / "km").mkdir()
    for name in ("train.km", "valid.km"):
        (tmp_path / "lists" / name).rename(tmp_path / "km" / name)
    for labels in (tmp_path / "km", tmp_path / "km" / "train.km"):
        assert load(f"{manifest}/train.tsv", root=str(root), labels=str(labels)).fingerprint == expected
    (tmp_path / "lists" / "valid.tsv").unlink()
    own = load(manifest, root=str(root), clusters=4)
    assert (len(own.train.rows), len(own.validation.rows), len(own.frequencies)) == (3, 1, 4)


def test_a_bad_file_is_skipped_with_its_labels_and_a_long_one_is_cropped(written, tmp_path, caplog):
    manifest = written()
    (tmp_path / "é audio" / "16000.flac").write_bytes(b"")
    config = {
        "notional_batch": 1,
        "max_updates": 20,
        "data": {"manifest": manifest, "min_seconds": 0.6, "max_seconds": 1},
    }
    _, data = build(config)
    assert "2 file(s): 16000.flac, 8400.flac" in caplog.text
    assert labels_of(data.corpus.train) == [ids(samples, 100)[::2] for samples in (24123, 20000)]
    assert {batch.labels.shape for batch in data.train_dataloader()} == {(1, 50)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda lines: [lines[0], lines[2], lines[1], lines[3]],
            r"km:2: 51 labels at 100 Hz .* 24123\.flac \(.*tsv:3\)",
        ),
        (lambda lines: lines[:3], r"train\.km:4: it ends here, with no labels for 20000\.flac"),
        (lambda lines: [*lines, "1 2"], r"train\.km:5: these labels have no audio"),
        (lambda lines: [*lines[:2], "1 2.5", lines[3]], r"train\.km:3: labels must be whole numbers"),
        (lambda lines: ["PK\0\3"], r"train\.km:1: this is not text"),
    ],
)
def test_labels_that_do_not_match_are_refused_with_their_line(written, tmp_path, change, message):
    manifest, file = written(), tmp_path / "lists" / "train.km"
    with pytest.raises(UsageError, match=r"train\.km:1: it has label \d+, but data\.clusters is 100"):
        load(manifest, clusters=100)
    file.write_text("\n".join(change(file.read_text().splitlines())))
    with pytest.raises(UsageError, match=message):
        load(manifest)


def test_a_missing_first_line_mixed_iterations_and_unused_labels_are_pointed_out(written, tmp_path, caplog):
    manifest, lists = written(), tmp_path / "lists"
    (lists / "valid.km").write_text(" ".join(map(str, ids(12000, 50))))
    with pytest.raises(UsageError, match=r"valid\.km:1: 37 labels at 100 Hz"):
        load(manifest)
    for split in SAMPLES:
        (lists / f"{split}.km").rename(lists / f"{split}_0_1.km")
    load(manifest, clusters=4)
    assert "train_0_1.km is not used" in caplog.text
    with pytest.raises(UsageError, match=r"looked for at .*lists/16000\.flac"):
        load(manifest, root=str(lists))
    (lists / "train.tsv").write_text((lists / "train.tsv").read_text().partition("\n")[2])
    with pytest.raises(UsageError, match=r"train\.tsv:1: the first line must be"):
        load(manifest, root=str(tmp_path / "é audio"))


def test_the_exported_encoder_loads_in_torchaudio_and_gives_our_features(tmp_path):
    module, data = build({"notional_batch": 1, "max_updates": 1, "model": {"size": "base"}, "data": {"clusters": 50}})
    checkpoint = {"state_dict": module.state_dict()}
    module.on_save_checkpoint(checkpoint)
    torch.save(checkpoint, tmp_path / "best.ckpt")
    assert weights.export(tmp_path / "best.ckpt", tmp_path / "encoder.pt") == "torchaudio.models.hubert_base()"
    batch, stock = next(iter(data.train_dataloader())), torchaudio.models.hubert_base().eval()
    with torch.no_grad():
        found, _ = encode(module.eval().model, batch._replace(masked=batch.masked & False), torch.arange(50))
        assert not torch.allclose(stock(batch.waveforms)[0][0], found, atol=0.1)
        stock.load_state_dict(torch.load(tmp_path / "encoder.pt"))
        torch.testing.assert_close(found, stock(batch.waveforms)[0][0], atol=1e-4, rtol=1e-4)
    for source, message in (("best.ckpt", "already exists"), ("missing", "Cannot read")):
        with pytest.raises(UsageError, match=message):
            weights.export(tmp_path / source, tmp_path / ("encoder.pt" if source == "best.ckpt" else "new.pt"))


def test_second_iteration_labels_are_clusters_of_the_chosen_layer(written, tmp_path):
    module, data = build({"notional_batch": 4, "max_updates": 2, "model": {"layers": 3}, "data": {"clusters": 50}})
    trainer, teacher = ours(max_steps=2, max_micro_batch=4, limit_val_batches=0), str(tmp_path / "first.ckpt")
    trainer.fit(module, data)
    trainer.save_checkpoint(teacher)
    corpus = load(written(), teacher=teacher, teacher_layer=2, clusters=20)
    samples, centres = torch.tensor(corpus.train.samples(1))[None], torch.tensor(np.load(corpus.folder / "centres.npy"))
    layers, _ = weights.load_encoder(tmp_path / "first.ckpt")[0].extract_features(samples)
    agree = [torch.cdist(x[0].double(), centres).argmin(1).tolist() == corpus.train.labels(1).tolist() for x in layers]
    assert agree == [False, True, False]
    with pytest.raises(UsageError, match="has 3 layers"):
        load(written(), teacher=teacher, teacher_layer=6)
    with pytest.raises(UsageError, match="not a file of tensors"):
        load(written(), teacher=f"{written()}/train.km")
