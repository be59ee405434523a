"""Decoding of audio files and arrays into blocks of float32 samples.

`decode_source_blocks` keeps a file's sample rate and channels. `decode_mono_blocks` and
`convert_array_blocks` produce the input of the analysis: mono at `SAMPLE_RATE`.

Sample positions are those of a player. The encoder delay is removed, and a late start, a dropout
or a run of corrupt packets becomes silence of the same duration.
"""

import io
import logging
import re
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, chain, groupby, repeat, takewhile
from numbers import Real
from typing import IO, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from msaf_skip.audio.limits import exceeds_max_duration, validate_max_duration, validate_sample_rate
from msaf_skip.errors import MsafSkipError
from msaf_skip.util.files import PathLike, require_file, translate_os_errors
from msaf_skip.util.types import Array

logger = logging.getLogger(__name__)

SAMPLE_RATE = 22050
AUDIO_SUFFIXES = frozenset(
    ".aac .ac3 .aif .aifc .aiff .ape .au .caf .flac .m4a .m4b .mka .mp2 .mp3 .oga .ogg .opus .w64 "
    ".wav .wma .wv .avi .m4v .mkv .mov .mp4 .webm".split()
)

_BLOCK_SAMPLES = 1 << 18
_READ_AHEAD_BLOCKS = 3
_MAX_ARRAY_CHANNELS = 32  # An array with more is probably a spectrogram
_INVERTED_CORRELATION = -0.5  # Below this, averaging two channels cancels most of their power
_MAX_AMPLITUDE = 1e15  # The power of a larger sample may overflow float32

_PLAYLIST_SIGNATURES = (b"ffconcat", b"#EXTM3U", b"[playlist]")
_TAG_SIGNATURE = re.compile(rb"\ATAG|ID3[\2-\4]\0|APETAGEX")
_OGG_FIRST_PAGE_SIGNATURE = b"OggS\0\2"
# Elementary streams: FFmpeg synthesizes their timestamps, and may estimate their duration.
_UNTIMED_FORMATS = frozenset({"aac", "ac3", "dts", "eac3", "mp3"})
_RESYNC_FRAME_COUNT = 4  # Cover art can decode as one frame, but not as this many in a row
_MAX_JITTER_SECONDS = 0.1  # Timestamps drift this far in intact files; FFmpeg allows the same
_CLOCK_RESTART_SECONDS = 1.0  # A larger backward step of the timestamps is a restart
_DISCONTINUITY_SECONDS = 10.0  # In a broadcast, FFmpeg treats a larger forward step as a reset
_STREAMED_WAV_BYTES = 0x7FFF0000  # A writer that cannot seek declares at least this size
_PREALLOCATED_TAIL_BYTES = 4096  # More than any frame, so only unwritten space is all zeros
_MAX_MISSING_SECONDS = 1.0

type AudioContent = bytes | bytearray | memoryview | IO[bytes]
"""An audio file's bytes, or a file that is open in binary mode."""
type _FrameOrGap = av.AudioFrame | float
"""A decoded frame, or the seconds of silence before the next one."""


@dataclass(frozen=True, eq=False)
class AudioBuffer:
    """An audio file that has no path. `stream` is seekable, and `name` appears in messages."""

    stream: IO[bytes]
    name: str

    @classmethod
    def from_content(cls, content: AudioContent) -> AudioBuffer:
        """Wrap bytes or an open binary file. A pipe is read to its end, since demuxers seek."""
        name = getattr(content, "name", None)
        name = name if isinstance(name, str) else "the audio"
        if isinstance(content, bytes | bytearray | memoryview):
            return cls(io.BytesIO(content), name)
        try:
            if isinstance(content.read(0), str):
                raise MsafSkipError(f"{name}: the file is open as text; open it with mode 'rb'")
            is_seekable = hasattr(content, "seekable") and content.seekable()
            return cls(content if is_seekable else io.BytesIO(content.read()), name)
        except (OSError, ValueError) as error:
            raise MsafSkipError(f"{name}: cannot be read: {error}") from error

    def __str__(self) -> str:
        return self.name


AudioFile = PathLike | AudioBuffer


class Block(NamedTuple):
    """Float32 `samples` of shape (channels, n), with full scale at 1, and their `rate` in Hz."""

    samples: Array
    rate: int


def decode_source_blocks(file: AudioFile) -> Iterator[Block]:
    """Decode a file at its own rate and channels. A player plays sample k at ``k / rate`` s.

    If the rate or the channel count changes within the file, the rest is converted to the first.
    """
    blocks = map(_convert_frame, _decode_long_frames(file))
    first = next(blocks)
    remixed = (_set_channel_count(block, len(first.samples)) for block in chain([first], blocks))
    return _resample_blocks(remixed, first.rate)


def decode_mono_blocks(file: AudioFile) -> Iterator[Array]:
    """Decode a file to mono at `SAMPLE_RATE`, with the timing of `decode_source_blocks`."""
    # Decoding takes longer than all processing of its blocks, so it runs ahead in a thread.
    with closing(_decode_long_frames(file)) as frames, ThreadPoolExecutor(1) as pool:
        prefetched = pool.map(next, repeat(frames), repeat(None), buffersize=_READ_AHEAD_BLOCKS)
        blocks = map(_convert_frame, filter(None, takewhile(bool, prefetched)))
        yield from _convert_for_analysis(blocks, file)


def convert_array_blocks(samples: Array, sr: float | None) -> Iterator[Array]:
    """Convert float or integer samples, with channels on either axis, to mono at `SAMPLE_RATE`."""
    if not isinstance(sr, Real):
        raise MsafSkipError("samples: an array needs its sample rate, as in sr=44100")
    validate_sample_rate(sr, "samples")
    samples = np.atleast_2d(samples)
    if (
        samples.ndim != 2
        or samples.dtype.kind not in "fiu"
        or min(samples.shape) > _MAX_ARRAY_CHANNELS
    ):
        raise MsafSkipError(
            f"samples: expected numbers in 1 to {_MAX_ARRAY_CHANNELS} channels, "
            f"got {samples.dtype} of shape {samples.shape}"
        )
    if not samples.size:
        raise MsafSkipError("samples: there are no samples")
    if samples.shape[0] > samples.shape[1]:
        samples = samples.T
    validate_max_duration(samples.shape[1] / sr, "samples")
    bit_depth = _infer_bit_depth(samples)
    blocks = (
        Block(_convert_to_float(samples[:, start : start + _BLOCK_SAMPLES], bit_depth), round(sr))
        for start in range(0, samples.shape[1], _BLOCK_SAMPLES)
    )
    return _convert_for_analysis(blocks, "samples")


def load_samples(file: AudioFile) -> Array:
    """Return a whole file as mono samples at `SAMPLE_RATE`."""
    return np.concatenate(list(decode_mono_blocks(file)))


def sum_block_durations(blocks: Iterable[Array]) -> float:
    """Return the total duration, in seconds, of mono blocks at `SAMPLE_RATE`."""
    return sum(map(len, blocks)) / SAMPLE_RATE


@contextmanager
def open_bytes(file: AudioFile) -> Iterator[IO[bytes]]:
    """Yield a binary stream at the start of `file`. An error in the block names the file."""
    with (
        translate_os_errors(file, "read"),
        nullcontext(file.stream)
        if isinstance(file, AudioBuffer)
        else require_file(file).open("rb") as stream,
    ):
        stream.seek(0)
        try:
            yield stream
        except av.FFmpegError as error:
            message = f"{file}: cannot be decoded as audio: {error.strerror}"
            raise MsafSkipError(message) from error


@contextmanager
def open_container(file: AudioFile) -> Iterator[InputContainer]:
    """Open `file` with FFmpeg, which is not allowed to open any other file or URL."""
    with open_bytes(file) as stream:
        signature = stream.read(16)
        if not signature:
            raise MsafSkipError(f"{file}: the file is empty")
        if signature.startswith(_PLAYLIST_SIGNATURES):
            raise MsafSkipError(f"{file}: a playlist, not audio; pass the files that it lists")
        stream.seek(0)
        with av.open(stream, "r", container_options={"protocol_whitelist": "none"}) as container:
            yield container


def select_audio_stream(container: InputContainer, file: AudioFile) -> av.AudioStream:
    """Return the audio stream that a player selects: the default one, or else the first."""
    streams = [stream for stream in container.streams.audio if stream.codec_context]
    if not streams:
        raise MsafSkipError(f"{file}: the file has no audio stream that can be decoded")
    return max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))


def _decode_long_frames(file: AudioFile) -> Generator[av.AudioFrame | Block]:
    """Yield frames of about `_BLOCK_SAMPLES`, and a block of zeros for each gap.

    Logs a warning at the end if the file declares a longer duration than could be decoded.
    """
    declared_duration, duration = _read_declared_duration(file), 0.0
    if exceeds_max_duration(declared_duration):
        _validate_packet_durations(file)
    for frame in _concatenate_frames(_decode_frames(file)):
        if isinstance(frame, Block):
            sample_count, rate = frame.samples.shape[1], frame.rate
        else:
            sample_count, rate = frame.samples, frame.sample_rate
        validate_sample_rate(rate, file)
        duration += sample_count / rate
        validate_max_duration(duration, file)
        yield frame
    if not duration:
        raise MsafSkipError(f"{file}: cannot be decoded as audio: there are no samples")
    if duration < declared_duration - _MAX_MISSING_SECONDS:
        logger.warning(
            "%s: only %.1f s of the %.1f s that it declares can be decoded; it may be truncated",
            file,
            duration,
            declared_duration,
        )


def _concatenate_frames(frames: Iterable[_FrameOrGap]) -> Iterator[av.AudioFrame | Block]:
    """Concatenate a codec's short frames. This loop runs for every packet, so it does little."""
    fifo, buffered_samples, gap_seconds = av.AudioFifo(), 0, 0.0
    for frame in frames:
        if isinstance(frame, float):
            gap_seconds += frame
            continue
        if gap_seconds or buffered_samples >= _BLOCK_SAMPLES:
            yield from filter(None, [fifo.read()])
            yield from _make_silent_blocks(gap_seconds, frame)
            buffered_samples, gap_seconds = 0, 0.0
        frame.pts = None  # The FIFO rejects timestamps that are not contiguous
        try:
            fifo.write(frame)
        except ValueError:  # The sample rate, format or channel layout has changed
            yield from filter(None, [fifo.read()])
            fifo, buffered_samples = av.AudioFifo(), 0
            fifo.write(frame)
        buffered_samples += frame.samples
    yield from filter(None, [fifo.read()])


def _make_silent_blocks(seconds: float, template: av.AudioFrame) -> Iterator[Block]:
    for remaining in range(round(seconds * template.sample_rate), 0, -_BLOCK_SAMPLES):
        shape = template.layout.nb_channels, min(remaining, _BLOCK_SAMPLES)
        yield Block(np.zeros(shape, np.float32), template.sample_rate)


def _decode_frames(file: AudioFile) -> Iterator[_FrameOrGap]:
    """Yield the frames and gaps of a file.

    FFmpeg stops at a link of a chained Ogg file if the channel count changes there, so the rest of
    the file is then opened as another container.
    """
    while True:
        with open_container(file) as container:
            stream = select_audio_stream(container, file)
            packets = _PacketReader(stream)
            if container.format.name in _UNTIMED_FORMATS:
                yield from _align_by_byte_count(packets)
            else:
                yield from _align_by_timestamps(packets)
            if packets.is_exhausted or container.format.name != "ogg":
                return
        with open_bytes(file) as raw:
            raw.seek(packets.byte_offset + 1)
            _, signature, remainder = raw.read().partition(_OGG_FIRST_PAGE_SIGNATURE)
        if not signature:
            return
        file = AudioBuffer(io.BytesIO(signature + remainder), str(file))


class _PacketReader:
    """Iterates over a stream's packets, each with its frames. A corrupt packet has no frames."""

    def __init__(self, stream: av.AudioStream) -> None:
        self.stream = stream
        self.byte_offset = 0
        self.is_exhausted = False

    def __iter__(self) -> Iterator[tuple[av.Packet, list[av.AudioFrame]]]:
        self.stream.codec_context.thread_count = 1
        decode_packet = self.stream.codec_context.decode
        try:
            for packet in _get_container(self.stream).demux(self.stream):
                self.byte_offset = packet.pos or self.byte_offset
                try:
                    frames = decode_packet(packet)
                except av.FFmpegError:
                    frames = []
                yield packet, frames
        except av.FFmpegError:
            return
        self.is_exhausted = True


def _align_by_timestamps(packets: _PacketReader) -> Iterator[_FrameOrGap]:
    """Yield a gap before each late frame, and drop each frame that overlaps earlier ones."""
    stream = packets.stream
    format_flags = av.format.Flags(_get_container(stream).format.flags)
    is_broadcast = av.format.Flags.ts_discont in format_flags
    time_base = float(stream.time_base or 0)
    clock = None
    for _, frames in packets:
        for frame in frames:
            timestamp = (clock or 0.0) if frame.pts is None else frame.pts * time_base
            if clock is None:
                clock = timestamp
                yield max(timestamp - _get_playback_start(stream, timestamp), 0.0)
            delay = timestamp - clock
            if delay < -_CLOCK_RESTART_SECONDS or (is_broadcast and delay > _DISCONTINUITY_SECONDS):
                clock = timestamp
            elif delay > _MAX_JITTER_SECONDS:
                clock = timestamp
                yield delay
            elif delay < -_MAX_JITTER_SECONDS:
                continue
            clock += frame.samples / frame.sample_rate
            yield frame


def _align_by_byte_count(packets: _PacketReader) -> Iterator[_FrameOrGap]:
    """Yield a gap for each run of undecodable bytes, at the mean bit rate, unless it is a tag."""
    decoded_seconds = 0.0
    decoded_bytes = corrupt_bytes = 0
    is_tag = False
    pending_frames: list[av.AudioFrame] = []
    for packet, frames in packets:
        if not frames:
            corrupt_bytes += packet.size if decoded_bytes else 0
            is_tag = is_tag or bool(corrupt_bytes and _TAG_SIGNATURE.search(bytes(packet)))
            pending_frames = []
            continue
        decoded_seconds += frames[0].samples * len(frames) / frames[0].sample_rate
        decoded_bytes += packet.size
        if not corrupt_bytes:
            yield from frames
            continue
        pending_frames += frames
        if len(pending_frames) >= _RESYNC_FRAME_COUNT:
            if not is_tag:
                yield corrupt_bytes * decoded_seconds / decoded_bytes
            yield from pending_frames
            corrupt_bytes, is_tag, pending_frames = 0, False, []


def _get_playback_start(stream: av.AudioStream, default: float) -> float:
    """Return the earliest start of the video and other audio streams: a player's time 0."""
    streams = _get_container(stream).streams
    start_times = [
        _convert_to_seconds(other.start_time, other)
        for other in (*streams.video, *streams.audio)
        if other.index != stream.index
        and other.start_time is not None
        and not other.disposition & Disposition.attached_pic
    ]
    return min(start_times, default=default)


def _read_declared_duration(file: AudioFile) -> float:
    """Return the duration in seconds that the file's header declares for its audio, or 0."""
    with open_bytes(file) as raw:
        riff_size = int.from_bytes(raw.read(8)[4:], "little")
        file_size = raw.seek(0, io.SEEK_END)
        raw.seek(max(file_size - _PREALLOCATED_TAIL_BYTES, 0))
        is_preallocated = not any(raw.read())
    with open_container(file) as container:
        stream = select_audio_stream(container, file)
        duration = _convert_to_seconds(stream.duration, stream)
        if not duration and len(container.streams) == 1:  # A video may outlast its audio
            duration = (container.duration or 0) / av.time_base
        if container.format.name in _UNTIMED_FORMATS:
            # Without a header, FFmpeg estimates the duration from the file size, tags included.
            # That is still the true duration of a download whose space was preallocated.
            is_estimate = duration * (stream.cctx.bit_rate or 0) / 8 <= file_size
            is_reliable = not is_estimate or is_preallocated or exceeds_max_duration(duration)
            return duration if is_reliable else 0
        if container.format.name == "wav" and file_size < riff_size < _STREAMED_WAV_BYTES:
            return duration * riff_size / file_size  # FFmpeg reports only the data that is present
        # A segment of a longer stream declares the time at which it ends.
        return duration - max(_convert_to_seconds(stream.start_time, stream), 0)


def _validate_packet_durations(file: AudioFile) -> None:
    """Raise if the packets exceed the maximum duration, without the cost of decoding them."""
    with open_container(file) as container:
        stream = select_audio_stream(container, file)
        time_base = float(stream.time_base or 0)
        for ticks in accumulate(packet.duration or 0 for packet in container.demux(stream)):
            validate_max_duration(ticks * time_base, file)


def _convert_to_seconds(ticks: int | None, stream: av.stream.Stream) -> float:
    return float(ticks * stream.time_base) if ticks and stream.time_base else 0.0


def _get_container(stream: av.AudioStream) -> InputContainer:
    assert isinstance(stream.container, InputContainer)
    return stream.container


def _convert_frame(frame: av.AudioFrame | Block) -> Block:
    if isinstance(frame, Block):
        return frame
    samples = frame.to_ndarray()
    if frame.format.is_packed:
        samples = samples.reshape(frame.samples, -1).T
    return Block(_convert_to_float(samples, frame.format.bits), frame.sample_rate)


def _infer_bit_depth(samples: Array) -> int:
    """Return the bits in use. A wide integer type often holds narrow samples, as from a list."""
    type_bits = 8 * samples.dtype.itemsize
    if samples.dtype.kind == "f" or type_bits <= 16:
        return type_bits
    peak = max(int(samples.max()), -int(samples.min()) - 1)
    required_bits = peak.bit_length() + (samples.dtype.kind == "i")
    return next(bit_depth for bit_depth in (16, 24, 32, 64) if bit_depth >= required_bits)


def _convert_to_float(samples: Array, bit_depth: int) -> Array:
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    scaled = np.multiply(samples, 2.0 ** (1 - bit_depth), dtype=np.float32, order="C")
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def _set_channel_count(block: Block, channel_count: int) -> Block:
    if len(block.samples) == channel_count:
        return block
    return Block(np.tile(block.samples.mean(axis=0), (channel_count, 1)), block.rate)


def _convert_for_analysis(blocks: Iterable[Block], name: object) -> Iterator[Array]:
    for block in _resample_blocks(_downmix_blocks(blocks, name), SAMPLE_RATE):
        yield block.samples[0]


def _downmix_blocks(blocks: Iterable[Block], name: object) -> Iterator[Block]:
    """Average the channels, after inverting those of opposite polarity to the loudest."""
    polarities = np.ones(0, np.float32)
    for samples, rate in blocks:
        if len(polarities) != len(samples):
            polarities = np.ones(len(samples), np.float32)
        with np.errstate(all="ignore"):
            # A polarity persists until it would cancel, so it does not toggle in wide stereo.
            polarities[_find_inverted_channels(samples[:, ::61] * polarities[:, None])] *= -1
            mono = np.einsum("c,cn->n", polarities / len(polarities), samples)
        if not max(mono.max(), -mono.min()) < _MAX_AMPLITUDE:
            raise MsafSkipError(f"{name}: the audio contains NaN or infinite values")
        yield Block(mono[None], rate)


def _find_inverted_channels(samples: Array) -> Array:
    centered = samples - samples.mean(axis=1, keepdims=True)
    variances = (centered**2).mean(axis=1, dtype=float)
    loudest = variances.argmax()
    covariances = (centered * centered[loudest]).mean(axis=1)
    return covariances < _INVERTED_CORRELATION * np.sqrt(variances * variances[loudest])


def _resample_blocks(blocks: Iterable[Block], rate: int) -> Iterator[Block]:
    for source_rate, run in groupby(blocks, lambda block: block.rate):
        if source_rate == rate:
            yield from run
        else:
            yield from _resample_run(run, rate)


def _resample_run(blocks: Iterable[Block], rate: int) -> Iterator[Block]:
    """Resample blocks of one rate by channel, since FFmpeg rejects some channel layouts."""
    resamplers: list[av.AudioResampler] = []
    for samples, source_rate in blocks:
        resamplers = resamplers or [
            av.AudioResampler("flt", "mono", rate, threads=1) for _ in samples
        ]
        frames = [_make_mono_frame(channel, source_rate) for channel in samples]
        yield from _apply_resamplers(resamplers, frames, rate)
    yield from _apply_resamplers(resamplers, [None] * len(resamplers), rate)


def _apply_resamplers(
    resamplers: list[av.AudioResampler], frames: Iterable[av.AudioFrame | None], rate: int
) -> Iterator[Block]:
    outputs = map(av.AudioResampler.resample, resamplers, frames, strict=False)
    for channels in zip(*outputs, strict=True):
        rows = [np.frombuffer(frame.planes[0], np.float32, frame.samples) for frame in channels]
        yield Block(np.vstack(rows), rate)


def _make_mono_frame(samples: Array, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
    frame.sample_rate = rate
    return frame
