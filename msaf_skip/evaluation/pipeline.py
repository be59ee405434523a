"""The steps of `table1`. Each returns a new `Selection`, and changes none of its arguments.

A track that fails in one step or one system is left out for all systems.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import call
from pathlib import Path
from typing import Any, Self

from msaf_skip import cluster
from msaf_skip.annotations.beat_files import AnnotatedBeats, read_beats
from msaf_skip.annotations.jams_files import read_reference_annotators
from msaf_skip.annotations.reader import validate_audio_duration
from msaf_skip.datasets.layout import Track
from msaf_skip.datasets.leakage import fingerprint_tracks
from msaf_skip.errors import MsafSkipError, format_truncated_list
from msaf_skip.evaluation.cross_validation import assign_folds, search_baseline_spacing, train_folds
from msaf_skip.evaluation.estimates import compute_track_estimates
from msaf_skip.evaluation.result import LeftOut
from msaf_skip.evaluation.scores import score_track
from msaf_skip.evaluation.significance import HUMAN
from msaf_skip.evaluation.systems import HumanSystem, System
from msaf_skip.metrics import Reference, get_beat_times, get_output_types
from msaf_skip.segmentation import Segmentation, validate_duration
from msaf_skip.training.validation import check_song
from msaf_skip.util.files import PathLike, is_file
from msaf_skip.util.parallel import iterate_batch

_DURATION_TOLERANCE_SECONDS = 10
_MAX_NAMES_SHOWN = 10


@dataclass(frozen=True)
class TrackEvaluation:
    """One track's annotations and results. `estimates` is by system name."""

    track: Track
    reference: Reference
    other_annotation: Segmentation | None = None
    warnings: Sequence[str] = ()
    estimates: Mapping[str, Segmentation] = field(default_factory=dict)
    score_records: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True)
class Selection[Item]:
    """The tracks or systems that remain, by name, and those left out. `kind` says which."""

    dataset: Path
    kind: str
    by_name: Mapping[str, Item]
    left_out: Sequence[LeftOut] = ()

    def update_items(self, items: Mapping[str, Item]) -> Self:
        """Return a selection in which `items` are replaced or added."""
        return replace(self, by_name={**self.by_name, **items})

    def exclude_items(self, reasons: Mapping[str, str], *, failed: bool = False) -> Self:
        """Return a selection without the items named in `reasons`. Raise if none remain."""
        entries = [LeftOut(self.kind, name, reason, failed) for name, reason in reasons.items()]
        left_out = [*self.left_out, *entries]
        items = {name: item for name, item in self.by_name.items() if name not in reasons}
        if not items:
            cause = format_truncated_list(sorted(left_out, key=lambda entry: not entry.failed), 1)
            raise MsafSkipError(f"{self.dataset}: nothing to score: {cause}")
        return replace(self, by_name=items, left_out=left_out)


type Evaluations = Selection[TrackEvaluation]
type Systems = Selection[System]


def read_annotations(
    dataset: Path,
    tracks: Sequence[Track],
    *,
    level: str,
    annotator: int,
    check_audio: bool,
    allow_beats_only: bool,
    n_jobs: int,
) -> Evaluations:
    """Read each track's annotations, and keep the tracks that can be scored at `level`."""
    unread = {track.id: TrackEvaluation(track, Reference({}, {})) for track in tracks}
    read = partial(_read_track, annotator=annotator, check_audio=check_audio)
    calls = {track.id: partial(read, track) for track in tracks}
    evaluations = _run_step(
        Selection(dataset, "track", unread), calls, "Reading references", n_jobs
    )
    reasons = {}
    for track_id, evaluation in evaluations.by_name.items():
        reference = evaluation.reference
        if reference.levels and level not in reference.levels:
            reasons[track_id] = f"it has no {level} reference"
        elif not (reference.levels or (reference.beats and allow_beats_only)):
            reasons[track_id] = "it has no reference"
    return evaluations.exclude_items(reasons)


def find_unrunnable_systems(
    systems: Iterable[System], tracks: Sequence[Track], requested: Collection[str]
) -> dict[str, str]:
    """Return, by name, why a system cannot run on `tracks`.

    A system that is not `requested` also cannot run if it would exclude over half of the tracks.
    """
    reasons = {}
    for system in systems:
        candidates = [track for track in tracks if _can_score(system, track)]
        if not candidates:
            reasons[system.name] = "it does not track beats, and the data set has only beats"
            continue
        if system.name not in requested:
            candidates = [track for track in candidates if track.reference] or candidates
        usable_count = sum(not system.list_missing_inputs(track) for track in candidates)
        # Annotation sets often come with part of their audio, so only that part counts.
        total_count = sum(bool(track.audio) for track in candidates) or len(candidates)
        if not usable_count or (system.name not in requested and 2 * usable_count < total_count):
            advice = "; request it by name to score every row on those" if usable_count else ""
            reasons[system.name] = system.explain_missing_inputs(candidates) + advice
    return reasons


def load_systems(
    systems: Sequence[System],
    evaluations: Evaluations,
    *,
    requested: Collection[str],
    cross_validated: Collection[str],
    weights: PathLike | None,
    device: str,
) -> Systems:
    """Keep the systems that can run, and load the weights of those not `cross_validated`."""
    by_name = {system.name: system for system in systems}
    if HUMAN in by_name:
        by_name[HUMAN] = _make_human_system(evaluations)
    reasons = find_unrunnable_systems(by_name.values(), _list_tracks(evaluations), requested)
    is_hierarchical = any(
        "extended" in evaluation.reference.levels for evaluation in evaluations.by_name.values()
    )
    failures = {name: reasons.pop(name) for name in list(reasons) if name in requested}
    for name in [name for name in by_name if name not in reasons | failures]:
        system = by_name[name].enable_hierarchy() if is_hierarchical else by_name[name]
        try:
            by_name[name] = (
                system if name in cross_validated else system.load_weights(weights, device)
            )
        except MsafSkipError as error:
            # A user's directory of weights need not have a file for every network.
            is_absent = weights and not is_file(Path(weights, f"{system.algorithm}.safetensors"))
            (reasons if is_absent and name not in requested else failures)[name] = str(error)
    selection = Selection(evaluations.dataset, "row", by_name)
    return selection.exclude_items(failures, failed=True).exclude_items(reasons)


def exclude_incomplete_tracks(evaluations: Evaluations, systems: Systems) -> Evaluations:
    """Leave out the tracks that lack an input of any system."""
    reasons = {}
    for track in _list_tracks(evaluations):
        applicable = (system for system in systems.by_name.values() if _can_score(system, track))
        if missing := {name for system in applicable for name in system.list_missing_inputs(track)}:
            reasons[track.id] = f"it has no {' and no '.join(sorted(missing))}"
    return evaluations.exclude_items(reasons)


def cross_validate_systems(
    evaluations: Evaluations,
    systems: Systems,
    names: Sequence[str],
    cache_directory: Path,
    *,
    start: PathLike | None,
    seed: int,
    n_jobs: int,
    **settings: Any,
) -> tuple[Evaluations, Systems]:
    """Leave out the tracks that would stop training, and train the named systems by fold."""
    trainees = [systems.by_name[name] for name in names if name in systems.by_name]
    for system in trainees:
        assign_folds(_list_tracks(evaluations), seed)  # Rejects too few songs before any decoding
        calls = {
            track_id: partial(_check_training_track, evaluation, system.algorithm)
            for track_id, evaluation in evaluations.by_name.items()
        }
        evaluations = _run_step(evaluations, calls, "Reading songs", n_jobs)
    settings |= {"seed": seed, "n_jobs": n_jobs}
    tracks = _list_tracks(evaluations)
    trained = {
        system.name: train_folds(
            system, tracks, cache_directory, start=system.weights or start, **settings
        )
        for system in trainees
    }
    return evaluations, systems.update_items(trained)


def add_human_system(systems: Systems, evaluations: Evaluations) -> Systems:
    """Add the other annotator. After `exclude_incomplete_tracks`, that excludes no track."""
    human = _make_human_system(evaluations)
    return systems.update_items({HUMAN: human}) if human.annotations else systems


def run_systems(
    evaluations: Evaluations, systems: Systems, cache_directory: Path, n_jobs: int
) -> Evaluations:
    """Add each system's estimate to each track."""

    def run_group(evaluations: Evaluations, in_main_process: bool) -> Evaluations:
        calls = {}
        for track_id, evaluation in evaluations.by_name.items():
            group = [
                system.restrict_to_track(evaluation.track)
                for system in systems.by_name.values()
                if system.runs_in_main_process == in_main_process
                and _can_score(system, evaluation.track)
                and not system.list_missing_inputs(evaluation.track)
            ]
            if group:
                calls[track_id] = partial(
                    _estimate_track, evaluation, group, list(systems.by_name), cache_directory
                )
        return _run_step(evaluations, calls, "Segmenting", 1 if in_main_process else n_jobs)

    # Users' functions are the likeliest to fail, so they run first.
    with cluster.connect(None):
        evaluations = run_group(evaluations, in_main_process=True)
    return run_group(evaluations, in_main_process=False)


def tune_baseline(evaluations: Evaluations, systems: Systems) -> tuple[Evaluations, Systems]:
    """Replace `baseline` and its estimates with those of the best spacing."""
    items = {
        name: item for name, item in evaluations.by_name.items() if "baseline" in item.estimates
    }
    baseline, estimates = search_baseline_spacing(
        {name: item.reference.levels["structural"] for name, item in items.items()},
        {name: item.estimates["baseline"].duration for name, item in items.items()},
    )
    tuned = {
        name: replace(item, estimates={**item.estimates, "baseline": estimates[name]})
        for name, item in items.items()
    }
    return evaluations.update_items(tuned), systems.update_items({"baseline": baseline})


def score_systems(
    evaluations: Evaluations,
    systems: Systems,
    cache_directory: Path,
    *,
    levels: Sequence[str],
    l_measure: bool | None,
    n_jobs: int,
) -> tuple[Evaluations, Systems]:
    """Add the score records to each track, and leave out the systems and tracks with no score."""
    output_types: dict[str, set[str]] = {name: set() for name in systems.by_name}
    for evaluation in evaluations.by_name.values():
        for name, estimate in evaluation.estimates.items():
            output_types[name] |= get_output_types(estimate)
    if l_measure is None:  # It is slow, so the human row alone does not enable it
        l_measure = any("levels" in output_types[name] for name in output_types if name != HUMAN)
    if not l_measure or len(levels) == 1:
        output_types = {name: types - {"levels"} for name, types in output_types.items()}
    calls = {
        track_id: partial(_score_evaluation, evaluation, output_types, levels, cache_directory)
        for track_id, evaluation in evaluations.by_name.items()
    }
    evaluations = _run_step(evaluations, calls, "Scoring", n_jobs)
    scored_names = {record["algorithm"] for record in _list_score_records(evaluations)}
    unscored_systems = {
        name: "the data set has no annotations for its output, which has "
        + ("no beats" if "boundaries" in output_types[name] else "only beats")
        for name in systems.by_name
        if name not in scored_names | {HUMAN}
    }
    unscored_tracks = {
        track_id: "it has no reference" if not item.reference.levels else "it has no beats"
        for track_id, item in evaluations.by_name.items()
        if not item.score_records
    }
    systems = systems.exclude_items(unscored_systems, failed=True)
    return evaluations.exclude_items(unscored_tracks), systems


def flag_training_tracks(
    evaluations: Evaluations, systems: Systems, cache_directory: Path, n_jobs: int
) -> list[dict[str, Any]]:
    """Return all score records, with `in_training` set if the system trained on the track."""
    tracks = _list_tracks(evaluations)
    fingerprints = {}
    if any(system.audio_fingerprints for system in systems.by_name.values()):
        values = fingerprint_tracks(tracks, cache_directory, n_jobs)
        fingerprints = dict(zip(evaluations.by_name, values, strict=True))
    training_ids = {
        name: system.find_training_tracks(tracks, fingerprints)
        for name, system in systems.by_name.items()
    }
    return [
        record | {"in_training": record["track_id"] in training_ids[record["algorithm"]]}
        for record in _list_score_records(evaluations)
    ]


def list_warnings(evaluations: Evaluations, systems: Systems, levels: Sequence[str]) -> list[str]:
    """Describe possible problems with the tracks and systems that were scored."""
    tracks = _list_tracks(evaluations)
    warnings = [
        text for system in systems.by_name.values() for text in system.list_warnings(tracks)
    ]
    level_counts = {name: len(item.reference.levels) for name, item in evaluations.by_name.items()}
    flat_ids = [track_id for track_id, count in level_counts.items() if count == 1]
    if len(levels) > 1 and flat_ids and max(level_counts.values()) > 1:
        names = format_truncated_list(flat_ids, _MAX_NAMES_SHOWN)
        warnings.append(f"No extended reference, so not in that level: {names}.")
    for track_id, evaluation in evaluations.by_name.items():
        warnings += evaluation.warnings
        duration = next(iter(evaluation.estimates.values())).duration
        expected = evaluation.reference.duration
        if not evaluation.reference.levels:  # The beats may end long before the audio
            expected = max(expected, duration)
        try:
            subject = f"{track_id} and its reference"
            validate_duration(duration, expected, _DURATION_TOLERANCE_SECONDS, subject)
        except MsafSkipError as error:
            warnings.append(f"{error}.")
    return warnings


def _run_step(
    evaluations: Evaluations,
    calls: Mapping[str, Callable[[], TrackEvaluation]],
    title: str,
    n_jobs: int,
) -> Evaluations:
    """Replace each track in `calls` with its call's result, and leave out those that fail."""
    if not calls:
        return evaluations
    results, failures = {}, {}
    outcomes = iterate_batch(call, list(calls.values()), title=title, n_jobs=n_jobs)
    for track_id, outcome in zip(calls, outcomes, strict=True):
        if isinstance(outcome, MsafSkipError):
            failures[track_id] = str(outcome)
        else:
            results[track_id] = outcome
    return evaluations.update_items(results).exclude_items(failures, failed=True)


def _read_track(track: Track, annotator: int, check_audio: bool) -> TrackEvaluation:
    if not track.reference:
        return TrackEvaluation(track, Reference({}, {}, _read_annotated_beats(track)))
    other_annotator = 0 if annotator else 1
    parsed = read_reference_annotators(track.reference, (annotator, other_annotator))
    levels, intervals, _ = parsed[annotator]
    if check_audio:
        validate_audio_duration(levels["structural"], track.audio, track.reference)
    other_annotation = None
    if other_annotator in parsed:
        other_levels = parsed[other_annotator].levels
        other_annotation = replace(
            other_levels["structural"], extended=other_levels.get("extended")
        )
    try:
        beats, warnings = _read_annotated_beats(track), []
    except MsafSkipError as error:
        beats, warnings = None, [f"{error}; so {track.id} has no beat scores."]
    return TrackEvaluation(track, Reference(levels, intervals, beats), other_annotation, warnings)


def _read_annotated_beats(track: Track) -> AnnotatedBeats | None:
    beats = read_beats(path) if (path := track.beats) else None
    return beats if beats and len(get_beat_times(beats)) else None


def _check_training_track(evaluation: TrackEvaluation, algorithm: str) -> TrackEvaluation:
    check_song(evaluation.track, algorithm)
    return evaluation


def _estimate_track(
    evaluation: TrackEvaluation,
    systems: Sequence[System],
    name_order: Sequence[str],
    cache_directory: Path,
) -> TrackEvaluation:
    duration = evaluation.reference.duration
    estimates = compute_track_estimates(systems, evaluation.track, duration, cache_directory)
    estimates |= evaluation.estimates
    return replace(
        evaluation, estimates={name: estimates[name] for name in name_order if name in estimates}
    )


def _score_evaluation(
    evaluation: TrackEvaluation,
    output_types: Mapping[str, Collection[str]],
    levels: Sequence[str],
    cache_directory: Path,
) -> TrackEvaluation:
    reference, estimates = evaluation.reference, evaluation.estimates
    records = score_track(reference, estimates, output_types, levels, cache_directory)
    return replace(evaluation, score_records=records)


def _can_score(system: System, track: Track) -> bool:
    """Return False if `track` has only beat annotations and `system` tracks no beats."""
    return bool(track.reference) or system.may_track_beats


def _make_human_system(evaluations: Evaluations) -> HumanSystem:
    annotations = {name: item.other_annotation for name, item in evaluations.by_name.items()}
    return HumanSystem(annotations={name: value for name, value in annotations.items() if value})


def _list_tracks(evaluations: Evaluations) -> list[Track]:
    return [evaluation.track for evaluation in evaluations.by_name.values()]


def _list_score_records(evaluations: Evaluations) -> list[dict[str, Any]]:
    return [
        {"track_id": track_id, **record}
        for track_id, evaluation in evaluations.by_name.items()
        for record in evaluation.score_records
    ]
