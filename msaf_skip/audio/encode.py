"""Audio output: clips at the source's rate and channels, and a copy that browsers seek exactly."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import soundfile
from av.container import InputContainer

from msaf_skip.audio.decode import (
    SAMPLE_RATE,
    AudioFile,
    decode_mono_blocks,
    decode_source_blocks,
    open_container,
    select_audio_stream,
)
from msaf_skip.errors import MsafSkipError
from msaf_skip.util.files import write_atomically
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.types import Array

AUDIO_FORMATS = ("wav", "flac", "mp3")

# Long enough to prevent a click at a cut, and too short to be audible as a fade.
_FADE_SECONDS = 0.005
# A duration is counted at the rate of analysis, so it can be a few of the source's samples short.
_END_TOLERANCE_SECONDS = 0.002
_WAV_LIMIT_BYTES = 2**32 - 2**16


class Clip(NamedTuple):
    start: float
    end: float
    path: Path


def write_clips(audio: AudioFile, clips: Sequence[Clip], guard: OverwriteGuard) -> None:
    """Write clips that are in order and do not overlap, from one pass over the audio.

    A clip holds the samples from ``round(start * rate)`` up to ``round(end * rate)``, unchanged
    but for a fade at each end.
    """
    source_subtype = _select_subtype(audio)
    with closing(block for block in decode_source_blocks(audio)) as blocks:
        first = next(blocks)
        rate, channels = first.rate, len(first.samples)
        reader = _SampleReader(block.samples.T for block in chain([first], blocks))
        for start, end, path in clips:
            reader.seek(round(start * rate))
            stop, tolerance = round(end * rate), round(_END_TOLERANCE_SECONDS * rate)
            if reader.is_past_end(reader.position):
                raise MsafSkipError(f"{audio}: it ends before the section at {start:.1f} s")
            with open_audio_writer(
                path, guard, rate, channels, stop - reader.position, source_subtype
            ) as file:
                for part in _apply_fades(
                    reader.read_until(stop, tolerance), round(_FADE_SECONDS * rate)
                ):
                    file.write(part)


@contextmanager
def open_audio_writer(
    path: Path,
    guard: OverwriteGuard,
    rate: int,
    channels: int,
    frame_count: int,
    source_subtype: str = "PCM_16",
) -> Iterator[soundfile.SoundFile]:
    """Open a file in the format that its suffix names, at the nearest subtype that it supports."""
    format = get_audio_format(path)
    subtype = {
        "WAV": source_subtype,
        "FLAC": source_subtype.replace("FLOAT", "PCM_24"),
        "MP3": None,
    }[format]
    if format == "WAV" and frame_count * channels * 4 > _WAV_LIMIT_BYTES:
        format = "RF64"
    with guard.stage_output(path) as temporary:
        try:
            with soundfile.SoundFile(
                temporary, "w", rate, channels, subtype, format=format
            ) as file:
                yield file
        except soundfile.LibsndfileError as error:
            raise MsafSkipError(
                f"{path}: cannot be written with {channels} channels at {rate} Hz: "
                f"{error.error_string}"
            ) from error
        finally:
            _check_free_space(temporary)


def _check_free_space(file: Path) -> None:
    """Raise the operating system's error if `file` cannot grow, as on a full disk.

    libsndfile reports such a failure without its cause, or not at all when it closes the file.
    """
    with file.open("ab", buffering=0) as stream:
        size = stream.tell()
        stream.write(b"\0")
        stream.truncate(size)


def get_audio_format(path: Path) -> str:
    format = path.suffix.lower().removeprefix(".")
    if format not in AUDIO_FORMATS:
        raise MsafSkipError(f"{path}: the name must end in .wav, .flac or .mp3")
    return format.upper()


def _select_subtype(audio: AudioFile) -> str:
    """Return a libsndfile subtype that holds the decoded samples. Lossy ones may exceed 1."""
    with open_container(audio) as container:
        samples = select_audio_stream(container, audio).cctx.format
    if not samples or samples.name.startswith(("flt", "dbl")):
        return "FLOAT"
    return "PCM_16" if samples.bits <= 16 else "PCM_24"


class _SampleReader:
    """Blocks of shape (n, channels), read forward between arbitrary sample positions."""

    def __init__(self, blocks: Iterator[Array]) -> None:
        self._blocks, self._buffer = blocks, next(blocks)
        self.position = 0

    def is_past_end(self, sample: int) -> bool:
        """Return whether the audio ends before `sample`. This buffers up to that position."""
        while self.position + len(self._buffer) <= sample:
            if (block := next(self._blocks, None)) is None:
                return True
            self._buffer = np.concatenate((self._buffer, block))
        return False

    def seek(self, sample: int) -> None:
        for _ in self.read_until(sample):
            pass

    def read_until(self, sample: int, tolerance: int = 0) -> Iterator[Array]:
        """Yield what comes before `sample`, and the rest too if that is within `tolerance`."""
        while self.position < sample and not self.is_past_end(self.position):
            yield self._consume_samples(sample - self.position)
        if tolerance and self.is_past_end(sample + tolerance):
            yield self._consume_samples(tolerance)

    def _consume_samples(self, count: int) -> Array:
        samples, self._buffer = self._buffer[:count], self._buffer[count:]
        self.position += len(samples)
        return samples


def _apply_fades(parts: Iterable[Array], length: int) -> Iterator[Array]:
    """Fade in and out over `length` samples, buffering the tail until the end is known."""
    ramp = np.sin(np.linspace(0, np.pi / 2, length, dtype=np.float32))[:, None] ** 2
    tail, position = None, 0
    for part in parts:
        part, fade_in = part.copy(), ramp[position : position + len(part)]
        part[: len(fade_in)] *= fade_in
        position += len(part)
        samples = part if tail is None else np.concatenate((tail, part))
        yield samples[:-length]
        tail = samples[-length:]
    if tail is not None:
        yield tail * ramp[: len(tail)][::-1]


_MP3 = ("mp3", "mp3")
# By container and codec, since a file's suffix may be wrong.
_BROWSER_SUFFIXES = {
    ("wav", "pcm_s16le"): ".wav",
    ("wav", "pcm_s24le"): ".wav",
    ("wav", "pcm_f32le"): ".wav",
    ("flac", "flac"): ".flac",
    ("ogg", "vorbis"): ".webm",
    ("ogg", "opus"): ".webm",
    ("mov", "aac"): ".m4a",
    _MP3: ".m4a",
}
# These have no index, so a browser can only guess where a time is. Their packets get a new one.
_REMUX_FORMATS = {"mp3": "mp4", "ogg": "webm"}
_LOWEST_MP3_RATE_IN_MP4 = 16000
# An encoder's delay and padding, which decoders remove, take up to this long.
_PADDING_SECONDS = 0.15


def write_browser_audio(audio: Path, duration: float, stem: Path) -> Path:
    """Copy a song to `stem` plus a suffix. `duration` is that of the decoded audio."""
    with open_container(audio) as container:
        stream = select_audio_stream(container, audio)
        kind = (container.format.name.partition(",")[0], stream.codec_context.codec.canonical_name)
        is_copyable = kind in _BROWSER_SUFFIXES and _is_copyable(
            container, stream, kind == _MP3, duration
        )
    target = stem.with_suffix(_BROWSER_SUFFIXES[kind] if is_copyable else ".flac")
    with write_atomically(target) as temporary:
        if not is_copyable:
            _encode_flac(audio, temporary)
        elif kind[0] in _REMUX_FORMATS:
            _remux_audio(audio, temporary, _REMUX_FORMATS[kind[0]])
        else:
            shutil.copyfile(audio, temporary)  # A link would change with the source
    return target


def _is_copyable(
    container: InputContainer, stream: av.AudioStream, is_mp3: bool, duration: float
) -> bool:
    """Return whether a file is one gapless mono or stereo stream, whose times a browser keeps."""
    has_video = any(video.frames > 1 for video in container.streams.video)
    if has_video or len(container.streams.audio) > 1 or stream.cctx.channels > 2:
        return False
    ticks, mp3_parameters = 0, set()
    for packet in _demux_packets(container, stream):
        ticks += packet.duration or 0
        mp3_parameters.add(_get_mp3_parameters(packet) if is_mp3 else None)
    if is_mp3 and (len(mp3_parameters) > 1 or stream.cctx.sample_rate < _LOWEST_MP3_RATE_IN_MP4):
        return False
    # Browsers use the header's duration, but an MP3 gets a new header.
    lengths = [ticks, ticks if is_mp3 else stream.duration or 0]
    time_base = float(stream.time_base or 0)
    errors = [
        (stream.start_time or 0) * time_base,
        *(length * time_base - duration for length in lengths),
    ]
    return max(map(abs, errors)) <= _PADDING_SECONDS


def _get_mp3_parameters(packet: av.Packet) -> tuple[int, bool]:
    """Return what an MP4 stream cannot change: a frame's version, layer and rate, and if mono."""
    header = int.from_bytes(memoryview(packet)[:4])
    return header & 0xFFFE_0C00, header & 0xC0 == 0xC0


def _demux_packets(container: InputContainer, stream: av.AudioStream) -> Iterator[av.Packet]:
    return (packet for packet in container.demux(stream) if packet.size)


def _remux_audio(audio: Path, target: Path, container_format: str) -> None:
    with (
        open_container(audio) as container,
        av.open(str(target.absolute()), "w", format=container_format) as output,
    ):
        stream = select_audio_stream(container, audio)
        output_stream = output.add_stream_from_template(stream)
        for packet in _demux_packets(container, stream):
            # The encoder's delay goes before time 0, as it does when the song is decoded.
            packet.pts = packet.dts = (packet.pts or 0) - (stream.start_time or 0)
            packet.stream = output_stream
            output.mux(packet)


def _encode_flac(audio: Path, target: Path) -> None:
    with soundfile.SoundFile(target, "w", SAMPLE_RATE, 1, format="FLAC") as output:
        for block in decode_mono_blocks(audio):
            output.write(block.clip(-1, 1))
