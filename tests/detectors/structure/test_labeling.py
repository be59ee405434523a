"""The labels and letters of the shipped `structure-nn`, on generated songs."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import msaf_skip
from msaf_skip.audio.decode import SAMPLE_RATE
from msaf_skip.audio.spectra import CHROMA_RATE, Spectra
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.structure import inference
from msaf_skip.detectors.structure.labeling import _cluster_sections, _compute_section_similarity
from msaf_skip.metrics import compute_inner_f
from msaf_skip.segmentation import SUNG
from msaf_skip.synthesis.arrange import arrange_chart
from msaf_skip.synthesis.compose import compose_chart
from msaf_skip.synthesis.mixing import render_score


def run_detector(spectra):
    return detect(Song.from_spectra(spectra), "structure-nn", DetectorOptions())


def test_assign_labels_gives_one_sung_label_per_letter(songs):
    for _, spectra, _ in songs:
        result = run_detector(spectra)
        pairs = {
            pair for pair in zip(result.letters, result.labels, strict=True) if pair[1] in SUNG
        }
        assert len(pairs) == len({letter for letter, _ in pairs})
        assert len(result.label_confidences) == len(result.labels)
        assert ((result.label_confidences > 1 / 8) & (result.label_confidences <= 1)).all()


def test_cluster_sections_separates_different_sung_labels():
    intro, verse, _, chorus = range(4)
    groups = _cluster_sections(
        np.full((4, 4), 0.99), np.ones((4, 4)), np.array([verse, chorus, verse, intro])
    )
    assert groups[0] == groups[2] != groups[1]
    assert len(set(groups)) == 2


def test_cluster_sections_links_across_windows():
    spans = np.array([[0, 10], [10, 20], [20, 30], [30, 40], [40, 50]])
    first_and_last_alike = np.array([[1, 0, 1], [0, 1, 0], [1, 0, 1]])
    windows = [
        inference.BarSimilarity(offset + 10 * np.arange(4), first_and_last_alike)
        for offset in (0, 20)
    ]
    groups = _cluster_sections(*_compute_section_similarity(windows, spans), np.zeros(5, int))
    assert groups[0] == groups[2] == groups[4]
    assert len(set(groups)) == 3


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 5, 6])
def test_segment_without_singers_gives_no_sung_label(seed):
    rng = np.random.default_rng(seed)
    score = arrange_chart(compose_chart(rng, 110), rng)
    assert score.sung
    backing = replace(score, parts=[part for part in score.parts if not part.is_vocal])
    takes = (render_score(version, [], np.random.default_rng(0)) for version in (score, backing))
    with_singers, without = (msaf_skip.segment(take, SAMPLE_RATE).labels for take in takes)
    assert SUNG & set(with_singers)
    assert len(without) > 1
    assert not SUNG & set(without)


@pytest.mark.parametrize("kind", ["tone", "noise"])
def test_segment_of_steady_sound_is_instrumental_without_beats(kind):
    sample_indices = np.arange(30 * SAMPLE_RATE)
    samples = (
        np.sin(sample_indices / 8)
        if kind == "tone"
        else np.random.default_rng(0).normal(size=len(sample_indices))
    )
    result = msaf_skip.segment(samples, SAMPLE_RATE)
    assert (result.labels, result.bpm) == (["instrumental"], None)


def test_detect_agrees_when_piece_exceeds_one_window(songs, monkeypatch):
    spectra = songs[0][1]
    whole = run_detector(spectra)
    monkeypatch.setattr(inference, "_WINDOW_FRAMES", len(spectra.chroma) - round(2 * CHROMA_RATE))
    monkeypatch.setattr(inference, "_OVERLAP_FRAMES", round(20 * CHROMA_RATE))
    assert len(list(inference._split_windows(spectra))) == 2
    assert compute_inner_f(whole.times, run_detector(spectra).times, 0.1) > 0.85


def test_detect_on_chroma_gives_no_beats(songs):
    spectra = songs[0][1]
    assert run_detector(spectra).bpm
    assert run_detector(Spectra(None, spectra.chroma, spectra.duration)).bpm is None


def test_segment_of_click_track_has_no_silence():
    sample_indices = np.arange(60 * SAMPLE_RATE)
    clicks = 0.8 * np.sin(sample_indices * 0.285) * (sample_indices % 11025 < 660)
    assert "silence" not in msaf_skip.segment(clicks, SAMPLE_RATE).labels


def test_label_sections_gives_silence_to_gap_but_not_to_sparse_notes(song_samples):
    sparse = song_samples[: 10 * SAMPLE_RATE] * (np.arange(10 * SAMPLE_RATE) % 44100 < 4000)
    gap = np.zeros(6 * SAMPLE_RATE)
    samples = np.concatenate((song_samples, sparse, song_samples, gap, song_samples))
    labels = msaf_skip.segment(samples, SAMPLE_RATE, boundaries=[40, 50, 90, 96]).labels
    assert [label == "silence" for label in labels] == [False, False, False, True, False]


def test_segment_of_speech_is_one_speech_section(tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    words = "the committee met on Tuesday to discuss its budget and promised a report by spring"
    rng = np.random.default_rng(0)
    text = ". ".join(" ".join(rng.choice(words.split(), length)) for length in range(5, 20))
    subprocess.run(["espeak-ng", "-w", tmp_path / "talk.wav", text], check=True)
    result = msaf_skip.segment(tmp_path / "talk.wav")
    assert (result.labels, result.bpm) == (["speech"], None)


def test_segment_of_mid_song_clip_has_no_intro_and_lower_confidence(songs):
    clip_labels, confidence_changes = [], []
    for samples, spectra, _ in songs:
        clip = msaf_skip.segment(samples[45 * SAMPLE_RATE : 75 * SAMPLE_RATE], SAMPLE_RATE)
        clip_labels += clip.labels
        whole = run_detector(spectra)
        confidence_changes.append(clip.label_confidences.mean() - whole.label_confidences.mean())
    assert not {"intro", "outro"} & set(clip_labels)
    assert np.mean(confidence_changes) < -0.15
