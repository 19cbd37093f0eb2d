"""Tests finding and reading manifests, as fairseq and torchaudio write them."""

import os
import re

import pytest

from isobatch import UsageError
from support.hubert import (
    LAYOUTS,
    SAMPLES,
    fake_labels,
    labels_of,
    load_manifest,
)


@pytest.mark.parametrize("rate", [100, 50])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_layouts_are_read_at_both_label_rates(write_manifests, layout, rate):
    corpus = load_manifest(write_manifests(layout, rate))
    for clips, lengths in zip((corpus.train, corpus.validation), SAMPLES.values(), strict=True):
        assert labels_of(clips) == [fake_labels(samples, rate)[:: rate // 50] for samples in lengths]
    assert len(corpus.frequencies) == 1 + max(map(max, labels_of(corpus.train) + labels_of(corpus.validation))) > 490


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text.replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: text.replace("\n", " \n") + "\n\n", "utf-8"),
        (str.rstrip, "utf-8"),
        (lambda text: re.sub(r"\t\d+", "", text), "utf-8"),
    ],
)
def test_utf_8_is_read_however_its_lines_end(write_manifests, change, encoding):
    assert (
        load_manifest(write_manifests()).fingerprint
        == load_manifest(write_manifests(change=change, encoding=encoding)).fingerprint
    )


@pytest.mark.parametrize(
    ("change", "encoding", "message"),
    [
        (str, "utf-16", r"train\.tsv:1: .* Save the file as UTF-8"),
        (str, "utf-16-be", r"train\.tsv:1: .* Save the file as UTF-8"),
        (str, "cp1252", r"train\.tsv:1: .* Save the file as UTF-8"),
        (lambda text: re.sub(r"(?m)^(.*)\t", r'"\1";', text), "utf-8", r"train\.tsv:2: .* Save the file with a tab"),
        (lambda text: re.sub(r"(?m)^(.*)\t", r'"\1"\t', text), "utf-8", r"train\.tsv:2: .* with no quotes"),
        (lambda text: text.replace("\t", ","), "utf-8", r"train\.tsv:2: .* Save the file with a tab"),
        (lambda text: text.replace("\t", " "), "utf-8", r"train\.tsv:2: .* Save the file with a tab"),
        (lambda text: text.replace("audio\n", "audio,\n"), "utf-8", r"train\.tsv:1: .* Save the file with a tab"),
    ],
)
def test_another_format_is_refused_with_how_to_save_it(write_manifests, change, encoding, message):
    with pytest.raises(UsageError, match=message):
        load_manifest(write_manifests(change=change, encoding=encoding))


def test_a_path_that_is_not_utf_8_is_read_only_if_a_file_has_that_name(write_manifests, tmp_path):
    folder = write_manifests()
    expected = load_manifest(folder).fingerprint
    manifest = tmp_path / "lists" / "train.tsv"
    manifest.write_bytes(manifest.read_bytes().replace(b"8400.flac", b"\xe9.flac"))
    renamed = (tmp_path / "é audio" / "8400.flac").rename(tmp_path / "é audio" / "é.flac")
    with pytest.raises(UsageError, match=r"train\.tsv:4: .* Save the file as UTF-8"):
        load_manifest(folder)
    renamed.rename(renamed.with_name(os.fsdecode(b"\xe9.flac")))
    assert load_manifest(folder).fingerprint == expected


def test_audio_and_labels_may_be_elsewhere_and_labels_and_validation_may_be_left_out(write_manifests, tmp_path):
    manifest = write_manifests()
    expected = load_manifest(manifest).fingerprint
    root = (tmp_path / "é audio").rename(tmp_path / "moved")
    with pytest.raises(UsageError, match=r"train\.tsv:1: .* Set data\.root"):
        load_manifest(manifest)
    (tmp_path / "km").mkdir()
    for name in ("train.km", "valid.km"):
        (tmp_path / "lists" / name).rename(tmp_path / "km" / name)
    for labels in (tmp_path / "km", tmp_path / "km" / "train.km"):
        assert load_manifest(f"{manifest}/train.tsv", root=str(root), labels=str(labels)).fingerprint == expected
    (tmp_path / "lists" / "valid.tsv").unlink()
    own = load_manifest(manifest, root=str(root), clusters=4)
    assert (len(own.train.rows), len(own.validation.rows), len(own.frequencies)) == (3, 1, 4)


def test_a_missing_first_line_mixed_iterations_and_unused_labels_are_pointed_out(write_manifests, tmp_path, caplog):
    manifest = write_manifests()
    lists = tmp_path / "lists"
    (lists / "valid.km").write_text(" ".join(map(str, fake_labels(12000, 50))))
    with pytest.raises(UsageError, match=r"valid\.km:1: 37 labels at 100 Hz"):
        load_manifest(manifest)
    for split in SAMPLES:
        (lists / f"{split}.km").rename(lists / f"{split}_0_1.km")
    load_manifest(manifest, clusters=4)
    assert "train_0_1.km is not used" in caplog.text
    with pytest.raises(UsageError, match=r"looked for at .*lists/16000\.flac"):
        load_manifest(manifest, root=str(lists))
    (lists / "train.tsv").write_text((lists / "train.tsv").read_text().partition("\n")[2])
    with pytest.raises(UsageError, match=r"train\.tsv:1: the first line must be"):
        load_manifest(manifest, root=str(tmp_path / "é audio"))
