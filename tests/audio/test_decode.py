"""Decoding of files and arrays."""

import io
import os
import struct
import threading
import wave
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import pytest
import soundfile

from msaf_skip import MsafSkipError, cut, segment
from msaf_skip.annotations.writer import FORMATS
from msaf_skip.audio import limits
from msaf_skip.audio.decode import (
    SAMPLE_RATE,
    convert_array_blocks,
    decode_mono_blocks,
    decode_source_blocks,
    load_samples,
)

THREADS = Path("/proc/self/task")
CODECS = {
    "wav": "pcm_s16le",
    "flac": "flac",
    "mp3": "libmp3lame",
    "opus": "libopus",
    "m4a": "aac",
    "aiff": "pcm_s16be",
    "mkv": "flac",
}


def make_tone(seconds, rate, frequency=440):
    return (0.5 * np.sin(2 * np.pi * frequency * np.arange(seconds * rate) / rate)).astype(
        np.float32
    )


def write_audio(path, samples, rate, layout="mono", video_seconds=0, starts=(0,), title=""):
    """Write a file in which the samples start at each of `starts`, in seconds."""
    with av.open(str(path), "w") as container:
        container.metadata["title"] = title
        stream = container.add_stream(CODECS[path.suffix[1:].lower()], rate, layout=layout)
        if video_seconds:
            video = container.add_stream("mpeg4", 1, width=16, height=16)
            for _ in range(video_seconds):
                container.mux(video.encode(av.VideoFrame(16, 16, "yuv420p")))
            container.mux(video.encode(None))
        for start in starts:
            container.mux(stream.encode(make_frame(samples, rate, layout, start)))
        container.mux(stream.encode(None))
    return path


def make_frame(samples, rate, layout="mono", start=0):
    channels = np.tile(samples, (av.AudioLayout(layout).nb_channels, 1))
    frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
    frame.sample_rate, frame.pts = rate, round(start * rate)
    return frame


def find_sound_edges(samples):
    """Return the times at which the sound starts and stops."""
    loud = np.abs(samples[: len(samples) // 147 * 147]).reshape(-1, 147).max(axis=1) > 0.1
    return np.flatnonzero(np.diff(loud, prepend=False, append=False)) * 147 / SAMPLE_RATE


def assert_is_tone(samples, seconds):
    assert len(samples) / SAMPLE_RATE == pytest.approx(seconds, abs=0.1)
    pitch = np.abs(np.fft.rfft(samples)).argmax() * SAMPLE_RATE / len(samples)
    assert pitch == pytest.approx(440, abs=1)


@pytest.mark.parametrize("suffix", CODECS)
def test_load_samples_each_format_decodes_from_path_and_bytes(tmp_path, suffix, caplog):
    path = write_audio(tmp_path / f"歌 [live].v2.{suffix.upper()}", make_tone(8, 48000), 48000)
    assert_is_tone(load_samples(path), 8)
    assert segment(path.read_bytes(), algorithm="baseline").duration == pytest.approx(8, abs=0.1)
    assert not caplog.records


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "aiff", "mkv"])
def test_load_samples_truncated_file_warns(tmp_path, suffix, caplog):
    path = write_audio(tmp_path / f"song.{suffix}", make_tone(8, 48000), 48000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert len(load_samples(path)) / SAMPLE_RATE == pytest.approx(4, abs=0.4)
    (warning,) = caplog.messages
    assert "song." in warning
    assert "of the 8.0 s" in warning


@pytest.mark.parametrize("suffix", ["mp3", "opus", "m4a"])
def test_load_samples_encoder_delay_is_removed(tmp_path, suffix):
    samples = np.concatenate((np.zeros(48000, np.float32), make_tone(1, 48000)))
    decoded = load_samples(write_audio(tmp_path / f"song.{suffix}", samples, 48000))
    assert np.argmax(np.abs(decoded) > 0.1) / SAMPLE_RATE == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize(
    ("video_seconds", "starts", "expected"),
    [(9, [5], [5, 7]), (9, [0, 5], [0, 2, 5, 7]), (0, [30], [0, 2]), (0, [50_000], [0, 2])],
)
def test_load_samples_late_start_and_gaps_become_silence(
    tmp_path, caplog, video_seconds, starts, expected
):
    path = write_audio(
        tmp_path / "a.mkv", make_tone(2, 46080), 46080, "mono", video_seconds, starts
    )
    assert find_sound_edges(load_samples(path)) == pytest.approx(expected, abs=0.02)
    assert not caplog.records


def test_load_samples_several_streams_selects_default(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        other, default = (container.add_stream("flac", 8000, layout="mono") for _ in range(2))
        default.disposition = av.stream.Disposition.default.value
        for stream, frequency in ((other, 300), (default, 440)):
            container.mux(
                stream.encode(make_frame(make_tone(2, 8000, frequency), 8000)) + stream.encode(None)
            )
    assert_is_tone(load_samples(tmp_path / "a.mkv"), 2)


def test_load_samples_corrupt_mp3_keeps_timing(tmp_path):
    samples = np.concatenate((np.zeros(6 * 44100, np.float32), make_tone(2, 44100)))
    content = bytearray(write_audio(tmp_path / "a.mp3", samples, 44100).read_bytes())
    quarter = len(content) // 4
    content[quarter : 2 * quarter] = bytes(quarter)
    (tmp_path / "a.mp3").write_bytes(content)
    assert find_sound_edges(load_samples(tmp_path / "a.mp3")) == pytest.approx([6, 8], abs=0.06)


def test_load_samples_mp3_cover_art_adds_no_time(tmp_path, caplog):
    song = write_audio(tmp_path / "a.mp3", make_tone(3, 44100), 44100).read_bytes()
    cover = np.random.default_rng(0).bytes(400_000)
    id3 = b"ID3\3\0\0" + bytes(len(cover) >> shift & 127 for shift in (21, 14, 7, 0)) + cover
    ape = b"APETAGEX" + struct.pack("<4I8x", 2000, len(cover) + 32, 1, 0)
    (tmp_path / "a.mp3").write_bytes(2 * (id3 + song) + ape + cover + ape)
    assert len(load_samples(tmp_path / "a.mp3")) / SAMPLE_RATE == pytest.approx(6, abs=0.15)
    assert not caplog.records


@pytest.mark.parametrize(("rate", "channels"), [(44100, 2), (48000, 1)])
def test_load_samples_chained_ogg_decodes_every_link(tmp_path, rate, channels):
    soundfile.write(tmp_path / "a.ogg", np.tile(make_tone(3, 44100)[:, None], 2), 44100)
    soundfile.write(tmp_path / "b.ogg", np.tile(make_tone(4, rate)[:, None], channels), rate)
    (tmp_path / "c.ogg").write_bytes(b"".join((tmp_path / f"{n}.ogg").read_bytes() for n in "aba"))
    assert_is_tone(load_samples(tmp_path / "c.ogg"), 10)
    blocks = list(decode_source_blocks(tmp_path / "c.ogg"))
    assert {block.rate for block in blocks} == {44100}
    assert np.hstack([block.samples for block in blocks]).shape == pytest.approx((2, 441000), 0.01)


@pytest.mark.parametrize("channels", [1, 2, 9])
def test_decode_source_blocks_pcm_is_lossless(tmp_path, channels):
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, (300_000, channels), np.int16)
    soundfile.write(tmp_path / "a.wav", samples, 48000)
    blocks = list(decode_source_blocks(tmp_path / "a.wav"))
    assert {block.rate for block in blocks} == {48000}
    np.testing.assert_array_equal(np.hstack([block.samples for block in blocks]).T * 2**15, samples)
    assert len(load_samples(tmp_path / "a.wav")) / SAMPLE_RATE == pytest.approx(6.25, abs=0.001)


def test_load_samples_inverted_channel_does_not_cancel(tmp_path):
    samples = make_tone(2, SAMPLE_RATE)
    soundfile.write(tmp_path / "a.wav", np.column_stack((samples, -samples)), SAMPLE_RATE, "FLOAT")
    np.testing.assert_allclose(load_samples(tmp_path / "a.wav"), samples, atol=1e-6)


def test_segment_open_file_and_pipe_are_read_whole(tmp_path):
    path = write_audio(tmp_path / "a.m4a", make_tone(2, 8000), 8000)  # Its index is at its end
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as stream:
        stream.write(path.read_bytes())
    with os.fdopen(reader, "rb") as pipe, path.open("rb") as file:
        file.read(99)
        for source in (pipe, file, bytearray(path.read_bytes())):
            assert segment(source, algorithm="baseline").duration == pytest.approx(2, abs=0.1)
        assert not file.closed
    with path.open(encoding="latin-1") as text, pytest.raises(MsafSkipError, match="mode 'rb'"):
        segment(text)
    with pytest.raises(MsafSkipError, match="empty"):
        segment(io.BytesIO())


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile a.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\na.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_load_samples_playlist_raises(tmp_path, monkeypatch, playlist):
    write_audio(tmp_path / "a.wav", make_tone(2, 8000), 8000)
    (tmp_path / "list.mp3").write_text(playlist)
    with pytest.raises(MsafSkipError, match="a playlist"):
        load_samples(tmp_path / "list.mp3")
    monkeypatch.setattr("msaf_skip.audio.decode._PLAYLIST_SIGNATURES", ())  # As for an unknown kind
    with pytest.raises(MsafSkipError, match="cannot be decoded"):
        load_samples(tmp_path / "list.mp3")


@pytest.mark.skipif(not THREADS.exists(), reason="counts threads as Linux does")
def test_decode_mono_blocks_failure_leaves_no_threads(tmp_path):
    soundfile.write(tmp_path / "good.flac", make_tone(30, 44100), 44100)
    soundfile.write(tmp_path / "bad.wav", np.full(30 * 44100, np.nan), 44100, "FLOAT")
    python_threads, threads = threading.active_count(), len(list(THREADS.iterdir()))
    for _ in range(3):
        load_samples(tmp_path / "good.flac")
        next(decode_mono_blocks(tmp_path / "good.flac"))
        with pytest.raises(MsafSkipError, match="NaN"):
            load_samples(tmp_path / "bad.wav")
    assert threading.active_count() <= python_threads
    # The last thread that was joined may still be listed for a moment.
    assert len(list(THREADS.iterdir())) <= threads + 1


def test_decode_mono_blocks_invalid_rate_raises(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 1, 0, "NONE", ""))
        file.writeframes(bytes(7200))
    with pytest.raises(MsafSkipError, match=r"a\.wav: 1 is not a sample rate"):
        next(decode_mono_blocks(tmp_path / "a.wav"))


@pytest.mark.parametrize(("rate", "layout"), [(8000, "mono"), (192000, "stereo"), (44100, "5.1")])
def test_load_samples_any_rate_and_layout_is_converted(tmp_path, rate, layout):
    assert_is_tone(
        load_samples(write_audio(tmp_path / "a.flac", make_tone(2, rate), rate, layout)), 2
    )


def test_load_samples_longer_video_keeps_audio_duration(tmp_path):
    path = write_audio(tmp_path / "clip.mkv", make_tone(2, 44100), 44100, video_seconds=9)
    assert_is_tone(load_samples(path), 2)


def test_load_samples_several_blocks_lose_no_sample(tmp_path, song_samples):
    soundfile.write(tmp_path / "song.wav", song_samples, SAMPLE_RATE, "FLOAT")
    np.testing.assert_array_equal(load_samples(tmp_path / "song.wav"), song_samples)


def test_load_samples_name_with_colon_is_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("live:2001.ogg", make_tone(2, 44100), 44100)
    assert_is_tone(load_samples("live:2001.ogg"), 2)


def compute_ogg_checksum(page):
    value = 0
    for byte in page:
        value ^= byte << 24
        for _ in range(8):
            value = (value << 1) ^ (0x104C11DB7 if value >> 31 else 0)
    return value.to_bytes(4, "little")


def test_load_samples_ogg_with_empty_last_packet_decodes(tmp_path):
    soundfile.write(tmp_path / "song.ogg", make_tone(2, 44100), 44100)
    content = (tmp_path / "song.ogg").read_bytes()
    start = content.rindex(b"OggS")
    page = bytearray(content[start:])
    page.insert(27 + page[26], 0)  # One more segment, of no bytes
    page[22:27] = 0, 0, 0, 0, page[26] + 1
    page[22:26] = compute_ogg_checksum(page)
    (tmp_path / "song.ogg").write_bytes(content[:start] + page)
    assert_is_tone(load_samples(tmp_path / "song.ogg"), 2)


def test_load_samples_concatenated_mp3s_decode_whole(tmp_path):
    first = tmp_path / "a.mp3"
    # PyAV's build of LAME overflows its output buffer on a pure tone in stereo.
    soundfile.write(first, np.tile(make_tone(3, 44100)[:, None], 2), 44100)
    second = write_audio(tmp_path / "b.mp3", make_tone(3, 48000), 48000)
    first.write_bytes(first.read_bytes() + second.read_bytes())
    assert len(load_samples(first)) / SAMPLE_RATE == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no such file"), (b"", "empty"), (b"<html>" * 99, "decoded")]
)
def test_load_samples_bad_file_raises_with_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.mp3").write_bytes(content)
    with pytest.raises(MsafSkipError, match=f"bad.mp3: .*{cause}"):
        load_samples(tmp_path / "bad.mp3")


def test_decode_mono_blocks_too_long_raises_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HOURS", 20 / 3600)
    soundfile.write(tmp_path / "long.wav", make_tone(30, 22050), 22050)
    with pytest.raises(MsafSkipError, match="longer than the limit"):
        next(decode_mono_blocks(tmp_path / "long.wav"))


@pytest.mark.parametrize(
    "convert",
    [
        lambda samples: np.stack((samples, samples)),
        lambda samples: np.column_stack((samples, samples)).astype(float),
        lambda samples: (samples * 2**15).astype(np.int16),
        lambda samples: (samples * 2**15).astype(np.int64),
        lambda samples: (samples * 2**23).astype(np.int32),
        lambda samples: (samples * 2**31).astype(np.int32),
        lambda samples: np.stack((samples, -samples)),
        lambda samples: np.rint(samples * 128 + 128).astype(np.uint8),
    ],
)
def test_convert_array_blocks_any_layout_and_dtype_is_converted(convert):
    samples = make_tone(1, SAMPLE_RATE)
    blocks = convert_array_blocks(convert(samples), SAMPLE_RATE)
    np.testing.assert_allclose(np.concatenate(list(blocks)), samples, atol=0.005)


@pytest.mark.parametrize(
    ("samples", "sr", "cause"),
    [
        (np.ones(999), None, "sample rate"),
        (np.ones(999), 44.1, "not a sample rate"),
        (np.full(999, np.nan), 22050, "NaN"),
        (np.ones((99, 99)), 22050, "channels"),
        (np.ones(0), 22050, "no samples"),
    ],
)
def test_convert_array_blocks_invalid_array_raises(samples, sr, cause):
    with pytest.raises(MsafSkipError, match=cause):
        list(convert_array_blocks(samples, sr))


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3"])
@pytest.mark.parametrize(("kept_fraction", "warning_count"), [(0.95, 1), (0.99, 0)])
def test_load_samples_over_one_second_missing_warns(
    tmp_path, caplog, suffix, kept_fraction, warning_count
):
    path = write_audio(tmp_path / f"song.{suffix}", make_tone(40, 8000), 8000)
    os.truncate(path, int(kept_fraction * path.stat().st_size))
    load_samples(path)
    assert len(caplog.messages) == warning_count


def test_load_samples_preallocated_mp3_download_warns(tmp_path, caplog):
    path = write_audio(tmp_path / "song.mp3", make_tone(8, 44100), 44100)
    size = path.stat().st_size
    os.truncate(path, size // 2)
    os.truncate(path, size)
    load_samples(path)
    (warning,) = caplog.messages
    assert "of the 8.0 s" in warning


@pytest.mark.parametrize("suffix", ["mp3", "flac", "wav"])
def test_segment_tag_that_is_not_utf8_is_segmented_and_exported(tmp_path, suffix):
    path = write_audio(
        tmp_path / f"song.{suffix}", make_tone(9, 44100), 44100, title="Caf? del Mar"
    )
    assert b"Caf? del" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Caf? del", b"Caf\xe9 del"))
    result = segment(path)
    assert result.duration == pytest.approx(9, abs=0.1)
    for format in FORMATS:
        result.save(tmp_path / "result", format)
    result.save(tmp_path / "result.xml", "rekordbox")
    assert len(ElementTree.parse(tmp_path / "result.xml").findall("COLLECTION/TRACK")) == 1
    assert cut(path, tmp_path / "clips", sections=result)
