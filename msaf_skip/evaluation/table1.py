"""`table1`: a benchmark of any algorithms, named after Table 1 of Montecchio et al. (2020)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from msaf_skip.datasets.layout import list_tracks
from msaf_skip.detectors.weights import SHIPPED
from msaf_skip.errors import MsafSkipError, make_invalid_choice_error
from msaf_skip.evaluation import pipeline
from msaf_skip.evaluation.columns import add_published_scores, parse_score_names
from msaf_skip.evaluation.cross_validation import PAPER_CROSS_VALIDATED_ID
from msaf_skip.evaluation.estimates import MSAF_LIBRARIES, get_library_versions
from msaf_skip.evaluation.formatting import CACHE_DIRECTORY_NAME, list_table_paths, write_table1
from msaf_skip.evaluation.result import Table1, find_msaf_version
from msaf_skip.evaluation.saved_estimates import SavedSystem
from msaf_skip.evaluation.scores import build_per_track_frame, summarize_scores
from msaf_skip.evaluation.systems import (
    Specs,
    System,
    check_names_distinct,
    list_default_systems,
    parse_systems,
)
from msaf_skip.segmentation import LEVELS
from msaf_skip.util.files import PathLike, get_status, write_text
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.version import __version__


def table1(
    dataset: PathLike,
    out_dir: PathLike,
    *,
    algorithms: Specs | None = None,
    estimates: Mapping[str, PathLike] | None = None,
    weights: PathLike | None = None,
    annotator: int = 0,
    human: bool = True,
    level: str | None = None,
    l_measure: bool | None = None,
    scores: Sequence[str] | str | None = None,
    cross_validate: bool | Sequence[str] = False,
    fine_tune: bool = False,
    fold_schedule: Mapping[str, Any] | None = None,
    search_baseline: bool = False,
    published: bool = False,
    function_cache_key: str | None = None,
    note: str = "",
    seed: int = 0,
    device: str = "cpu",
    overwrite: bool = False,
    n_jobs: int = -1,
) -> Table1:
    """Run and score algorithms on the same tracks, and write the table. The data set is only read.

    Parameters
    ----------
    dataset : path
        A directory with `references/` or `beats/`, and any of `audio/`, `skip_profiles/` and
        `analyses/`.
    out_dir : path
        The directory for `table1.csv`, `.md`, `.tex` and `.json`, `per_track.csv`,
        `comparisons.csv`, `left_out.csv`, and the cache that a later run resumes from.
    algorithms : list or dict, optional
        The rows, or the rows by name. Each is a function from an audio file's path to times, or to
        times and labels; ``"package.module:function"``; or one of our ids or MSAF's, written
        ``"ID[+LABELLER][,SETTING=VALUE...][@WEIGHTS]"``. If `estimates` is not given either, the
        rows are our detectors and the paper's baselines, where the data set has their inputs.
    estimates : dict, optional
        More rows: by name, a directory with a file of saved sections or beats for each track.
    weights : path, optional
        A directory of ``<id>.safetensors`` that replace the shipped weights.
    annotator : int
        The index of the annotator whose references are used, from 0.
    human : bool
        Add a row for the other annotator, on the tracks that have one.
    level : {"structural", "extended"}, optional
        Score only this level, which disables the L-measure.
    l_measure : bool, optional
        Compute the L-measure, which is slow. By default it is computed if an algorithm estimates
        two levels or `scores` names it.
    scores : list of str, optional
        The columns of the printed and typeset tables, or "all". The CSV files have every score.
    cross_validate : bool or list of str
        Train networks on this data set in 5 folds: all those in `algorithms`, or the rows with
        these names. Without `algorithms`, train `skipprofile-nn`, as the paper does.
    fine_tune : bool
        Start each fold from `weights` or the shipped weights. A row with ``@WEIGHTS`` always starts
        from those.
    fold_schedule : dict, optional
        The `steps` or `paper_schedule` argument of `train`, for each fold.
    search_baseline : bool
        Give `baseline` the spacing that scores best on this data set, as the paper does.
    published : bool
        Add columns with the paper's scores.
    function_cache_key : str, optional
        Cache the estimates of functions and of other packages' algorithms under this key, such as a
        checkpoint's name. Change it whenever their code or data changes. By default they run every
        time.
    note : str
        A caption for every exported table, such as "Generated songs".
    seed : int
        The seed of the intervals, the p-values, the folds and their training.
    device : str
        The device on which our networks run.
    overwrite : bool
        Also replace edited files, and another data set's table.
    n_jobs : int
        The number of processes; -1 uses every core. Functions run in the calling process.

    Returns
    -------
    Table1
        A track or row that cannot be scored does not raise, but is listed in `left_out`.

    Examples
    --------
    >>> table = table1("dataset", "results", algorithms=["olda", my_function])  # doctest: +SKIP
    >>> table.summary, table.comparisons  # doctest: +SKIP
    >>> table1("dataset", "results", estimates={"rival": "predictions"})  # doctest: +SKIP
    """
    score_names = parse_score_names(scores)
    if level not in (None, *LEVELS):
        raise make_invalid_choice_error("level", level, LEVELS)
    levels = [level] if level else LEVELS
    if weights is not None and not get_status(weights):
        raise MsafSkipError(f"weights={weights}: no such directory")
    tracks = list_tracks(dataset)
    requested = parse_systems(algorithms or []) + [
        SavedSystem.from_directory(name, directory, tracks)
        for name, directory in (estimates or {}).items()
    ]
    candidates = _list_candidate_systems(requested, search_baseline, function_cache_key)
    cross_validated = _list_cross_validated_names(candidates, cross_validate, bool(requested))
    if not cross_validated and (fine_tune or fold_schedule):
        options = {"fine_tune": True} if fine_tune else fold_schedule or {}
        settings = ", ".join(f"{name}={value}" for name, value in options.items())
        raise MsafSkipError(f"{settings} requires cross_validate=True")
    guard = OverwriteGuard([dataset], overwrite=overwrite)
    guard.check_writable(*list_table_paths(Path(out_dir)))
    cache_directory = Path(out_dir, CACHE_DIRECTORY_NAME)

    evaluations = pipeline.read_annotations(
        Path(dataset),
        tracks,
        level=levels[0],
        annotator=annotator,
        check_audio=any(system.opens_audio for system in candidates),
        allow_beats_only=levels[0] == "structural" and not cross_validated,
        n_jobs=n_jobs,
    )
    systems = pipeline.load_systems(
        candidates,
        evaluations,
        requested={*(system.name for system in requested), *cross_validated},
        cross_validated=cross_validated,
        weights=weights,
        device=device,
    )
    evaluations = pipeline.exclude_incomplete_tracks(evaluations, systems)
    # This also detects a read-only `out_dir` before the slow steps.
    write_text(cache_directory / ".gitignore", "*\n")
    evaluations, systems = pipeline.cross_validate_systems(
        evaluations,
        systems,
        cross_validated,
        cache_directory,
        start=(weights or SHIPPED) if fine_tune else None,
        seed=seed,
        device=device,
        n_jobs=n_jobs,
        **fold_schedule or {},
    )
    if human:
        systems = pipeline.add_human_system(systems, evaluations)
    evaluations = pipeline.run_systems(evaluations, systems, cache_directory, n_jobs)
    if search_baseline and "baseline" in systems.by_name:
        evaluations, systems = pipeline.tune_baseline(evaluations, systems)
    if l_measure is None and "L_measure" in score_names:
        l_measure = True
    evaluations, systems = pipeline.score_systems(
        evaluations, systems, cache_directory, levels=levels, l_measure=l_measure, n_jobs=n_jobs
    )
    records = pipeline.flag_training_tracks(evaluations, systems, cache_directory, n_jobs)
    per_track = build_per_track_frame(records)
    summary = summarize_scores(per_track, systems.by_name.values(), seed)

    results = {track_id: dict(item.estimates) for track_id, item in evaluations.by_name.items()}
    versions = {"msaf_skip": __version__, **get_library_versions((*MSAF_LIBRARIES, "mir_eval"))}
    table = Table1(
        dataset=Path(dataset).absolute(),
        summary=add_published_scores(summary) if published else summary,
        per_track=per_track,
        estimates=results,
        left_out=[*systems.left_out, *evaluations.left_out],
        warnings=pipeline.list_warnings(evaluations, systems, levels),
        note=note,
        annotator=annotator,
        # The version that ran differs from the installed one if a checkout is on the path.
        versions=versions | {"msaf": find_msaf_version(results) or versions["msaf"]},
        scores=score_names,
        seed=seed,
    )
    write_table1(table, Path(out_dir), guard)
    return table


def _list_candidate_systems(
    requested: Sequence[System], search_baseline: bool, function_cache_key: str | None
) -> list[System]:
    systems = list(requested) or list_default_systems()
    has_baseline = any(system.name == system.algorithm == "baseline" for system in systems)
    if search_baseline and not has_baseline:
        systems += parse_systems("baseline")
    check_names_distinct(systems)
    return [replace(system, function_cache_key=function_cache_key) for system in systems]


def _list_cross_validated_names(
    systems: Sequence[System], cross_validate: bool | Sequence[str], are_requested: bool
) -> list[str]:
    if not cross_validate:
        return []
    trainable = [system.name for system in systems if system.is_trainable]
    if not trainable:
        raise MsafSkipError("cross_validate=True requires one of our networks as a row")
    if isinstance(cross_validate, bool):
        return trainable if are_requested else [PAPER_CROSS_VALIDATED_ID]
    names = [cross_validate] if isinstance(cross_validate, str) else list(cross_validate)
    for name in set(names) - set(trainable):
        raise make_invalid_choice_error("row to cross-validate", name, trainable)
    return names
