"""The decoder on synthetic activations, and the shipped network on rendered audio."""

from dataclasses import replace
from types import SimpleNamespace

import mir_eval
import numpy as np
import pytest
from scipy.special import logit

import msaf_skip
from msaf_skip.audio.decode import SAMPLE_RATE
from msaf_skip.audio.spectra import CHROMA_RATE, Spectra
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.structure.beat_tracking import track_beats
from msaf_skip.detectors.structure.frame_features import DOWNBEAT, RHYTHM_RATE
from msaf_skip.synthesis.arrange import arrange_chart
from msaf_skip.synthesis.compose import compose_chart
from msaf_skip.synthesis.mixing import render_score
from msaf_skip.synthesis.unstructured import generate_unmetered_audio


def decode_activations(beats, downbeats, seconds, silent=(0, 0), heights=None, **options):
    """Track beats in activations that peak at the given times, over featureless spectra."""
    frame_count = int(seconds * CHROMA_RATE)
    times = np.arange(4 * frame_count) / RHYTHM_RATE
    activations = np.column_stack(
        [
            np.exp(-0.5 * (np.subtract.outer(times, peaks) / 0.025) ** 2).max(axis=1)
            for peaks in (beats, downbeats)
        ]
    )
    if heights is not None:
        activations[:, 0] *= np.interp(times, beats, heights)
    noise = np.random.default_rng(0).uniform(0.01, 0.06, activations.shape)
    mel_times = times[::2, None]
    is_silent = (mel_times > silent[0]) & (mel_times < silent[1])
    mel = np.where(is_silent, 0, 0.5 + mel_times / seconds)
    fine = 0.1 * np.tile(np.eye(8, 1), (frame_count, 20))
    logits = np.full((frame_count, 12), -4.0)
    distances = np.abs(np.subtract.outer(times[::4], downbeats)).min(axis=1)
    logits[:, DOWNBEAT] += 4 * np.exp(-0.5 * (distances / 0.1) ** 2)
    outputs = SimpleNamespace(
        spectra=Spectra(mel, np.zeros((frame_count, 24)), seconds, fine),
        logits=logits,
        rhythm_logits=logit(0.85 * activations + noise),
    )
    return track_beats(outputs, DetectorOptions(**options))


def synthesize_percussion(sounds, bpm, beat_count, first=0):
    """Return a loop with one of `sounds` on each beat, in rotation from the index `first`."""
    period = 60 / bpm * SAMPLE_RATE
    samples = np.zeros(round(beat_count * period), np.float32)
    for index in range(beat_count):
        sound = sounds[(first + index) % len(sounds)]
        samples[round(index * period) :][: len(sound)] += sound
    return samples


def synthesize_click(frequency, gain, decay_rate=200):
    seconds = np.arange(5000) / SAMPLE_RATE
    return gain * np.sin(2 * np.pi * frequency * seconds) * np.exp(-decay_rate * seconds)


@pytest.mark.parametrize(
    ("periods", "bars"),
    [
        pytest.param(np.full(160, 60 / 128), [4] * 40, id="steady"),
        pytest.param(np.full(150, 60 / 170), [3] * 50, id="waltz"),
        pytest.param(np.linspace(0.6, 0.45, 160), [4] * 40, id="speeding up"),
        pytest.param(np.repeat([0.62, 0.43], 80), [4] * 40, id="a new tempo"),
        pytest.param(np.full(159, 0.5), [4] * 20 + [3] + [4] * 19, id="a dropped beat"),
        pytest.param(np.full(140, 0.5), [4] * 20 + [3] * 20, id="a new metre"),
        pytest.param(np.full(100, 0.6), [2] * 50, id="bars of 2"),
        pytest.param(np.full(150, 0.43), [5] * 30, id="bars of 5"),
        pytest.param(np.full(150, 0.4), [6] * 25, id="bars of 6"),
        pytest.param(np.full(140, 0.46), [7] * 20, id="bars of 7"),
    ],
)
def test_track_beats_follows_tempo_and_metre(periods, bars):
    expected = 0.3 + np.cumsum(periods) - periods[0]
    expected_positions = np.concatenate([np.arange(1, count + 1) for count in bars])
    beats, positions = decode_activations(
        expected, expected[expected_positions == 1], expected[-1] + 0.15
    )
    assert mir_eval.beat.f_measure(expected, beats, 0.012) > 0.96
    assert mir_eval.beat.f_measure(expected[expected_positions == 1], beats[positions == 1]) > 0.96


def test_track_beats_steady_grid_spans_off_beat_passage_and_rest():
    expected = 0.3 + np.arange(240) * 60 / 125
    audible = np.delete(expected + 0.24 * ((expected > 30) & (expected < 45)), range(150, 158))
    beats, _ = decode_activations(audible, expected[::4], expected[-1] + 0.15)
    np.testing.assert_allclose(beats, expected, atol=0.005)


def test_track_beats_accent_on_every_third_beat_keeps_tempo():
    expected = 0.3 + np.arange(300) * 60 / 165
    beats, _ = decode_activations(
        expected, expected[::3], expected[-1] + 0.15, heights=np.tile([1, 0.25, 0.25], 100)
    )
    assert mir_eval.beat.f_measure(expected, beats) > 0.96


def test_track_beats_free_time_has_no_beats():
    expected = 40 + np.arange(120) * 0.5
    beats, _ = decode_activations(expected, expected[::4], 130)
    np.testing.assert_allclose(beats, expected, atol=0.005)


def test_track_beats_inner_silence_has_no_beats():
    expected = np.delete(0.3 + np.arange(200) * 0.5, range(80, 96))
    beats, _ = decode_activations(expected, expected[::4], 100, silent=(40, 48.2))
    assert not ((beats > 40.5) & (beats < 48)).any()
    assert mir_eval.beat.f_measure(expected, beats) > 0.99


@pytest.mark.parametrize("bpm", [96, 132, 195])
def test_segment_rendered_song_has_tempo_and_boundaries_on_downbeats(bpm):
    rng = np.random.default_rng(bpm)
    chart = compose_chart(rng, 100)
    score = arrange_chart(
        replace(chart, beat_times=np.arange(len(chart.beat_times)) * 60 / bpm), rng
    )
    result = msaf_skip.segment(render_score(score, [], rng), SAMPLE_RATE, hier=True)
    times, expected_positions = score.beats.T
    assert result.bpm == pytest.approx(60 / np.median(np.diff(times)), rel=0.01)
    assert mir_eval.beat.f_measure(times, result.beats, 0.02) > 0.9
    assert mir_eval.beat.f_measure(times[expected_positions == 1], result.downbeats) > 0.9
    assert len(result.times) > 3
    assert set(result.extended.times[1:-1]) <= set(result.downbeats)


def test_segment_unmetered_audio_has_almost_no_beats():
    rngs = map(np.random.default_rng, range(4))
    sounds = [render_score(generate_unmetered_audio(rng), [], rng) for rng in rngs]
    assert sum(len(msaf_skip.segment(sound, SAMPLE_RATE).beats) for sound in sounds) < 20


def test_segment_includes_activations_and_embeddings_on_request(song_samples):
    plain = msaf_skip.segment(song_samples, SAMPLE_RATE)
    assert plain.activations is plain.embeddings is None
    result = msaf_skip.segment(
        song_samples, SAMPLE_RATE, include_activations=True, include_embeddings=True
    )
    for curve in (*result.activations.values(), result.embeddings):
        assert len(curve.values) / curve.rate == pytest.approx(40, abs=0.2)
    np.testing.assert_allclose(result.activations["label"].values.sum(axis=1), 1, atol=1e-5)
    beat = result.activations["beat"]
    assert np.interp(result.beats, beat.times, beat.values).mean() > 3 * beat.values.mean()
    assert result.embeddings.values.shape[1] == 192


def test_track_beats_late_final_accent_makes_no_long_last_bar():
    expected = 0.3 + np.arange(98) / 2
    _, positions = decode_activations(expected, expected[:-4:4], expected[-1] + 0.15)
    assert positions.tolist() == (np.arange(98) % 4 + 1).tolist()


def test_track_beats_jittered_song_with_long_break_has_exact_tempo():
    expected = 0.3 + np.arange(400) * 60 / 140
    rng = np.random.default_rng(0)
    audible = expected + rng.normal(0, 0.008, 400)
    audible[160:200] = np.sort(rng.uniform(expected[160], expected[199], 40))
    beats, positions = decode_activations(audible, audible[::4], expected[-1] + 0.15)
    np.testing.assert_allclose(np.diff(beats), np.full(399, 60 / 140), atol=1e-9)
    assert positions.tolist() == [1, 2, 3, 4] * 100


def test_track_beats_late_attacks_in_outro_stay_on_grid():
    expected = 0.3 + np.arange(400) * 60 / 130
    audible = expected + 0.04 * (np.arange(400) >= 350)
    beats, _ = decode_activations(audible, audible[::4], expected[-1] + 0.2)
    np.testing.assert_allclose(beats, expected, atol=0.005)


@pytest.mark.parametrize(("old_bpm", "new_bpm"), [(100, 140), (132, 90), (120, 128)])
def test_track_beats_blurred_tempo_change_adds_no_beat(old_bpm, new_bpm):
    expected = 0.3 + np.cumsum([0, *np.repeat([60 / old_bpm, 60 / new_bpm], [48, 63])])
    audible, heights = expected.copy(), np.ones(112)
    audible[47], heights[45:48] = expected[48] - 60 / new_bpm, 0.4
    beats, positions = decode_activations(
        audible, expected[::4], expected[-1] + 0.15, heights=heights
    )
    np.testing.assert_allclose(beats, expected, atol=0.01)
    assert set(np.round(60 / np.diff(beats), 4)) == {old_bpm, new_bpm}
    assert positions.tolist() == [1, 2, 3, 4] * 28


@pytest.mark.parametrize(("hint", "bpm"), [(None, 87), (170, 174), (90, 87), (40, 43.5)])
def test_track_beats_bpm_selects_tempo_octave(hint, bpm):
    audible = 0.3 + np.arange(120) * 60 / 87
    beats, _ = decode_activations(audible, audible[::4], audible[-1] + 0.15, bpm=hint)
    assert 60 / np.diff(beats) == pytest.approx(bpm)


def test_track_beats_pulse_between_downbeats_doubles_tempo():
    expected = 0.3 + np.arange(240) * 60 / 174
    beats, _ = decode_activations(expected[1::2], expected[::4], expected[-1] + 0.15)
    assert mir_eval.beat.f_measure(expected, beats) > 0.98


@pytest.mark.parametrize("beats_per_bar", range(2, 8))
def test_track_beats_beats_per_bar_overrides_activations(beats_per_bar):
    audible = 0.3 + np.arange(120) / 2
    _, positions = decode_activations(audible, audible[::4], 60, beats_per_bar=beats_per_bar)
    assert set(np.diff(np.flatnonzero(positions == 1))) == {beats_per_bar}


@pytest.mark.parametrize(("bpm", "beats_per_bar"), [(90, 4), (120, 3), (140, 5), (100, 2)])
def test_segment_accented_metronome_has_downbeats_on_accents(bpm, beats_per_bar):
    sounds = [synthesize_click(1500, 0.9), *[synthesize_click(1000, 0.5)] * (beats_per_bar - 1)]
    result = msaf_skip.segment(synthesize_percussion(sounds, bpm, 60, first=1), SAMPLE_RATE)
    assert (result.bpm, result.beats_per_bar) == (bpm, beats_per_bar)
    accents = np.arange(beats_per_bar - 1, 60, beats_per_bar) * 60 / bpm
    assert mir_eval.beat.f_measure(accents, result.downbeats) > 0.95


@pytest.mark.parametrize(("beat_count", "first"), [(4, 0), (16, 0), (32, 1)])
def test_segment_drum_loop_has_downbeats_on_kick(beat_count, first):
    noise = np.random.default_rng(0).normal(0, 0.3, 5000) * np.exp(-np.arange(5000) / 700)
    kick = synthesize_click(60, 0.8, 20) + noise * np.exp(-np.arange(5000) / 80)
    samples = synthesize_percussion([kick, noise], 120, beat_count, first)
    result = msaf_skip.segment(samples, SAMPLE_RATE)
    assert result.bpm == 120
    assert result.beats_per_bar == 4
    np.testing.assert_allclose((result.downbeats + first / 2 + 0.5) % 1, 0.5, atol=0.03)
