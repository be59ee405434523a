"""One song's files in the report: a script with its HTML, its audio and its spectrogram."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from msaf_skip.annotations.reader import read_levels
from msaf_skip.audio.encode import write_browser_audio
from msaf_skip.datasets.layout import Track
from msaf_skip.detectors.song import Song
from msaf_skip.display.plot import assign_section_colours
from msaf_skip.errors import MsafSkipError
from msaf_skip.evaluation.estimates import compute_track_estimates
from msaf_skip.evaluation.significance import HUMAN
from msaf_skip.evaluation.systems import System
from msaf_skip.report.loss_formatting import format_loss_cells, summarize_losses
from msaf_skip.report.rendering import (
    build_skip_plot,
    format_curve_polygon,
    format_section_gradient,
    render_template,
    write_spectrogram,
)
from msaf_skip.segmentation import LABELS, LEVELS, Segmentation, make_default_labels
from msaf_skip.skips.losses import MIN_STREAMS, Trend, section_losses
from msaf_skip.skips.profile import read_profile
from msaf_skip.util.files import hash_file, write_text

LABEL_COLOURS = dict(
    zip(
        LABELS,
        assign_section_colours(Segmentation(np.arange(len(LABELS) + 1), list(LABELS))),
        strict=True,
    )
)

type TrackScores = Mapping[str, Mapping[str, tuple[float, float]]]
"""One track's inner F at 0.5 s and at 3 s, by algorithm and then by level."""

_REFERENCE = "reference"
# A boundary on a downbeat may be timed this much after it.
_DOWNBEAT_TOLERANCE_SECONDS = 0.1
# Sections whose tempos are within this ratio are shown as one tempo.
_MAX_STEADY_TEMPO_RATIO = 1.04
# With fewer of its bars at the most common length, a song's metre is shown as "mostly".
_MIN_STEADY_METRE_FRACTION = 0.9
_NO_LISTENERS_MESSAGE = (
    "The skip profile has no listeners column, so the fraction lost in each section is unknown."
)


@dataclass(frozen=True, eq=False)
class SongTask:
    """A song to render. Without the `estimates` of a Table 1, every one of `systems` is run.

    `featured` names the algorithm that is drawn on the spectrogram.
    """

    track: Track
    featured: str
    systems: dict[str, System]
    estimates: dict[str, Segmentation] = field(default_factory=dict)
    scores: TrackScores = field(default_factory=dict)
    annotator: int = 0


@dataclass(frozen=True)
class SongListItem:
    """A song in the page's list, and the names of the files that were written for it."""

    name: str
    key: str
    duration: float
    gradient: str
    score: float | None
    file_names: list[str]


@dataclass(frozen=True)
class _Lane:
    """A row of sections on the time axis. `algorithm` is None for the reference.

    `levels` are those at which Table 1 scores these boundaries, and `scores` is keyed by them.
    """

    title: str
    algorithm: str | None
    levels: tuple[str, ...]
    sections: list[dict[str, Any]]
    scores: dict[str, tuple[float, float]]


def write_song(
    task: SongTask, trend: Trend, files_directory: Path, cache_directory: Path
) -> SongListItem:
    """Write a song's files to `files_directory`, each named by the song's key."""
    track = task.track
    key = _compute_song_key(track)
    song = Song.from_track(track)
    mel = song.recording.mel_spectrogram if track.audio else None
    estimates = _get_estimates(task, song, cache_directory)
    featured = estimates.pop(task.featured)
    reference = _read_reference(task, song)
    # Pairs, since an algorithm may itself be named "reference".
    results = [(task.featured, featured), *reference, *estimates.items()]
    duration = song.duration if track.audio else max(result.duration for _, result in results)
    listener_context = _build_listener_context(track, featured, duration, trend)
    file_names = {}
    if track.audio and mel is not None:
        file_names["audio"] = write_browser_audio(track.audio, duration, files_directory / key).name
        file_names["spectrogram"] = f"{key}.jpg"
        write_spectrogram(mel, duration, files_directory / file_names["spectrogram"])
    lanes = [lane for name, result in results for lane in _build_lanes(name, result, task.scores)]
    html = render_template(
        "song.html",
        name=track.id,
        duration=duration,
        urls={kind: f"{files_directory.name}/{name}" for kind, name in file_names.items()},
        algorithm=task.featured,
        lanes=lanes,
        other_algorithms=list(estimates),
        human=HUMAN,
        label_colours=LABEL_COLOURS,
        rhythm=_build_rhythm_context(results),
        likelihood=featured.curve and format_curve_polygon(featured.curve),
        trained_on=featured.provenance.get("trained_on"),
        is_missing_weights=not featured.curve and featured.algorithm == task.featured,
        **listener_context,
    )
    # A script, since a file: page may load scripts but may not use fetch.
    write_text(files_directory / f"{key}.js", f"showSong({json.dumps(key)}, {json.dumps(html)});\n")
    score = next(
        (at_3_seconds for _, at_3_seconds in task.scores.get(task.featured, {}).values()), None
    )
    gradient = format_section_gradient(featured)
    return SongListItem(
        track.id, key, duration, gradient, score, [f"{key}.js", *file_names.values()]
    )


def _compute_song_key(track: Track) -> str:
    """Hash the audio and the id. Browsers store corrections under this key: do not change it."""
    identity = f"{hash_file(track.audio) if track.audio else ''}{track.id}"
    return hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()[:16]


def _get_estimates(task: SongTask, song: Song, cache_directory: Path) -> dict[str, Segmentation]:
    """Return every algorithm's result by name. The featured one has its curve, if it can."""
    compute_estimates = partial(
        compute_track_estimates, track=task.track, cache_directory=cache_directory, song=song
    )
    if not task.estimates:
        systems = task.systems | {task.featured: task.systems[task.featured].enable_hierarchy()}
        return compute_estimates(list(systems.values()), reference_duration=song.duration)
    scored, system = task.estimates[task.featured], task.systems.get(task.featured)
    # A saved table has no curves. Only the weights that were scored may recompute one.
    weights_hash = scored.provenance.get("weights_sha256")
    if not scored.curve and system and weights_hash and weights_hash == system.weights_sha256:
        (recomputed,) = compute_estimates([system], reference_duration=song.duration).values()
        scored = replace(scored, curve=recomputed.curve)
    return task.estimates | {task.featured: scored}


def _read_reference(task: SongTask, song: Song) -> list[tuple[str | None, Segmentation]]:
    """Return the reference under the algorithm None, or nothing if the track has none."""
    track = task.track
    if track.reference is None:
        return []
    duration = song.duration if track.audio or not task.estimates else None
    structural, *finer = read_levels(
        track.reference, annotator=task.annotator, audio=duration
    ).values()
    return [(None, replace(structural, extended=finer[0] if finer else None))]


def _build_lanes(
    algorithm: str | None, result: Segmentation, scores: TrackScores
) -> Iterator[_Lane]:
    """Yield a lane for each level. A result with one level is scored at both."""
    title = f"{algorithm} (algorithm)" if algorithm == _REFERENCE else algorithm or _REFERENCE
    scores_by_level = scores.get(algorithm, {}) if algorithm else {}
    layouts = [(title, result, LEVELS[:1] if result.extended else LEVELS)]
    if result.extended:
        layouts.append((f"{title} (phrases)", result.extended, LEVELS[1:]))
    for lane_title, segmentation, levels in layouts:
        lane_scores = {
            level: scores_by_level[level] for level in levels if level in scores_by_level
        }
        yield _Lane(lane_title, algorithm, levels, _describe_sections(segmentation), lane_scores)


def _describe_sections(result: Segmentation) -> list[dict[str, Any]]:
    blanks = [""] * len(result.labels)
    confidences = result.label_confidences
    label_pairs = zip(result.labels, make_default_labels(len(blanks)), strict=True)
    columns = {
        "start": result.times[:-1].tolist(),
        "end": result.times[1:].tolist(),
        "label": result.labels,
        "is_unnamed": [label == default for label, default in label_pairs],
        "letter": result.letters or blanks,
        "colour": assign_section_colours(result),
        "confidence": blanks if confidences is None else [f"{value:.0%}" for value in confidences],
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _build_rhythm_context(results: list[tuple[str | None, Segmentation]]) -> dict[str, Any] | None:
    """Describe the beats of the first result that has any, in the sections of `results[0]`."""
    algorithm, tracked = next((pair for pair in results if pair[1].bpm), results[0])
    if not tracked.bpm:
        return None
    rhythm = replace(results[0][1], beats=tracked.beats, beat_positions=tracked.beat_positions)
    section_bpms = rhythm.section_bpms
    known_bpms = [bpm for bpm in section_bpms if bpm] or [tracked.bpm]
    is_tempo_steady = max(known_bpms) <= min(known_bpms) * _MAX_STEADY_TEMPO_RATIO
    bar_lengths = np.diff(np.flatnonzero(rhythm.beat_positions == 1))
    regular_bar_count = np.count_nonzero(bar_lengths == rhythm.beats_per_bar)
    first_bars = np.searchsorted(rhythm.downbeats, rhythm.times - _DOWNBEAT_TOLERANCE_SECONDS)
    return {
        "source": algorithm or f"the {_REFERENCE}",
        "bpm": rhythm.bpm,
        "section_bpms": None if is_tempo_steady else section_bpms,
        "beats": rhythm.beats.round(3).tolist(),
        "downbeats": rhythm.downbeats.round(3).tolist(),
        "beats_per_bar": rhythm.beats_per_bar,
        "is_metre_steady": regular_bar_count >= _MIN_STEADY_METRE_FRACTION * len(bar_lengths),
        "bar_counts": np.diff(first_bars).tolist(),
    }


def _build_listener_context(
    track: Track, featured: Segmentation, duration: float, trend: Trend
) -> dict[str, Any]:
    """Describe the skips and, if the profile has listener counts, each section's losses."""
    if track.skip_profile is None:
        return {}
    profile = read_profile(track.skip_profile)
    skips = profile.fitted_to(duration, str(track.skip_profile)).skips
    context: dict[str, Any] = {"skips": build_skip_plot(skips)}
    if profile.listeners is None:
        return context | {"loss_error": _NO_LISTENERS_MESSAGE}
    try:
        # The message must not contain the profile's path, since a report may be shared.
        losses = section_losses(profile, featured, trend, name="The skip profile")
    except MsafSkipError as error:
        return context | {"loss_error": f"{error}."}
    signs = (losses["adjusted_excess_low"] > 0).astype(int) - (losses["adjusted_excess_high"] < 0)
    # One listener who leaves a section that nobody else reached would otherwise be the headline.
    eligible = losses[losses["reached"] >= MIN_STREAMS]
    return context | {
        "losses": format_loss_cells(losses),
        "excess_classes": [("below", "", "above")[sign + 1] for sign in signs],
        "has_comparison": losses["excess"].notna().any(),
        "min_listeners": MIN_STREAMS,
        "eligible_count": len(eligible),
        "largest_loss_index": eligible["share"].idxmax() if eligible["left"].any() else None,
        "summary": summarize_losses(losses),
    }
