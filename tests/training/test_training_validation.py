"""What `train` holds out, and what it says of the weights before and after."""

import shutil

import numpy as np
import pytest
import soundfile
from conftest import SECTION_LABELS, SECTION_TIMES, write_reference

import msaf_skip
from msaf_skip.datasets.layout import Track, list_tracks
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.detectors.weights import open_weights
from msaf_skip.training.validation import hold_out, score_weights, validate


@pytest.fixture
def train(cli, dataset, tmp_path):
    def train(*flags, algorithm="skipprofile-nn", songs=dataset, out="mine.safetensors"):
        return cli("train", songs, "-a", algorithm, "-o", tmp_path / out, "--steps=1", *flags)

    return train


@pytest.fixture
def other_set(dataset, tmp_path):
    """The track `two`, moved to a data set of its own."""
    for path in dataset.glob("*/two.*"):
        (tmp_path / "other" / path.parent.name).mkdir(parents=True)
        path.rename(tmp_path / "other" / path.parent.name / path.name)
    return tmp_path / "other"


def test_hold_out_keeps_copies_and_takes_together(tmp_path):
    tracks = []
    for number in range(10):
        for name, sound in ((f"a{number}", "x"), (f"b{number}", "x"), (f"B{number}@live", "y")):
            (audio := tmp_path / f"{name}.wav").write_text(f"{sound}{number}")
            tracks.append(Track(name, tmp_path, audio, reference=audio))
    training, held_out = hold_out(tracks, 0.3)
    assert len(held_out) == 9
    assert not {track.id[1] for track in training} & {track.id[1] for track in held_out}
    _, held_out = hold_out(tracks, 0.3, seen=[f"b{number}" for number in range(9)])
    assert [track.id for track in held_out] == ["a9", "b9", "B9@live"]


def test_train_prints_every_score_before_and_after(train, other_set, tmp_path):
    status, printed, _ = train("--fine-tune", "--valid", other_set, algorithm="structure-nn")
    assert status == 0
    lines = {line.split()[0]: line.split()[1:] for line in printed.splitlines()}
    held_out, trained_weights = list_tracks(other_set), tmp_path / "mine.safetensors"
    both = [
        score_weights(held_out, "structure-nn", weights, n_jobs=1)
        for weights in (None, trained_weights)
    ]
    for name in ("HR.5F", "HR3F", "inner_3F", "pairwise_F", "label_accuracy"):
        assert lines[name][:2] == [f"{scores[name].mean():.3f}" for scores in both]
    narrow, wide, count = validate(held_out, "structure-nn", trained_weights, n_jobs=1)
    assert [narrow, wide, count] == [*both[1].loc["two", ["inner_0.5F", "inner_3F"]], 1]


def test_train_never_validates_on_songs_of_initial_weights(train, other_set, tmp_path):
    assert train(songs=other_set, out="first.safetensors")[0] == 0
    start = ("--start", tmp_path / "first.safetensors")
    status, _, error = train(*start, "--valid", other_set)
    assert status == 1 and "first.safetensors, trained on two" in error
    assert not (tmp_path / "mine.safetensors").exists()
    shutil.copytree(other_set, tmp_path / "dataset", dirs_exist_ok=True)
    assert train(*start, "--valid-share=0.9")[0] == 0
    card = open_weights(DETECTORS["skipprofile-nn"], tmp_path / "mine.safetensors").card
    assert card.song_ids == ["two"]


@pytest.mark.parametrize("file", ["audio/two.wav", "skip_profiles/two.csv", "references/two.jams"])
def test_train_with_corrupt_validation_file_stops_before_training(
    train, other_set, monkeypatch, file
):
    monkeypatch.setattr("msaf_skip.training.train.train", None)
    if file.endswith(".jams"):
        write_reference(other_set / file, [1000 * time for time in SECTION_TIMES])
    else:
        (other_set / file).write_text("junk")
    status, _, error = train("--valid", other_set, algorithm="structure-skip-nn")
    assert status == 1 and file in error


def test_train_keeps_weights_of_other_dataset_without_overwrite(train, other_set, tmp_path):
    assert [train()[0], train("--seed=1")[0]] == [0, 0]
    kept = (tmp_path / "mine.safetensors").read_bytes()
    status, _, error = train(songs=other_set)
    assert status == 1 and "--overwrite" in error
    assert (tmp_path / "mine.safetensors").read_bytes() == kept
    assert train("--overwrite", songs=other_set)[0] == 0


def test_score_weights_equals_table1_on_song_with_silent_ends(dataset, tmp_path):
    for path in dataset.glob("*/two.*"):
        path.unlink()
    samples, rate = soundfile.read(dataset / "audio/one.wav")
    soundfile.write(dataset / "audio/one.wav", np.pad(samples, 6 * rate), rate)
    times = [0, *(time + 6 for time in SECTION_TIMES), 52]
    write_reference(dataset / "references/one.jams", times, ["silence", *SECTION_LABELS, "silence"])
    scores = score_weights(list_tracks(dataset), "structure-nn", n_jobs=1).iloc[0]
    table = msaf_skip.table1(dataset, tmp_path / "out", algorithms=["structure-nn"], n_jobs=1)
    assert scores["HR.5F"] > 0
    for name in ("HR.5F", "HR3F", "inner_0.5F", "pairwise_F"):
        assert scores[name] == pytest.approx(table.per_track[name].iloc[0])


def test_train_never_validates_on_renamed_song_of_initial_weights(train, other_set, tmp_path):
    assert train(songs=other_set, out="first.safetensors")[0] == 0
    for path in other_set.glob("*/two.*"):
        path.rename(path.with_stem("renamed"))
    status, _, error = train("--start", tmp_path / "first.safetensors", "--valid", other_set)
    assert status == 1 and "trained on renamed" in error


def test_train_with_few_validation_songs_points_to_cross_validation(train, other_set):
    assert "--cross-validate" in train("--valid", other_set)[1]


def test_train_rejects_reencoded_training_song_in_validation_set(train, dataset, other_set):
    (other_set / "audio/two.wav").unlink()
    soundfile.write(other_set / "audio/two.flac", *soundfile.read(dataset / "audio/one.wav"))
    status, _, error = train("--valid", other_set)
    assert status == 1 and "the same audio as two" in error
