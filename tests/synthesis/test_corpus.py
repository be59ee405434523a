"""The songs that the shipped weights learn from."""

import shutil
from pathlib import Path

import mido
import numpy as np
import pytest

from msaf_skip import MsafSkipError
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.annotations.reader import read_sections
from msaf_skip.audio.decode import SAMPLE_RATE, load_samples
from msaf_skip.datasets.layout import list_tracks
from msaf_skip.datasets.parsers import read_billboard
from msaf_skip.synthesis.arrange import arrange_chart
from msaf_skip.synthesis.compose import compose_chart, convert_billboard_chart
from msaf_skip.synthesis.corpus import build_corpus
from msaf_skip.synthesis.midi import randomize_performance, read_midi
from msaf_skip.synthesis.mixing import render_score
from msaf_skip.synthesis.score import START
from msaf_skip.synthesis.sources import (
    list_chart_sources,
    list_composed_sources,
    list_midi_sources,
)

SOUNDFONT = Path("/usr/share/sounds/sf2/TimGM6mb.sf2")
CHART = """# metre: 4/4

0.0\tsilence
1.0\tA, verse, | C:maj | A:min | F:maj | G:7 |
9.0\t| C:maj | G:maj | x2
17.0\tB, chorus, | F:maj G:maj | (2/4) C:maj |
20.0\tend
"""


def write_song(directory, name):
    """Write 24 s at 120 BPM: drums throughout, and a melody until the bridge at 16 s."""
    directory.mkdir(parents=True, exist_ok=True)
    tracks = []
    for title, channel, pitch, n_beats in (("MELODY", 0, 64, 32), ("drums", 9, 38, 48)):
        tracks.append(mido.MidiTrack([mido.MetaMessage("track_name", name=title)]))
        for _ in range(n_beats):
            tracks[-1].append(mido.Message("note_on", channel=channel, note=pitch))
            tracks[-1].append(mido.Message("note_off", channel=channel, note=pitch, time=480))
    mido.MidiFile(tracks=tracks).save(directory / f"{name}.mid")
    (directory / f"{name}.lab").write_text("0\t8\tverse\n8\t16\tchorus\n16\t24\tbridge A\n")
    return directory / f"{name}.mid"


@pytest.mark.parametrize("seed", range(3))
def test_render_score_is_deterministic_with_boundaries_on_downbeats(seed):
    def render_take():
        rng = np.random.default_rng(seed)
        score = arrange_chart(compose_chart(rng, 40), rng)
        return score, render_score(score, [], rng)

    score, samples = render_take()
    structural, extended = (level.times[1:-1] for level in score.levels.values())
    assert set(structural) <= set(extended) <= set(score.beats[score.beats[:, 1] == 1, 0])
    assert len(samples) == int(score.duration * SAMPLE_RATE)
    assert 0.02 < samples.std() < 0.9
    np.testing.assert_array_equal(render_take()[1], samples)


def test_randomize_performance_scales_labels_and_relabels_unsung_sections(tmp_path):
    path = write_song(tmp_path, "song")
    score = randomize_performance(
        read_midi(path), read_sections(tmp_path / "song.lab"), np.random.default_rng(0)
    )
    sections = score.levels["structural"]
    drums = next(part for part in score.parts if part.role == "drums")
    assert abs(sections.duration - 24) > 0.2
    np.testing.assert_allclose(drums.notes[[16, 32], START], sections.times[1:-1], atol=0.04)
    assert sections.labels == ["verse", "chorus", "instrumental"]


def test_convert_billboard_chart_keeps_form_repeats_and_odd_bars(tmp_path):
    (tmp_path / "1.txt").write_text(CHART)
    chart = convert_billboard_chart(read_billboard(tmp_path / "1.txt"), np.random.default_rng(0))
    verse, chorus = chart.sections
    assert (verse.function, verse.n_bars, verse.phrase_starts) == ("verse", 8, [4])
    assert (chorus.function, chorus.bars) == ("chorus", [32, 36, 38])
    roots = [(chord[0] - chart.chords[0][0]) % 12 for chord in chart.chords[:16:4]]
    assert roots == [0, 9, 5, 7]


def test_list_chart_sources_excludes_test_split(tmp_path):
    (tmp_path / "salami_chords").mkdir()
    for name in ("0001", "0002"):
        (tmp_path / "salami_chords" / f"{name}.txt").write_text(CHART)
    (tmp_path / "splits.csv").write_text("ID;Split\n0001;Test\n\n0002;train\n")
    assert [source.id for source in list_chart_sources(tmp_path)] == ["billboard-0002"]


def test_list_midi_sources_never_trains_on_held_out_songs(tmp_path):
    for name in ("free", "kept_1", "kept_2"):
        write_song(tmp_path, name)
    (tmp_path / "splits.csv").write_text("id,split\nfree,train\nkept_1,train\nkept_2,test\n")
    assert [source.split for source in list_midi_sources(tmp_path, ["kept*"])] == [
        "train",
        "valid",
        "test",
    ]


def test_list_midi_sources_rejects_unknown_split(tmp_path):
    write_song(tmp_path, "song")
    (tmp_path / "splits.csv").write_text("id,split\nsong,dev\n")
    with pytest.raises(MsafSkipError, match=r"splits\.csv.*'dev'"):
        list_midi_sources(tmp_path)


@pytest.mark.skipif(
    not (shutil.which("fluidsynth") and SOUNDFONT.exists()), reason="needs fluidsynth and TimGM6mb"
)
def test_build_corpus_puts_all_takes_of_song_in_one_dataset(tmp_path):
    for name in ("first", "second"):
        write_song(tmp_path / "midi", name)
    (tmp_path / "midi" / "splits.csv").write_text("id,split\nfirst,train\nsecond,test\n")
    sources = list_midi_sources(tmp_path / "midi")
    build_corpus(sources + list_composed_sources(0), tmp_path / "corpus", [SOUNDFONT], n_jobs=1)
    takes = list_tracks(tmp_path / "corpus" / sources[0].role)
    assert [track.id for track in takes] == [f"first@{number}" for number in range(5)]
    (test_track,) = list_tracks(tmp_path / "corpus" / "test")
    for track in (takes[0], test_track):
        duration = read_references(track.reference)["structural"].duration
        assert len(load_samples(track.audio)) / SAMPLE_RATE == pytest.approx(duration, abs=0.01)
