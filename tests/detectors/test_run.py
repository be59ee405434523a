"""Silence around a song, and albums in one file: each piece is analyzed as a separate song."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile
from conftest import SAMPLE_RATE
from scipy.signal import resample_poly

from msaf_skip import MsafSkipError, Segmentation, SkipProfile, segment
from msaf_skip.audio.decode import decode_mono_blocks
from msaf_skip.audio.spectra import CHROMA_RATE
from msaf_skip.detectors.merging import allocate_time_spans
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import Detector
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.weights import Weights
from msaf_skip.segmentation import Curve


def make_noise(seconds, level=0.0):
    noise = np.random.default_rng(0).standard_normal(round(seconds * SAMPLE_RATE), np.float32)
    return level * noise


def segment_parts(*parts, **options):
    return segment(np.concatenate(parts), SAMPLE_RATE, **options)


@pytest.mark.parametrize("algorithm", ["structure-nn", "audio-nn-salami"])
@pytest.mark.parametrize(
    ("before", "after", "level"), [(61.3, 0, 0), (0, 240, 0), (33.7, 20, 5e-4)]
)
def test_detect_silence_or_hiss_at_ends_changes_no_section(songs, algorithm, before, after, level):
    song = songs[0][0]
    alone = segment_parts(song, algorithm=algorithm)
    padded = segment_parts(
        make_noise(before, level), song, make_noise(after, level), algorithm=algorithm
    )
    inside = slice(1 if before else 0, -1 if after else None)
    assert padded.times[inside][1:-1] - before == pytest.approx(alone.times[1:-1], abs=0.01)
    assert padded.times[inside][[0, -1]] - before == pytest.approx([0, alone.duration], abs=2.5)
    assert padded.duration == pytest.approx(before + alone.duration + after)
    if algorithm == "structure-nn":
        assert (padded.labels[inside], padded.letters[inside]) == (alone.labels, alone.letters)
        assert padded.labels.count("silence") == bool(before) + bool(after)
    else:
        assert padded.labels == [f"section {n}" for n in range(1, len(padded.times))]


def test_detect_album_matches_songs_alone_with_distinct_letters(songs):
    parts = [songs[0][0], 0.1 * songs[1][0], songs[2][0]]
    tracks = [np.append(part, make_noise(2)) for part in parts]
    album, start, letters = segment_parts(*tracks), 0.0, set()
    for part in parts:
        alone = segment_parts(part)
        indices = np.searchsorted(album.times, alone.intervals.mean(axis=1) + start) - 1
        assert album.times[indices[1:]] - start == pytest.approx(alone.times[1:-1], abs=0.01)
        assert album.times[indices[0]] == pytest.approx(start, abs=2.5)
        assert [album.labels[index] for index in indices] == alone.labels
        used = {album.letters[index] for index in indices}
        assert len(used) == len(set(alone.letters))
        assert not used & letters
        letters |= used
        start += alone.duration + 2


@pytest.fixture
def two_pieces(song_samples):
    """Silence until 10 s, a piece until 50, silence until 85, a piece until 125, then silence."""
    return make_noise(10), song_samples, make_noise(35), song_samples[::-1], make_noise(5)


@pytest.mark.parametrize("n_segments", [1, 2, 4, 5, 8])
def test_detect_n_segments_applies_to_whole_recording(two_pieces, n_segments):
    result = segment_parts(*two_pieces, n_segments=n_segments, hier=True)
    assert len(result.labels) == n_segments
    assert set(result.times) <= set(result.extended.times)
    assert n_segments == 1 or result.times.tolist().count(pytest.approx(85, abs=0.2)) == 1


@pytest.mark.parametrize("min_duration", [8, 12, 38, 60, 500])
def test_detect_min_duration_applies_to_whole_recording(two_pieces, min_duration):
    result = segment_parts(*two_pieces, min_duration=min_duration, hier=True)
    assert np.diff(result.extended.times).min() >= min(min_duration, 130)
    assert set(result.labels) != {"silence"}


def test_detect_piece_results_are_shifted_to_recording_time(two_pieces, monkeypatch):
    def detect(song, options, weights):
        ones = Curve(np.ones(len(song.spectra.chroma)), CHROMA_RATE)
        skipped = np.flatnonzero(song.profile.skips) / 10
        return Segmentation(
            np.array([0, *skipped, song.duration]),
            ["verse", "chorus"],
            ["A", "B"],
            np.array([0.5]),
            ones,
            label_confidences=np.array([0.2, 0.3]),
            beats=np.array([1.0, 2.0]),
            beat_positions=np.array([4, 1]),
            activations={"beat": ones},
            embeddings=Curve(np.tile(ones.values[:, None], 3), CHROMA_RATE),
        )

    monkeypatch.setattr(Detector, "module", SimpleNamespace(detect=detect))
    monkeypatch.setattr("msaf_skip.detectors.run._load_weights", lambda *_: None)
    skips = np.isin(np.arange(1300), [300, 1000]).astype(float)
    result = segment_parts(
        *two_pieces, algorithm="structure-skip-nn", skip_profile=SkipProfile(skips)
    )
    assert result.times == pytest.approx([0, 10, 30, 50, 85, 100, 125, 130], abs=0.11)
    assert result.labels == [*["silence", "verse", "chorus"] * 2, "silence"]
    assert "".join(result.letters) == "EABECDE"
    assert result.confidences.tolist() == [1, 0.5, 1, 1, 0.5, 1]
    assert result.label_confidences.tolist() == [1, 0.2, 0.3, 1, 0.2, 0.3, 1]
    assert result.beats == pytest.approx([11, 12, 86, 87], abs=0.1)
    assert result.downbeats == pytest.approx([12, 87], abs=0.1)
    frames = np.rint(np.array([5, 11, 49, 51, 84, 86, 124, 129]) * CHROMA_RATE).astype(int)
    assert result.embeddings.values.shape == (int(130 * CHROMA_RATE) + 1, 3)
    for values in (
        result.curve.values,
        result.activations["beat"].values,
        result.embeddings.values[:, 2],
    ):
        assert values[frames].tolist() == [0, 1, 1, 0, 0, 1, 1, 0]


def test_label_boundaries_given_sections_are_labeled(song_samples):
    alone = segment_parts(song_samples, boundaries=[30, 10, 20, 40])
    assert alone.times.tolist() == [0, 10, 20, 30, 40]
    padded = segment_parts(make_noise(60), song_samples, boundaries=np.array([0, 60, 70, 80, 90]))
    assert padded.times.tolist() == [0, 60, 70, 80, 90, 100]
    assert padded.labels == ["silence", *alone.labels]
    assert padded.letters[1:] == alone.letters
    assert len(segment_parts(song_samples, boundaries=[]).labels) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"boundaries": [27_000]}, "in seconds"),
        ({"boundaries": [-1]}, "not within"),
        ({"boundaries": [np.nan]}, "not within"),
        ({"boundaries": ["0:27"]}, "times in seconds"),
        ({"boundaries": [10], "n_segments": 3}, "n_segments"),
        ({"boundaries": [10], "algorithm": "baseline"}, "cannot label"),
    ],
)
def test_label_boundaries_invalid_input_raises(song_samples, options, cause):
    with pytest.raises(MsafSkipError, match=cause):
        segment_parts(song_samples, **options)


def test_detect_n_segments_runs_network_once_per_piece(two_pieces, monkeypatch):
    stages, run = [], Weights.run

    def record_stage(self, stage, *arguments):
        stages.append(stage)
        return run(self, stage, *arguments)

    monkeypatch.setattr(Weights, "run", record_stage)
    segment_parts(*two_pieces)
    expected = sorted(stages)
    stages.clear()
    segment_parts(*two_pieces, n_segments=8)
    assert sorted(stages) == expected != []


def test_detect_several_pieces_decodes_file_once(two_pieces, tmp_path, monkeypatch):
    soundfile.write(tmp_path / "album.wav", np.concatenate(two_pieces), SAMPLE_RATE)
    decode = Mock(wraps=decode_mono_blocks)
    monkeypatch.setattr("msaf_skip.detectors.song.decode_mono_blocks", decode)
    assert segment(tmp_path / "album.wav").labels.count("silence") == 3
    assert decode.call_count == 1


@pytest.mark.parametrize(("sound", "level_db"), [("chord", -25), ("chord", -45), ("noise", -25)])
def test_allocate_time_spans_quiet_stationary_intro_is_not_silence(song_samples, sound, level_db):
    seconds = np.arange(20 * SAMPLE_RATE) / SAMPLE_RATE
    chord = np.sin(2 * np.pi * np.outer([110, 164.8, 220, 277.2, 440], seconds)).sum(axis=0)
    intro = chord if sound == "chord" else make_noise(20, 1)
    intro *= song_samples[10 * SAMPLE_RATE : 20 * SAMPLE_RATE].std() / intro.std()
    song = Song(np.r_[make_noise(5), intro * 10 ** (level_db / 20), song_samples], SAMPLE_RATE)
    silence, music = allocate_time_spans(song.recording, DetectorOptions())
    assert (silence.piece_index, music.piece_index) == (None, 0)
    assert music.start == pytest.approx(5, abs=0.2)


def test_detect_album_keeps_tempo_of_each_piece(song_samples):
    faster = resample_poly(song_samples, 5, 6)
    result = segment_parts(song_samples, make_noise(35), faster)
    assert result.section_bpms[result.labels.index("silence")] is None
    for index, samples in ((0, song_samples), (-1, faster)):
        expected = segment_parts(samples).section_bpms[index]
        assert result.section_bpms[index] == pytest.approx(expected, abs=1)
