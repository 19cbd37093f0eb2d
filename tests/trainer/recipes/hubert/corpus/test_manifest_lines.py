"""Tests that a manifest's titles, headings, totals and footnotes are not taken for files, nor its files for those."""

import re

import pytest

from isobatch import UsageError
from support.hubert import SAMPLES, clip_names, fake_labels, labels_of, load_manifest

NOTES = {
    "a title above the folder": {0: "LibriSpeech train/dev, 960\n"},
    "a title below the folder": {1: "Training set\t\n\t"},
    "details of an export": {0: "# Exported: 2019-05-08\n# By wav2vec_manifest.py"},
    "a heading above the folder": {0: "path\tsamples"},
    "a heading below the folder": {1: "path\tsamples"},
    "a total": {5: "Total\t68523"},
    "a total at the top": {0: "TOTAL:\t68,523"},
    "a total with no name": {5: "\t68523"},
    "a total with no tab": {5: "Total 68523"},
    "subtotals": {3: "Speaker 19 subtotal\t40123", 5: "Sub-total\t28400\nGrand Total\t68523"},
    "footnotes": {5: "\n* Lengths are in samples.\nSource: www.openslr.org\n" + "long " * 100},
    "a code fence": {0: "```tsv", 5: "```"},
}
"""The text to put into the training manifest, by how many of its five lines come before that text."""


def insert(file, texts):
    lines = file.read_text().splitlines()
    for position in sorted(texts, reverse=True):
        lines.insert(position, texts[position])
    file.write_text("\n".join(lines) + "\n")


def rename_audio(tmp_path, pattern):
    """Rename the files, on disk and in the manifests. `pattern` makes a name from a file's number of samples."""
    for file in list((tmp_path / "é audio").iterdir()):
        file.rename(file.with_name(pattern.format(file.stem)))
    for manifest in (tmp_path / "lists").glob("*.tsv"):
        manifest.write_text(re.sub(r"(\d+)\.flac", lambda match: pattern.format(match[1]), manifest.read_text()))


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("kind", NOTES)
def test_notes_change_nothing(write_manifests, tmp_path, caplog, kind, has_labels):
    folder = write_manifests()
    options = {} if has_labels else {"clusters": 4}
    if not has_labels:
        for split in SAMPLES:
            (tmp_path / "lists" / f"{split}.km").unlink()
    clean = load_manifest(folder, **options)
    assert "Left out" not in caplog.text
    insert(tmp_path / "lists" / "train.tsv", NOTES[kind])
    for root in (None, str(tmp_path / "é audio")):
        corpus = load_manifest(folder, root=root, **options)
        assert (corpus.folder, corpus.fingerprint, corpus.skipped) == (clean.folder, clean.fingerprint, 0)
    assert caplog.text.count("that name no file") == 2


@pytest.mark.parametrize("pattern", ["{}.flac", "{}", "take {}", "total {}.flac", "{}.audio"])
def test_among_notes_each_file_keeps_its_labels_and_a_missing_one_is_named(write_manifests, tmp_path, caplog, pattern):
    folder = write_manifests()
    rename_audio(tmp_path, pattern)
    (tmp_path / "é audio" / pattern.format(24123)).unlink()
    insert(tmp_path / "lists" / "train.tsv", {0: "Title", 1: "path\tsamples", 3: "Subtotal\t40123", 5: "Total\t68523"})
    corpus = load_manifest(folder)
    kept = [16000, 8400, 20000]
    assert [corpus.train.name(index) for index in range(3)] == [pattern.format(samples) for samples in kept]
    assert labels_of(corpus.train) == [fake_labels(samples, 100)[::2] for samples in kept]
    assert f"in 1 file(s): {pattern.format(24123)}\n" in caplog.text
    assert "Left out 4 line(s)" in caplog.text and r"'Total\t68523' on line 9" in caplog.text


def test_a_file_that_is_named_total_is_used(write_manifests, tmp_path):
    folder = write_manifests(change=lambda text: text.replace("20000.flac", "Total"))
    (tmp_path / "é audio" / "20000.flac").rename(tmp_path / "é audio" / "Total")
    assert clip_names(load_manifest(folder).train) == {"16000.flac", "24123.flac", "8400.flac", "Total"}


@pytest.mark.parametrize("pattern", ["{}.flac", "{}"])
@pytest.mark.parametrize("text", ["Gesamt\t68523", "Hours of speech\t1.5", "* The shortest is 8400.flac", "\t1.wav\t5"])
def test_a_line_that_could_be_a_row_is_refused_with_its_text(write_manifests, tmp_path, text, pattern):
    folder = write_manifests()
    rename_audio(tmp_path, pattern)
    insert(tmp_path / "lists" / "train.tsv", {5: text})
    with pytest.raises(UsageError, match=rf"train\.tsv:6: {re.escape(repr(text))} could be .* delete the line"):
        load_manifest(folder)


def test_a_count_above_the_folder_is_refused_with_its_own_line(write_manifests, tmp_path):
    folder = write_manifests()
    insert(tmp_path / "lists" / "train.tsv", {0: "Title\nFiles\t4"})
    with pytest.raises(UsageError, match=r"train\.tsv:2: 'Files\\t4' could be"):
        load_manifest(folder)


@pytest.mark.parametrize("separator", [",", " "])
def test_rows_in_another_format_are_not_taken_for_notes_if_files_have_no_suffix(write_manifests, tmp_path, separator):
    folder = write_manifests(change=lambda text: text.replace("\t", separator))
    rename_audio(tmp_path, "{}")
    with pytest.raises(UsageError, match=r"train\.tsv:2: .* Save the file with a tab"):
        load_manifest(folder)


def test_the_folder_below_a_title_is_named_if_it_is_in_doubt_or_missing(write_manifests, tmp_path):
    folder = write_manifests()
    expected = load_manifest(folder).fingerprint
    insert(tmp_path / "lists" / "train.tsv", {0: "speech"})
    (tmp_path / "lists" / "speech").mkdir()
    with pytest.raises(UsageError, match=r"'speech' on line 1 and '.*audio' on line 2 are folders\. Keep only"):
        load_manifest(folder)
    (tmp_path / "lists" / "speech").rmdir()
    moved = (tmp_path / "é audio").rename(tmp_path / "moved")
    with pytest.raises(UsageError, match=r"train\.tsv:2: .*audio is not a folder .* Set data\.root"):
        load_manifest(folder)
    assert load_manifest(folder, root=str(moved)).fingerprint == expected


@pytest.mark.parametrize(("position", "text"), [(0, "Cluster ids"), (2, "Subtotal 248"), (4, "Total\t421")])
def test_a_note_in_a_label_file_is_refused_with_its_text(write_manifests, tmp_path, position, text):
    folder = write_manifests()
    insert(tmp_path / "lists" / "train.km", {position: text})
    with pytest.raises(UsageError, match=rf"train\.km:{position + 1}: .* {re.escape(repr(text))}\. .* delete it"):
        load_manifest(folder)
