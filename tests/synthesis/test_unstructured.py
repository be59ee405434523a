"""Takes that teach voice activity, speech and beats, and augmented real songs."""

import numpy as np
import pytest
from conftest import SAMPLE_RATE, SECTION_LABELS

from msaf_skip import MsafSkipError
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.annotations.word_files import read_word_intervals
from msaf_skip.audio.decode import load_samples
from msaf_skip.datasets.layout import list_tracks
from msaf_skip.synthesis import unstructured
from msaf_skip.synthesis.corpus import build_corpus
from msaf_skip.synthesis.mixing import render_score
from msaf_skip.synthesis.score import Part, Score
from msaf_skip.synthesis.sources import list_song_sources


def make_part(role, *intervals):
    return Part(role, None, np.array([[start, end - start, 60, 1, 0] for start, end in intervals]))


def test_spoken_bridges_pauses_and_excludes_talk_over_music():
    parts = [make_part("talk", (0, 3), (4, 8), (20, 24)), make_part("pitched", (18, 30))]
    score = Score(parts, unstructured.make_unannotated_levels(30))
    assert score.spoken == [[0, 8]]
    assert score.sung == [[0, 3], [4, 8], [20, 24]]


def test_crop_shortens_notes_that_cross_its_edges():
    score = Score([make_part("voice", (2, 12), (25, 40))], unstructured.make_unannotated_levels(50))
    assert score.crop(10, 30).sung == [[0, 2], [15, 20]]


@pytest.mark.parametrize("seed", range(3))
def test_generate_click_track_sounds_on_its_beats(seed):
    rng = np.random.default_rng(seed)
    score = unstructured.generate_click_track(rng)
    levels = np.abs(render_score(score, [], rng, reverb=0))
    beat_samples = (score.beats[1:, 0] * SAMPLE_RATE).astype(int)
    on_beat, before_beat = (
        np.median([levels[sample + offset :][:200].max() for sample in beat_samples])
        for offset in (0, -1000)
    )
    assert on_beat > 10 * before_beat


@pytest.mark.parametrize("seed", range(3))
def test_generate_drum_track_has_only_drums_and_starts_on_downbeat(seed):
    score = unstructured.generate_drum_track(np.random.default_rng(seed))
    assert {part.role for part in score.parts} == {"drums"}
    assert score.beats[score.beats[:, 1] == 1][0, 0] <= 1


def test_build_corpus_scales_words_and_sections_with_real_song(dataset, tmp_path):
    (dataset / "words").mkdir()
    (dataset / "words/one.csv").write_text("word_start,word_end\n10,15\n15.1,20\n")
    with pytest.raises(MsafSkipError, match=r"no words/<id>\.csv for two"):
        list_song_sources(dataset)
    for path in dataset.glob("*/two.*"):
        path.unlink()
    build_corpus(list_song_sources(dataset), tmp_path / "corpus", [], n_jobs=1)

    takes = list_tracks(tmp_path / "corpus/songs")
    durations = set()
    for take in takes:
        sections = read_references(take.reference)["structural"]
        assert sections.labels == SECTION_LABELS
        words = read_word_intervals(take.words)
        assert [words.min(), words.max()] == pytest.approx(sections.times[1:3], abs=0.01)
        assert len(load_samples(take.audio)) / SAMPLE_RATE == pytest.approx(
            sections.duration, abs=0.01
        )
        durations.add(round(sections.duration, 1))
    assert 40 in durations and len(durations) > 8
    assert len(list_tracks(tmp_path / "corpus/clips")) == 2 * len(takes)
