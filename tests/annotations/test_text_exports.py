"""Chapter formats, read back by parsers that share no code with the writers."""

import codecs
import io
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pylibcue
import pytest

from msaf_skip import MsafSkipError, Segmentation

LABELS = ['R&B; a=b #1 <i>"サビ"</i>', "two\n\nlines --> [CHAPTER]\r\x07", "back\\slash\\", "outro"]
SONG = Segmentation(np.array([0, 10.25, 61.5004, 3725.52, 3730]), LABELS, source="/music/a.mp3")


def test_save_chapters_parses_in_ffmpeg(tmp_path):
    SONG.save(tmp_path / "a.txt", "chapters")
    with av.open(str(tmp_path / "a.txt")) as container:
        chapters = container.chapters()
    titles = [chapter["metadata"]["title"] for chapter in chapters]
    assert titles == [*LABELS[:2], "back\\slash\\ ", "outro"]
    times = [
        [float(chapter[key] * chapter["time_base"]) for key in ("start", "end")]
        for chapter in chapters
    ]
    np.testing.assert_allclose(times, SONG.intervals, atol=5e-4)


def test_save_webvtt_parses_in_ffmpeg(tmp_path):
    SONG.save(tmp_path / "a.vtt")
    with av.open(str(tmp_path / "a.vtt")) as container:
        cues = [packet for packet in container.demux() if packet.size]
    times = [[cue.pts / 1000, (cue.pts + cue.duration) / 1000] for cue in cues]
    np.testing.assert_allclose(times, SONG.intervals, atol=5e-4)
    assert [bytes(cue).decode() for cue in cues] == [
        'R&amp;B; a=b #1 &lt;i&gt;"サビ"&lt;/i&gt;',
        "two lines --&gt; [CHAPTER]",
        *LABELS[2:],
    ]


def test_save_cue_sheet_parses_in_libcue(tmp_path):
    SONG.save(tmp_path / "a.cue")
    tracks = list(pylibcue.parse_file(tmp_path / "a.cue"))
    assert [track.start for track in tracks] == [(0, 0, 0), (0, 10, 19), (1, 1, 38), (62, 5, 39)]
    assert [track.cdtext.title for track in tracks] == [
        "R&B; a=b #1 <i>'サビ'</i>",
        "two lines --> [CHAPTER]",
        "back\\slash\\ ",
        "outro",
    ]
    assert 'FILE "a.mp3" MP3' in SONG.to_text("cue")


def test_save_cue_sheet_in_other_directory_has_relative_audio_path(song_file, tmp_path):
    for sheet in (song_file.with_suffix(".cue"), tmp_path / "new" / "deeper" / "a.cue"):
        SONG.save(sheet, audio=song_file)
        path = Path(pylibcue.parse_file(sheet)[0].filename)
        assert not path.is_absolute()
        assert (sheet.parent / path).samefile(song_file)


@pytest.mark.parametrize(
    ("result", "format", "cause"),
    [
        (replace(SONG, source=None), "cue", "pass audio="),
        (replace(SONG, source='12" mix.wav'), "cue", "cannot name a file with a quote"),
        (Segmentation(np.arange(101.0), ["a"] * 100, source="a.wav"), "cue", "at most 99 tracks"),
        (replace(SONG, source="a.skips.csv"), "rekordbox", "not an audio file"),
        (replace(SONG, source="elsewhere.mp3"), "rekordbox", "file not found"),
    ],
)
def test_to_text_unrepresentable_result_raises(result, format, cause):
    with pytest.raises(MsafSkipError, match=cause):
        result.to_text(format)


@pytest.mark.parametrize(
    ("source", "label", "has_mark"),
    [
        ("Café.wav", "a", True),
        ("a.wav", "サビ", True),
        ("a.wav", "a", False),
        ("\udce9.wav", "a", False),
    ],
)
def test_save_cue_sheet_has_byte_order_mark_only_for_non_ascii_utf8(source, label, has_mark):
    Segmentation([0, 9], [label], source=source).save(stream := io.BytesIO(), "cue")
    assert stream.getvalue().startswith(codecs.BOM_UTF8) == has_mark
