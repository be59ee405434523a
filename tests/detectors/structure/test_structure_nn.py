"""The shipped default, on generated songs that it never trained on."""

import av
import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly
from scipy.special import logit

import msaf_skip
from msaf_skip.audio.decode import SAMPLE_RATE
from msaf_skip.audio.spectra import CHROMA_RATE, Spectra
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.detectors.run import detect, label_sections
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.structure import self_similarity
from msaf_skip.metrics import compute_inner_f
from msaf_skip.segmentation import FUNCTIONS, Segmentation
from msaf_skip.skips.histogram import SkipProfile
from msaf_skip.skips.simulate import STRONG_HEIGHT, Settings, simulate_profile

AUDIO_IDS = [id for id, detector in DETECTORS.items() if detector.needs == ("audio",)]


def run_detector(spectra, algorithm="structure-nn", profile=None, **options):
    return detect(
        Song.from_spectra(spectra, skip_profile=profile), algorithm, DetectorOptions(**options)
    )


def sample_labels(sections, names):
    times = np.arange(0, sections.duration - 1, 0.5)
    return np.array(names)[np.searchsorted(sections.times[1:-1], times)]


def test_segment_defaults_to_structure_nn_with_confidences(songs):
    samples = songs[0][0]
    result = msaf_skip.segment(samples, SAMPLE_RATE)
    assert result.algorithm == "structure-nn"
    assert (result.times[0], result.times[-1]) == (0, len(samples) / SAMPLE_RATE)
    assert set(result.labels) <= set(FUNCTIONS)
    assert len(result.confidences) == len(result.times) - 2 == len(result.letters) - 1
    assert len(result.curve.values) == pytest.approx(result.duration * CHROMA_RATE, abs=2)
    np.testing.assert_array_equal(result.times, msaf_skip.segment(samples, SAMPLE_RATE).times)


@pytest.mark.parametrize(("level", "min_score"), [("structural", 0.7), ("extended", 0.6)])
def test_detect_finds_both_levels_within_half_second(songs, level, min_score):
    scores = []
    for _, spectra, levels in songs:
        result = run_detector(spectra, hier=True)
        assert set(result.times) <= set(result.extended.times)
        estimate = result if level == "structural" else result.extended
        scores.append(compute_inner_f(levels[level].times, estimate.times, 0.5))
    assert np.mean(scores) > min_score


def test_detect_on_chroma_finds_boundaries(songs):
    scores = [
        compute_inner_f(
            levels["structural"].times, run_detector(Spectra(None, s.chroma, s.duration)).times, 3
        )
        for _, s, levels in songs
    ]
    assert np.mean(scores) > 0.5


def test_label_sections_gives_labels_and_letters_for_given_times(songs):
    label_accuracies, letter_agreements = [], []
    for _, spectra, levels in songs:
        reference = levels["structural"]
        estimate = label_sections(
            Song.from_spectra(spectra), reference.times, "structure-nn", DetectorOptions()
        )
        np.testing.assert_array_equal(estimate.times, reference.times)
        label_accuracies.append(
            np.mean(
                sample_labels(reference, estimate.labels)
                == sample_labels(reference, reference.labels)
            )
        )
        estimated_letters, reference_letters = (
            sample_labels(reference, sections.letters) for sections in (estimate, reference)
        )
        letter_agreements.append(
            np.mean(
                (estimated_letters[:, None] == estimated_letters)
                == (reference_letters[:, None] == reference_letters)
            )
        )
    assert np.mean(label_accuracies) > 0.65
    assert np.mean(letter_agreements) > 0.8


@pytest.mark.parametrize("count", [1, 2, 5, 14])
def test_detect_returns_n_segments(songs, count):
    assert len(run_detector(songs[0][1], n_segments=count).labels) == count


@pytest.mark.parametrize("options", [{}, {"n_segments": 100}, {"hier": True}])
def test_detect_respects_min_duration(songs, options):
    result = run_detector(songs[0][1], min_duration=25, **options)
    assert len(result.labels) > 2
    assert np.diff(result.times).min() >= 25
    assert np.diff((result.extended or result).times).min() >= 25


def test_detect_with_higher_sensitivity_adds_boundaries(songs):
    few, default, many = (
        sum(len(run_detector(spectra, sensitivity=value).labels) for _, spectra, _ in songs)
        for value in (0, 0.5, 1)
    )
    assert few < default < many


def write_aac(path, samples):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", SAMPLE_RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux(stream.encode(frame) + stream.encode(None))


def test_segment_is_robust_to_gain_rate_channels_and_codec(songs, tmp_path):
    samples, spectra, _ = songs[1]
    stereo = np.outer(resample_poly(samples, 2, 1), [0.05, 0.02])
    soundfile.write(tmp_path / "song.mp3", samples, SAMPLE_RATE)
    write_aac(tmp_path / "song.m4a", samples)
    default = run_detector(spectra).times
    for source in ((stereo, 44100), (tmp_path / "song.mp3",), (tmp_path / "song.m4a",)):
        assert compute_inner_f(default, msaf_skip.segment(*source).times, 0.25) > 0.85


def test_detect_on_long_recording_finds_boundaries_of_its_songs(songs):
    parts = songs * 2
    mel = np.concatenate([spectra.mel[: len(spectra.mel) // 2 * 2] for _, spectra, _ in parts])
    chromas = [spectra.chroma[: len(spectra.mel) // 2] for _, spectra, _ in parts]
    starts = np.cumsum([0, *map(len, chromas)]) / CHROMA_RATE
    reference = [
        start + part[2]["structural"].times[:-1] for start, part in zip(starts, parts, strict=False)
    ]
    assert starts[-1] > 1200
    estimate = run_detector(Spectra(mel, np.concatenate(chromas), starts[-1]))
    assert (
        compute_inner_f(np.append(np.concatenate(reference), starts[-1]), estimate.times, 3) > 0.65
    )


@pytest.mark.parametrize("algorithm", AUDIO_IDS)
@pytest.mark.parametrize("kind", ["silence", "tone", "noise", "short", "one sample"])
def test_segment_of_featureless_audio_is_one_section(algorithm, kind, song_samples):
    times = np.arange(40 * SAMPLE_RATE) / SAMPLE_RATE
    samples = {
        "silence": 0 * times,
        "tone": np.sin(2 * np.pi * 440 * times),
        "noise": np.random.default_rng(0).normal(size=len(times)),
        "short": song_samples[8 * SAMPLE_RATE : 12 * SAMPLE_RATE],
        "one sample": np.ones(1),
    }[kind]
    result = msaf_skip.segment(samples, SAMPLE_RATE, algorithm=algorithm)
    assert result.times.tolist() == [0, len(samples) / SAMPLE_RATE]
    if (kind, algorithm) == ("silence", "structure-nn"):
        assert result.labels == ["silence"]


@pytest.mark.parametrize("bar", [16, 21, 27])
def test_estimate_bar_lengths_finds_loop_length(bar):
    loop = np.random.default_rng(0).normal(size=(bar, 8))
    lengths, _ = self_similarity.estimate_bar_lengths(
        self_similarity.normalize_features(np.tile(loop, (40, 1)))
    )
    np.testing.assert_allclose(lengths, bar, atol=0.15)


@pytest.mark.parametrize("delay", [2.0, 3.5, 5.0])
def test_fusion_reweights_boundaries_and_keeps_audio_timing(songs, delay):
    shifts, distances = [], []
    for _, spectra, _ in songs:
        audio_result = run_detector(spectra, hier=True)
        peaks = np.rint(audio_result.extended.times[1:-1] * CHROMA_RATE).astype(int)
        chosen = Segmentation.from_boundaries(peaks[::2] / CHROMA_RATE, spectra.duration)
        settings = Settings((1e6, 1e6), height=STRONG_HEIGHT, delay=(delay, delay), missed=(0, 0))
        profile = simulate_profile({"structural": chosen}, np.random.default_rng(0), settings)
        fused = run_detector(spectra, "structure-skip-nn", profile)
        shift = logit(fused.curve.values[peaks]) - logit(audio_result.curve.values[peaks])
        shifts.append([shift[::2].mean(), shift[1::2].mean()])
        distances.extend(np.abs(fused.times[1:-1, None] - audio_result.extended.times).min(axis=1))
    assert max(distances) < 0.5
    assert np.mean(np.array(distances) < 0.05) > 0.9
    with_skips, without = np.mean(shifts, axis=0)
    assert with_skips > 0.3 > -0.3 > without


@pytest.mark.parametrize("streams", [0, 30])
def test_fusion_with_few_streams_equals_audio_alone(songs, streams):
    _, spectra, levels = songs[0]
    profile = SkipProfile(np.zeros(int(spectra.duration * 10)))
    if streams:
        profile = simulate_profile(levels, np.random.default_rng(0), Settings((streams, streams)))
    fused = run_detector(spectra, "structure-skip-nn", profile)
    assert compute_inner_f(run_detector(spectra).times, fused.times, 0.1) > 0.9


def test_fusion_with_unrelated_profile_stays_near_audio_alone(songs):
    scores = []
    for seed, (_, spectra, _) in enumerate(songs):
        other = Segmentation.from_boundaries(np.arange(7, spectra.duration, 13.3), spectra.duration)
        rng, many = np.random.default_rng(seed), Settings((1e6, 1e6), height=STRONG_HEIGHT)
        fused = run_detector(
            spectra, "structure-skip-nn", simulate_profile({"structural": other}, rng, many)
        )
        scores.append(compute_inner_f(run_detector(spectra).times, fused.times, 0.5))
    assert np.mean(scores) > 0.85
