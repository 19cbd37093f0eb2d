"""Tests that given labels stay matched to their audio."""

import pytest

from isobatch import UsageError
from isobatch.recipes.hubert import build
from support.hubert import fake_labels, labels_of, load_manifest


def test_a_bad_file_is_skipped_with_its_labels_and_a_long_one_is_cropped(write_manifests, tmp_path, caplog):
    manifest = write_manifests()
    (tmp_path / "é audio" / "16000.flac").write_bytes(b"")
    config = {
        "notional_batch": 1,
        "max_updates": 20,
        "data": {"manifest": manifest, "min_seconds": 0.6, "max_seconds": 1},
    }
    _, data = build(config)
    assert "2 file(s): 16000.flac, 8400.flac" in caplog.text
    assert labels_of(data.corpus.train) == [fake_labels(samples, 100)[::2] for samples in (24123, 20000)]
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
def test_labels_that_do_not_match_are_refused_with_their_line(write_manifests, tmp_path, change, message):
    manifest = write_manifests()
    file = tmp_path / "lists" / "train.km"
    with pytest.raises(UsageError, match=r"train\.km:1: it has label \d+, but data\.clusters is 100"):
        load_manifest(manifest, clusters=100)
    file.write_text("\n".join(change(file.read_text().splitlines())))
    with pytest.raises(UsageError, match=message):
        load_manifest(manifest)
