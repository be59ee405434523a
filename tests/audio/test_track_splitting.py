from dataclasses import replace

import numpy as np
import pytest
from conftest import SAMPLE_RATE

from msaf_skip.audio.spectra import MEL_RATE
from msaf_skip.audio.track_splitting import split_recording
from msaf_skip.synthesis.arrange import arrange_chart
from msaf_skip.synthesis.compose import compose_chart
from msaf_skip.synthesis.mixing import render_score


def make_noise(seconds, level=0.0):
    noise = np.random.default_rng(0).standard_normal(round(seconds * SAMPLE_RATE), np.float32)
    return level * noise


def find_piece_starts(*parts):
    return [piece.start for piece in split_recording(parts).pieces]


@pytest.mark.parametrize("fade_seconds", [0, 4])
def test_split_recording_hard_cuts_and_fades_split(songs, fade_seconds):
    parts = [samples[15 * SAMPLE_RATE : -15 * SAMPLE_RATE].copy() for samples, _, _ in songs]
    for part in parts:
        part[len(part) - fade_seconds * SAMPLE_RATE :] *= np.linspace(
            1, 0, fade_seconds * SAMPLE_RATE
        )
    transitions = np.cumsum([0, *map(len, parts[:-1])]) / SAMPLE_RATE
    assert find_piece_starts(*parts) == pytest.approx(transitions, abs=0.5)


def test_split_recording_medley_splits_short_pieces(songs):
    parts = [samples[30 * SAMPLE_RATE : 90 * SAMPLE_RATE] for samples, _, _ in songs]
    assert find_piece_starts(*parts) == pytest.approx(60 * np.arange(5), abs=0.1)


@pytest.mark.parametrize("index", range(3))
def test_split_recording_break_or_quiet_passage_does_not_split(songs, index):
    first, middle, last = np.split(songs[index][0], np.array([50, 70]) * SAMPLE_RATE)
    assert len(find_piece_starts(first, make_noise(6), middle, last)) == 1
    assert len(find_piece_starts(first, middle / 50, last)) == 1


@pytest.mark.parametrize(("second_bpm", "piece_count"), [(124, 1), (101, 2)])
def test_split_recording_new_music_splits_only_at_new_tempo(second_bpm, piece_count):
    halves = []
    for seed, bpm in enumerate((124, second_bpm)):
        rng = np.random.default_rng(seed)
        chart = compose_chart(rng, 130)
        chart = replace(chart, beat_times=np.arange(len(chart.beat_times)) * 60 / bpm)
        halves.append(
            render_score(arrange_chart(chart, rng, "electronic"), [], rng)[: 95 * SAMPLE_RATE]
        )
    assert len(find_piece_starts(halves[0], make_noise(3), halves[1])) == piece_count


def test_split_recording_long_repeating_piece_does_not_split(songs):
    assert len(find_piece_starts(*[songs[0][0][: -8 * SAMPLE_RATE]] * 4)) == 1


def test_mel_spectrogram_pieces_are_at_their_times(song_samples):
    mel = split_recording([make_noise(10), song_samples, make_noise(5)]).mel_spectrogram
    assert len(mel) == int(55 * MEL_RATE) + 1
    assert np.flatnonzero(mel.any(axis=1))[[0, -1]] / MEL_RATE == pytest.approx([10, 50], abs=0.1)


def test_split_recording_isolated_click_is_no_piece(song_samples):
    assert find_piece_starts(make_noise(0.01, 0.5), make_noise(50), song_samples) == pytest.approx(
        [50], abs=0.1
    )


def test_split_recording_two_short_songs_split_at_hard_cut(songs):
    parts = [samples[10 * SAMPLE_RATE : 110 * SAMPLE_RATE] for samples, _, _ in songs[2:4]]
    assert find_piece_starts(*parts) == pytest.approx([0, 100], abs=0.2)


def test_split_recording_samples_in_temporary_file_give_same_pieces(song_samples, monkeypatch):
    parts = [song_samples, make_noise(35), song_samples[::-1]]
    in_memory = split_recording(parts).mel_spectrogram
    monkeypatch.setattr("msaf_skip.audio.track_splitting._MAX_MEMORY_BYTES", 1000)
    np.testing.assert_array_equal(split_recording(parts).mel_spectrogram, in_memory)
