"""MIDI and Rekordbox XML, read back by parsers that share no code with the writers."""

import io
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import symusic
from pyrekordbox.rbxml import RekordboxXml

from msaf_skip import Segmentation, write_rekordbox

LABELS = ['R&B; a=b #1 <i>"サビ"</i>', "two\n\nlines --> [CHAPTER]\r\x07", "back\\slash\\", "outro"]
SONG = Segmentation(np.array([0, 10.25, 61.5004, 3725.52, 3730]), LABELS, source="/music/a.mp3")


def make_result(beats, positions, duration=40.0):
    times = np.array([0, 8.3, 20, duration])
    return Segmentation(
        times,
        ["intro", "verse", "chorus"],
        source="/music/a.mp3",
        beats=np.array(beats, float),
        beat_positions=np.array(positions, int),
    )


def list_positions(*bars):
    return [position for bar in bars for position in range(1, bar + 1)]


RHYTHMS = {
    "steady": make_result(np.arange(64) / 2, list_positions(*[4] * 16)),
    "a pickup after silence": make_result(
        5.3 + np.arange(42) * 0.47, [3, 4, *list_positions(*[4] * 10)]
    ),
    "an early first beat": make_result(0.06 + np.arange(41) / 2, [4, *list_positions(*[4] * 10)]),
    "a waltz that speeds up": make_result(
        np.cumsum(np.linspace(0.7, 0.4, 60)), list_positions(*[3] * 20)
    ),
    "changing bars": make_result(1 + np.arange(28) * 0.6, list_positions(4, 4, 2, 4, 3, 3, 4, 4)),
    "a tempo change": make_result(
        np.cumsum(np.repeat([0.6, 0.43], [25, 23])), list_positions(*[4] * 12)
    ),
    "bars of seven": make_result(0.4 + np.arange(56) * 0.45, list_positions(*[7] * 8)),
    "a pause": make_result(
        [*np.arange(16) / 2, *(20.2 + np.arange(16) / 2)], list_positions(*[4] * 8)
    ),
}
parametrize_rhythms = pytest.mark.parametrize("result", RHYTHMS.values(), ids=RHYTHMS)


def compute_distances(times, grid):
    return np.abs(np.subtract.outer(times, grid)).min(axis=1)


def read_midi(result):
    """Return the score in seconds, and the times of its beats and bar lines."""
    result.save(stream := io.BytesIO(), "midi")
    score = symusic.Score.from_midi(stream.getvalue())
    # symusic turns the ticks of events into seconds, so the grid goes in as notes.
    lines, end = symusic.Track(), score.markers[-1].time + 500 * score.tpq
    signatures = list(score.time_signatures)
    stops = [*(signature.time for signature in signatures[1:]), end]
    for signature, stop in zip(signatures, stops, strict=True):
        ticks = range(signature.time, stop, score.tpq * 4 // signature.denominator)
        assert stop == end or len(ticks) % signature.numerator == 0
        for count, tick in enumerate(ticks):
            lines.notes.append(symusic.Note(tick, 1, count % signature.numerator + 1, 1))
    score.tracks.append(lines)
    score = score.to("second")
    notes = score.tracks[0].notes.numpy()
    return score, notes["time"], notes["time"][notes["pitch"] == 1]


@parametrize_rhythms
def test_save_midi_aligns_beats_bars_and_markers(result):
    score, beats, bar_lines = read_midi(result)
    # The lead-in bar has a tempo of its own, so a pickup in it may be off the DAW's beats.
    assert compute_distances(result.beats[result.beats >= bar_lines[1]], beats).max() < 1e-3
    on_bar_line = result.beats[compute_distances(result.beats, bar_lines) < 1e-3]
    assert {*on_bar_line} - {result.beats[0]} == {*result.downbeats} - {result.beats[0]}
    assert compute_distances(result.downbeats, bar_lines).max() < 1e-3
    assert [marker.time for marker in score.markers] == pytest.approx(result.times[:-1], abs=1e-3)
    assert all(30 <= tempo.qpm <= 300 for tempo in score.tempos)


def test_save_midi_steady_song_from_zero_has_one_tempo_and_signature():
    score, _, _ = read_midi(RHYTHMS["steady"])
    assert [tempo.qpm for tempo in score.tempos] == [120]
    assert [(event.numerator, event.denominator) for event in score.time_signatures] == [(4, 4)]


@pytest.mark.parametrize("beats", [[], [0.0], [7.0]])
def test_save_midi_without_tempo_keeps_markers(beats):
    result = replace(SONG, beats=np.array(beats), beat_positions=np.ones(len(beats), int))
    score, _, _ = read_midi(result)
    assert [marker.text for marker in score.markers] == LABELS
    assert [marker.time for marker in score.markers] == pytest.approx(SONG.times[:-1], abs=1e-3)


def read_rekordbox(results, directory):
    write_rekordbox(results, directory / "set.xml")
    return RekordboxXml(directory / "set.xml")


@parametrize_rhythms
def test_write_rekordbox_grid_matches_beats(result, tmp_path):
    tempos = read_rekordbox([result], tmp_path).get_track(0).tempos
    times, positions = [], []
    for tempo, following in pairwise([*tempos, None]):
        period, bar = 60 / tempo.Bpm, int(tempo.Metro.split("/")[0])
        stop = following.Inizio if following else result.duration
        steps = np.arange(round((stop - tempo.Inizio) / period))
        times.extend(tempo.Inizio + steps * period)
        positions.extend((steps + tempo.Battito - 1) % bar + 1)
    assert compute_distances(result.beats, times).max() <= 0.021
    nearest = np.abs(np.subtract.outer(result.beats, times)).argmin(axis=1)
    assert np.array(positions)[nearest].tolist() == result.beat_positions.tolist()


def test_write_rekordbox_jittered_beats_give_one_tempo(tmp_path):
    beats = 0.3 + np.arange(512) * 60 / 128 + np.random.default_rng(0).uniform(-0.005, 0.005, 512)
    beats[10:500:7] += 0.025
    track = read_rekordbox(
        [make_result(beats, list_positions(*[4] * 128), 241)], tmp_path
    ).get_track(0)
    assert [(tempo.Bpm, tempo.Metro, tempo.Battito) for tempo in track.tempos] == [(128, "4/4", 1)]
    assert track.AverageBpm == 128


def test_write_rekordbox_batch_has_tags_and_memory_cues(tmp_path):
    tagged = tmp_path / "R&B #1 é.ogg"
    with soundfile.SoundFile(tagged, "w", 8000, 1) as file:
        file.title, file.artist = "A <title>", "Me & you"
        file.write(np.zeros(800))
    library = read_rekordbox([SONG, replace(SONG, source=str(tagged))], tmp_path)
    first, second = library.get_tracks()
    assert (first.Name, second.Name, second.Artist) == ("a", "A <title>", "Me & you")
    assert Path("/", second.Location).samefile(tagged)
    assert library.get_playlist("msaf_skip").get_tracks() == [first.TrackID, second.TrackID]
    assert not first.tempos
    assert [(mark.Name, mark.Type, mark.Start, mark.Num) for mark in first.marks] == [
        (LABELS[0], "cue", 0, -1),
        ("two lines --> [CHAPTER]", "cue", 10.25, -1),
        (LABELS[2], "cue", 61.5, -1),
        ("outro", "cue", 3725.52, -1),
    ]


def list_midi_tempos_and_signatures(result):
    score, _, _ = read_midi(result)
    signatures = [(event.numerator, event.denominator) for event in score.time_signatures]
    return [tempo.qpm for tempo in score.tempos], signatures


@pytest.mark.parametrize("start", [0.03, 0.11, 0.2, 0.35, 0.9, 1.7, 2.5, 7.77])
def test_save_midi_steady_song_has_one_lead_in_bar_near_its_tempo(start):
    result = make_result(start + np.arange(400) * 60 / 95, list_positions(*[4] * 100), 270)
    tempos, signatures = list_midi_tempos_and_signatures(result)
    assert len(tempos) <= 2
    assert (tempos[0], tempos[-1]) == (pytest.approx(95, rel=0.1), pytest.approx(95, abs=1e-3))
    assert len(signatures) <= 2
    assert signatures[-1] == (4, 4)
    assert compute_distances(result.downbeats[1:], read_midi(result)[2]).max() < 1e-3


def test_save_midi_downbeat_just_after_zero_opens_in_the_songs_metre():
    result = make_result(0.03 + np.arange(60) * 60 / 95, list_positions(*[4] * 15))
    assert list_midi_tempos_and_signatures(result)[1] == [(4, 4)]


def test_save_midi_sudden_change_has_two_tempos():
    beats = np.cumsum([0, *np.repeat([0.6, 0.4], [24, 23])])
    tempos, signatures = list_midi_tempos_and_signatures(
        make_result(beats, list_positions(*[4] * 12))
    )
    assert (tempos, signatures) == (pytest.approx([100, 150]), [(4, 4)])


@pytest.mark.parametrize(
    ("omitted", "bars"),
    [
        pytest.param(range(17, 19), [4] * 16, id="a rest under two seconds"),
        pytest.param(range(17, 20), [3] * 20, id="a rest over a downbeat"),
        pytest.param(range(20, 41), [4] * 16, id="a long rest"),
        pytest.param([], [4] * 14 + [6], id="a long last bar"),
    ],
)
def test_exports_steady_song_with_irregular_beats_have_one_tempo_and_metre(omitted, bars, tmp_path):
    positions = np.array(list_positions(*bars))
    is_kept = ~np.isin(np.arange(len(positions)), omitted)
    result = make_result(np.flatnonzero(is_kept) * 60 / 140, positions[is_kept])
    tempos = read_rekordbox([result], tmp_path).get_track(0).tempos
    assert [(tempo.Bpm, tempo.Metro) for tempo in tempos] == [(140, f"{bars[0]}/4")]
    assert list_midi_tempos_and_signatures(result) == (
        pytest.approx([140], abs=1e-3),
        [(bars[0], 4)],
    )


def test_write_rekordbox_clipped_first_beat_keeps_exact_tempos(tmp_path):
    beats = np.cumsum([-0.01, *np.repeat([0.6, 0.4], [24, 23])]).clip(0.002)
    track = read_rekordbox([make_result(beats, list_positions(*[4] * 12))], tmp_path).get_track(0)
    assert [tempo.Bpm for tempo in track.tempos] == [100, 150]


def test_write_rekordbox_long_song_between_two_decimals_has_one_tempo(tmp_path):
    result = make_result(np.arange(1200) * 60 / 120.0049, list_positions(*[4] * 300), 600)
    assert len(read_rekordbox([result], tmp_path).get_track(0).tempos) == 1


@pytest.mark.parametrize(
    ("suffix", "codec", "delay_samples"),
    [(".wav", "pcm_s16le", 0), (".mp3", "libmp3lame", 1105), (".m4a", "aac", 1024)],
)
def test_write_rekordbox_adds_encoder_delay(suffix, codec, delay_samples, tmp_path, caplog):
    audio = tmp_path / f"song{suffix}"
    with av.open(str(audio), "w") as container:
        stream = container.add_stream(codec, 44100, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 44100), np.int16), layout="mono")
        frame.sample_rate, frame.pts = 44100, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    track = read_rekordbox([replace(RHYTHMS["steady"], source=str(audio))], tmp_path).get_track(0)
    times = [track.tempos[0].Inizio, track.marks[1].Start]
    assert times == pytest.approx(np.array([0, 8.3]) + delay_samples / 44100, abs=6e-4)
    assert not caplog.records


def test_write_rekordbox_keeps_ten_strongest_cues_and_warns(tmp_path, caplog):
    labels = ["intro", *["verse", "chorus"] * 5, "chorus", "silence"]
    confidences = [0.9, 0.9, 0.2, *[0.9] * 7, 0.99, 1]
    result = Segmentation(np.arange(14) * 10, labels, None, confidences, source="/music/a.mp3")
    marks = read_rekordbox([result], tmp_path).get_track(0).marks
    assert [mark.Start for mark in marks] == [0, 10, 20, 40, 50, 60, 70, 80, 90, 100]
    assert "a.mp3: Rekordbox keeps 10 memory cues" in caplog.text


def test_write_rekordbox_unsupported_audio_format_warns(tmp_path, caplog):
    read_rekordbox([SONG, replace(SONG, source="/music/b.opus")], tmp_path)
    (message,) = caplog.messages
    assert message.startswith("b.opus: Rekordbox cannot load")
