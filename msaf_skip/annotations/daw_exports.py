"""Exports for DAWs and DJ software: a Standard MIDI File's tempo map, and Rekordbox XML.

Both need a gapless grid of beats and bars, described by as few tempos as possible.
"""

import io
import logging
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from msaf_skip.annotations.text_exports import Json, collapse_whitespace, require_audio_path
from msaf_skip.errors import MsafSkipError, format_truncated_list
from msaf_skip.segmentation import MAX_BEAT_SECONDS, Segmentation
from msaf_skip.util.files import is_file
from msaf_skip.util.types import Array
from msaf_skip.version import __version__

logger = logging.getLogger(__name__)

_DEFAULT_BPM, _DEFAULT_BEATS_PER_BAR = 120, 4
_MAX_BEATS_PER_BAR = 7  # More beats between two downbeats are several bars
_MIN_BEAT_SECONDS = 0.15  # Shorter intervals are duplicates in another tool's file
# DJs mix on one tempo for as long as it holds, so a grid may be this far from the pulse.
_GRID_TOLERANCE_SECONDS = 0.02
# A single beat may be this far from the pulse, which is the median over a bar on each side.
_MAX_JITTER_SECONDS, _MEDIAN_RADIUS = 0.03, 4

_TICKS_PER_QUARTER = 960
_MIDI_TOLERANCE_SECONDS = 0.0005
_MAX_START_SHIFT_SECONDS = 0.015  # A downbeat this close to 0 s needs no lead-in bar
_LEAD_IN_DENOMINATORS = (4, 8, 16, 32)
# How far the lead-in's tempo may be from the song's: preferably, and at most.
_PREFERRED_LEAD_IN_ERROR, _MAX_LEAD_IN_ERROR = 0.04, 0.1
_MIN_LEAD_IN_BEATS = 0.22

_REKORDBOX_SUFFIXES = frozenset(".aac .aif .aiff .flac .m4a .mp3 .mp4 .wav".split())
_MAX_MEMORY_CUES = 10
_ATTRIBUTES_BY_TAG = {"title": "Name", "artist": "Artist", "album": "Album", "genre": "Genre"}
_CUE_TYPE, _MEMORY_CUE_NUMBER = 0, -1
_ROOT_NODE, _PLAYLIST_NODE, _KEY_BY_TRACK_ID = 0, 1, 0

type _MidiEvent = tuple[int, str, Json]
"""A tick, and a meta message's type and fields."""


class _BeatGrid(NamedTuple):
    """Each beat's time, its position in its bar from 1, and the number of beats in that bar."""

    times: Array
    positions: Array
    bar_lengths: Array
    period: float | None
    """The seconds between all of `times` if the tempo is constant, or else None."""


def _build_beat_grid(result: Segmentation) -> _BeatGrid:
    """Return the result's beats with pauses filled, and on an exact grid if the tempo is steady."""
    # Another tool's file may repeat a beat, or have one before the recording starts.
    beats = np.unique(result.beats[result.beats >= 0])
    times = _fill_pauses(beats, 60 / (result.bpm or _DEFAULT_BPM))
    downbeats = np.flatnonzero(np.isin(times, result.downbeats)).tolist()
    positions, bar_lengths = _assign_bars(downbeats, ~np.isin(times, beats))
    if len(times) < 2:
        return _BeatGrid(times, positions, bar_lengths, 60 / _DEFAULT_BPM)
    indices = np.arange(len(times))
    if len(times) > 3:
        # The tracker clips the first beat of an exact grid to the start of the sound.
        first, second, third = np.diff(times[:4])
        if np.isclose(second, third) and 0 < second - first < _MAX_JITTER_SECONDS:
            times[0] = times[1] - second
    period, start = np.polyfit(indices, times, 1)
    errors = times - start - period * indices
    if (
        np.abs(_apply_median_filter(errors, "reflect")).max() <= _GRID_TOLERANCE_SECONDS
        and np.abs(errors).max() <= _GRID_TOLERANCE_SECONDS + _MAX_JITTER_SECONDS
    ):
        return _BeatGrid(start + period * indices, positions, bar_lengths, float(period))
    return _BeatGrid(times, positions, bar_lengths, None)


def _fill_pauses(beats: Array, default_period: float) -> Array:
    """Insert evenly spaced beats into each pause, and wherever a steady pulse omits some."""
    pieces, period = [], default_period
    for start, end in pairwise(beats.tolist()):
        period = max(period, _MIN_BEAT_SECONDS)
        count = max(round((end - start) / period), 1)
        is_multiple = abs(end - start - count * period) <= _GRID_TOLERANCE_SECONDS
        if end - start > MAX_BEAT_SECONDS or (is_multiple and count > 1):
            pieces += np.linspace(start, end, count, endpoint=False).tolist()
        else:
            pieces.append(start)
            # The tempo of a mix's current track, which one irregular interval does not change.
            if len(pieces) > 1 and abs(end - 2 * start + pieces[-2]) <= _GRID_TOLERANCE_SECONDS:
                period = end - start
    return np.concatenate((pieces, beats[-1:]))


def _assign_bars(downbeats: list[int], is_inserted: Array) -> tuple[Array, Array]:
    """Return each beat's position and its bar's length, given the indices of the downbeats."""
    beat_count = len(is_inserted)
    lengths = [
        end - start for start, end in pairwise(downbeats) if not is_inserted[start:end].any()
    ]
    lengths = [length for length in lengths if length <= _MAX_BEATS_PER_BAR]
    typical = int(np.bincount(lengths).argmax()) if lengths else _DEFAULT_BEATS_PER_BAR
    # The beats before the first downbeat are a pickup.
    positions = (np.arange(beat_count) - (downbeats[0] if downbeats else 0)) % typical + 1
    bar_lengths = np.full(beat_count, typical)
    for start, end in pairwise([*downbeats, beat_count]):
        count = length = end - start
        if end == beat_count:  # The music stops within its last bar, which keeps the metre
            length = lengths[-1] if lengths[-2:-1] == lengths[-1:] != [] else typical
        elif count > _MAX_BEATS_PER_BAR or (is_inserted[start:end].any() and count % typical == 0):
            length = typical
        positions[start:end] = np.arange(count) % length + 1
        bar_lengths[start:end] = length
        if end < beat_count:
            bar_lengths[end - count % length : end] = count % length
    return positions, bar_lengths


def _apply_median_filter(values: Array, pad_mode: str) -> Array:
    padded = np.pad(values, _MEDIAN_RADIUS, pad_mode)  # type: ignore[call-overload]
    return np.median(sliding_window_view(padded, 2 * _MEDIAN_RADIUS + 1), axis=1)


def _fit_tempo_segments(
    times: Array, tolerance: float, bpm_decimals: int
) -> Iterator[tuple[int, float]]:
    """Yield the first beat index and the bpm of each constant-tempo segment (Douglas-Peucker)."""
    pending = [(0, len(times) - 1)]
    while pending:
        first, last = pending.pop()
        bpm = round(60 * (last - first) / (times[last] - times[first]), bpm_decimals)
        errors = np.abs(times[first:last] - times[first] - np.arange(last - first) * 60 / bpm)
        if errors.max() <= tolerance:
            yield first, bpm
        else:
            split = first + int(errors.argmax())
            pending += [(split, last), (first, split)]


def encode_midi(result: Segmentation) -> bytes:
    """Return a MIDI file without notes, whose bars and markers line up with the recording."""
    import mido

    track, previous_tick = mido.MidiTrack(), 0
    for tick, message_type, fields in sorted(_list_midi_events(result), key=lambda event: event[0]):
        track.append(mido.MetaMessage(message_type, time=tick - previous_tick, **fields))
        previous_tick = tick
    stream = io.BytesIO()
    file = mido.MidiFile(ticks_per_beat=_TICKS_PER_QUARTER, charset="utf-8", tracks=[track])
    file.save(file=stream)
    return stream.getvalue()


def _list_midi_events(result: Segmentation) -> Iterator[_MidiEvent]:
    grid = _extend_grid(_build_beat_grid(result), result.duration)
    first, lead_in = _choose_lead_in(grid)
    times, positions, bar_lengths = (column[first:] for column in grid[:3])
    lead_in_ticks = 4 * _TICKS_PER_QUARTER * lead_in[0] // lead_in[1] if lead_in else 0
    ticks = lead_in_ticks + _TICKS_PER_QUARTER * np.arange(len(times))

    segments = _fit_tempo_segments(times, _MIDI_TOLERANCE_SECONDS, bpm_decimals=9)
    tempos = [(int(ticks[index]), round(60e6 / bpm)) for index, bpm in segments]
    bars = np.flatnonzero(positions == 1)
    signatures = [(int(ticks[index]), (int(bar_lengths[index]), 4)) for index in bars]
    if lead_in:
        tempos.insert(0, (0, round(1e6 * times[0] * _TICKS_PER_QUARTER / lead_in_ticks)))
        signatures.insert(0, (0, lead_in))
        times, ticks = np.append(0, times), np.append(0, ticks)
    for tick, microseconds in _drop_repeated_values(tempos):
        yield tick, "set_tempo", {"tempo": microseconds}
    for tick, (numerator, denominator) in _drop_repeated_values(signatures):
        yield tick, "time_signature", {"numerator": numerator, "denominator": denominator}
    boundaries = np.where(result.times > 0, np.interp(result.times, times, ticks), 0)
    *starts, end = np.rint(boundaries).astype(int).tolist()
    for tick, label in zip(starts, result.labels, strict=True):
        yield tick, "marker", {"text": label}
    yield end, "end_of_track", {}


def _drop_repeated_values[Value](events: list[tuple[int, Value]]) -> list[tuple[int, Value]]:
    return events[:1] + [event for previous, event in pairwise(events) if event[1] != previous[1]]


def _extend_grid(grid: _BeatGrid, duration: float) -> _BeatGrid:
    """Continue the first tempo and metre back to 0 s, and the last ones past `duration`."""
    times, positions, bar_lengths, period = grid
    if not len(times):
        times, positions, bar_lengths = (
            np.zeros(1),
            np.ones(1, int),
            np.full(1, _DEFAULT_BEATS_PER_BAR),
        )
    first_period = period or float(np.median(np.diff(times[:4])))
    last_period = period or float(np.median(np.diff(times[-4:])))
    before = np.arange(-int((times[0] + _MAX_START_SHIFT_SECONDS) / first_period), 0)
    missing_count = int(max(duration - times[-1], 0) / last_period)
    after = np.arange(1, missing_count + 2 * _MAX_BEATS_PER_BAR + 1)
    return _BeatGrid(
        np.concatenate((times[0] + first_period * before, times, times[-1] + last_period * after)),
        np.concatenate(
            (
                (positions[0] - 1 + before) % bar_lengths[0] + 1,
                positions,
                (positions[-1] - 1 + after) % bar_lengths[-1] + 1,
            )
        ),
        np.pad(bar_lengths, (len(before), len(after)), "edge"),
        period,
    )


def _choose_lead_in(grid: _BeatGrid) -> tuple[int, tuple[int, int] | None]:
    """Return the index of the downbeat after the lead-in bar, and that bar's time signature.

    The signature keeps the lead-in near the song's tempo, since some programs read only the
    first tempo. A lead-in that is too short for that absorbs the bar after it.
    """
    for index in np.flatnonzero(grid.positions == 1)[:2].tolist():
        if abs(grid.times[index]) <= _MAX_START_SHIFT_SECONDS:
            return index, None
        beat_count = max(grid.times[index], 1e-6) / np.diff(grid.times[index : index + 2]).item()
        signatures = [
            (int(np.clip(round(beat_count * denominator / 4), 1, 255)), denominator)
            for denominator in _LEAD_IN_DENOMINATORS
        ]
        errors = np.abs([4 * top / bottom / beat_count - 1 for top, bottom in signatures])
        best = int(errors.clip(_PREFERRED_LEAD_IN_ERROR).argmin())
        if beat_count >= _MIN_LEAD_IN_BEATS and errors[best] <= _MAX_LEAD_IN_ERROR:
            break
    return index, signatures[best]


def format_rekordbox_xml(results: Iterable[Segmentation]) -> str:
    """Return a collection with each song's beat grid and memory cues, and a playlist of them."""
    songs = {get_audio_location(result): result for result in results}
    root = ElementTree.Element("DJ_PLAYLISTS", Version="1.0.0")
    _add_element(root, "PRODUCT", Name="msaf_skip", Version=__version__, Company="")
    collection = _add_element(root, "COLLECTION", Entries=len(songs))
    playlists = _add_element(root, "PLAYLISTS")
    playlist = _add_element(
        _add_element(playlists, "NODE", Type=_ROOT_NODE, Name="ROOT", Count=1),
        "NODE",
        Type=_PLAYLIST_NODE,
        Name="msaf_skip",
        KeyType=_KEY_BY_TRACK_ID,
        Entries=len(songs),
    )
    for track_id, (audio, result) in enumerate(songs.items(), 1):
        _add_track(collection, track_id, audio, result)
        _add_element(playlist, "TRACK", Key=track_id)
    _warn_about_rekordbox_limits(songs)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def get_audio_location(result: Segmentation) -> Path:
    """Return the absolute path by which Rekordbox identifies a song."""
    audio = require_audio_path(result, "Rekordbox XML")
    if not (audio.is_absolute() or is_file(audio)):
        raise MsafSkipError(
            f"{audio}: file not found, and Rekordbox XML needs its path; pass audio="
        )
    return audio.parent.resolve() / audio.name


def _warn_about_rekordbox_limits(songs: dict[Path, Segmentation]) -> None:
    if names := [path.name for path in songs if path.suffix.lower() not in _REKORDBOX_SUFFIXES]:
        logger.warning(
            "%s: Rekordbox cannot load this audio format; convert to FLAC, WAV, AIFF, MP3 or AAC "
            "and export again",
            format_truncated_list(names),
        )
    if names := [path.name for path, song in songs.items() if len(song.labels) > _MAX_MEMORY_CUES]:
        logger.warning(
            "%s: Rekordbox keeps %d memory cues per track, so the weakest boundaries have no cue",
            format_truncated_list(names),
            _MAX_MEMORY_CUES,
        )


def _add_track(
    collection: ElementTree.Element, track_id: int, audio: Path, result: Segmentation
) -> None:
    tags, delay = _read_tags_and_encoder_delay(audio)
    grid = _build_beat_grid(result)
    tempos = list(_list_rekordbox_tempos(grid))
    average_bpm = tempos[0][2] if tempos and grid.period else result.bpm or 0
    track = _add_element(
        collection,
        "TRACK",
        TrackID=track_id,
        **{"Name": audio.stem} | tags,
        TotalTime=int(result.duration),
        AverageBpm=f"{average_bpm:.2f}",
        Location=audio.as_uri().replace("file:///", "file://localhost/", 1),
    )
    for index, time, bpm in tempos:
        _add_element(
            track,
            "TEMPO",
            Inizio=f"{max(0, time + delay):.3f}",
            Bpm=f"{bpm:.2f}",
            Metro=f"{grid.bar_lengths[index]}/4",
            Battito=grid.positions[index],
        )
    for index in _select_cue_sections(result):
        _add_element(
            track,
            "POSITION_MARK",
            Name=result.labels[index],
            Type=_CUE_TYPE,
            Start=f"{result.times[index] + delay:.3f}",
            Num=_MEMORY_CUE_NUMBER,
        )


def _list_rekordbox_tempos(grid: _BeatGrid) -> Iterator[tuple[int, float, float]]:
    """Yield the beat index, time and bpm of each tempo or metre change. A bpm has two decimals."""
    if len(grid.times) < 2:
        return
    indices = np.arange(len(grid.times))
    metre_changes = np.flatnonzero(np.diff(grid.bar_lengths)) + 1
    spans = pairwise(sorted({0, *metre_changes.tolist(), len(indices) - 1}))
    if grid.period:
        bpm = round(60 / grid.period, 2)
        # Rounding the tempo displaces the beats least if the grid pivots about its middle.
        times = grid.times.mean() + (indices - indices.mean()) * 60 / bpm
        yield from ((first, times[first], bpm) for first, _ in spans)
        return
    # The median removes early and late beats, and preserves a drift.
    offsets = grid.times - np.median(np.diff(grid.times)) * indices
    jitter = offsets - _apply_median_filter(offsets, "edge")
    times = grid.times - jitter.clip(-_MAX_JITTER_SECONDS, _MAX_JITTER_SECONDS)
    times = times if (np.diff(times) > 0).all() else grid.times
    for first, last in spans:
        for index, bpm in _fit_tempo_segments(times[first : last + 1], _GRID_TOLERANCE_SECONDS, 2):
            yield first + index, times[first + index], bpm


def _select_cue_sections(result: Segmentation) -> list[int]:
    """Return the indices of the sections that get a memory cue.

    The first section ranks first, then those that change the label, and a silence last. Ties go
    to the boundary's confidence or, without one, to the longer section.
    """
    labels = result.labels
    strengths = np.diff(result.times)[1:] if result.confidences is None else result.confidences
    ranked = sorted(
        range(1, len(labels)),
        key=lambda i: (labels[i] == "silence", labels[i] == labels[i - 1], -strengths[i - 1]),
    )
    return sorted([0, *ranked][:_MAX_MEMORY_CUES])


def _read_tags_and_encoder_delay(audio: Path) -> tuple[dict[str, str], float]:
    """Return a song's tags as track attributes, and the seconds that our decoder trims.

    Rekordbox shows the XML's tags, not the file's. It plays the priming samples of MP3 and AAC,
    so its times are later than ours by the encoder delay.
    """
    import av

    from msaf_skip.audio.decode import open_container, select_audio_stream

    try:
        with open_container(audio) as container:
            stream = select_audio_stream(container, audio)
            # Ogg stores its tags in the stream.
            tags = {
                key.lower(): text for key, text in (stream.metadata | container.metadata).items()
            }
            codec, packet, delay = stream.codec_context, next(container.demux(stream)), 0.0
            if codec.codec.canonical_name in ("mp3", "aac") and packet.has_sidedata("skip_samples"):
                skipped_samples = bytes(packet.get_sidedata("skip_samples"))[:4]
                delay = int.from_bytes(skipped_samples, "little") / codec.sample_rate
    except MsafSkipError, av.FFmpegError:  # The song may be on another machine
        return {}, 0.0
    return {name: tags[tag] for tag, name in _ATTRIBUTES_BY_TAG.items() if tags.get(tag)}, delay


def _add_element(
    parent: ElementTree.Element, tag: str, **attributes: object
) -> ElementTree.Element:
    # XML allows neither control characters nor the surrogates of a file name that is not UTF-8.
    texts = {
        name: collapse_whitespace(str(value)).encode("utf-8", "replace").decode()
        for name, value in attributes.items()
    }
    return ElementTree.SubElement(parent, tag, texts)
