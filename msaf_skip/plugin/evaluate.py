"""Replacements for `msaf.eval`, which score every id against the same references.

The parameters and the metrics are MSAF's.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

import mir_eval
import numpy as np
import pandas as pd

from msaf_skip.annotations.jams_files import read_raw_sections
from msaf_skip.annotations.reader import read_levels
from msaf_skip.annotations.text_exports import Json
from msaf_skip.datasets.layout import Track
from msaf_skip.errors import MsafSkipError
from msaf_skip.plugin import estimations
from msaf_skip.plugin.host import get_msaf_version, load_msaf
from msaf_skip.plugin.run_config import RunConfig
from msaf_skip.plugin.tracks import (
    create_output_guard,
    get_dataset_files,
    get_reference_path,
    iterate_tracks,
    list_dataset_tracks,
    resolve_audio_file,
    resolve_file_struct,
)
from msaf_skip.segmentation import Segmentation
from msaf_skip.util.files import (
    PathLike,
    hash_json,
    is_directory,
    list_directory,
    require_file,
)
from msaf_skip.util.text import format_csv
from msaf_skip.util.types import Array

_INFORMATION_GAIN_BINS = 251


def process(
    in_path: PathLike, save: bool, out_file: PathLike | None, n_jobs: int, **arguments: Any
) -> pd.DataFrame:
    run, path = RunConfig.from_ids(**arguments), Path(in_path)
    if is_directory(path):
        tracks = _list_scored_tracks(path, run)
    else:
        tracks = [resolve_audio_file(require_file(path))]
    if not tracks:
        raise MsafSkipError(f"{in_path}: the data set has no references")
    out_file = out_file or _get_results_path(path, run)
    guard = create_output_guard("out_file", out_file) if save else None
    outcomes = list(iterate_tracks(partial(_score_track, run), tracks, f"scoring {run}", n_jobs))
    scores = pd.DataFrame([row for _, row in outcomes if row])
    scores.attrs["left_out"] = [track.id for track, row in outcomes if not row]
    load_msaf().eval.print_results(scores)
    if guard:  # With an unnamed index column, as MSAF writes it
        guard.write_text(out_file, format_csv(scores.reset_index(names="")))
    return scores


def process_track(file_struct: Any, **arguments: Any) -> Json:
    run = RunConfig.from_ids(**arguments)
    if isinstance(file_struct, str | os.PathLike):
        return _score_track(run, resolve_audio_file(file_struct))
    return _score_track(run, resolve_file_struct(file_struct), Path(file_struct.est_file))


def read_references(audio_path: PathLike, annotator_id: int) -> tuple[Array, list[str]]:
    """Replace MSAF's function, which returns whichever layer is first in the file."""
    file = get_reference_path(resolve_audio_file(audio_path))
    file.stat()  # MSAF expects an OSError for a missing file
    intervals, labels = read_raw_sections(file, annotator_id)["structural"]
    return np.append(intervals[:, 0], intervals[-1, 1]), labels


def _list_scored_tracks(dataset: Path, run: RunConfig) -> list[Track]:
    if run.our_ids:
        return [track for track in list_dataset_tracks(dataset) if track.audio or track.reference]
    # MSAF's ids use its configured directories, and treat a song in two formats as two tracks.
    root = dataset.absolute()
    tracks = [resolve_audio_file(file_struct.audio_file) for file_struct in get_dataset_files(root)]
    ids_with_audio = {track.id for track in tracks}
    return tracks + [
        Track(file.stem, root, None, file)
        for file in list_directory(root / load_msaf().config.dataset.references_dir)
        if file.suffix == ".jams" and file.stem not in ids_with_audio
    ]


def _score_track(run: RunConfig, track: Track, estimations_file: Path | None = None) -> Json:
    file = require_file(get_reference_path(track))
    levels = estimations.load_estimation(track, run, estimations_file)
    references = read_levels(file, annotator=run.annotator_id, audio=levels[0].duration)
    if run.level not in references:
        raise MsafSkipError(f"{file}: no {run.level!r} level, only {' and '.join(references)}")
    try:
        if run.hier:
            return {**_compute_t_measures(list(references.values()), levels), "track_id": track.id}
        # As in MSAF: not extended to the audio's duration, and with the raw values as labels.
        intervals, labels = read_raw_sections(file, run.annotator_id)[run.level]
        return load_msaf().eval.compute_results(
            intervals,
            levels[0].intervals,
            labels,
            levels[0].letters,
            _INFORMATION_GAIN_BINS,
            f"{track.id}.jams",
        )
    except ValueError as error:
        raise MsafSkipError(f"{file}: MSAF cannot score against it: {error}") from error


def _compute_t_measures(references: list[Segmentation], levels: list[Segmentation]) -> Json:
    end = references[0].duration
    estimates = []
    for level in sorted(levels, key=lambda level: len(level.times)):
        starts = level.times[:-1][level.times[:-1] < end]
        estimates.append(np.column_stack([starts, [*starts[1:], end]]))
    scores: Json = {}
    for window in (10, 15):
        values = mir_eval.hierarchy.tmeasure(
            [level.intervals for level in references], estimates, window=window
        )
        # MSAF's column order, in which precision and recall are swapped.
        names = (f"t_recall{window}", f"t_precision{window}", f"t_measure{window}")
        scores.update(zip(names, values, strict=True))
    return scores


def _get_results_path(in_path: Path, run: RunConfig) -> Path:
    """Return a path that is unique to the data set, the run and the MSAF version."""
    source = in_path.resolve()
    reference_key = int(run.annotator_id), run.config.get("level")
    digest = hash_json([str(source), run.identity, *reference_key, get_msaf_version()])[:10]
    ids = f"boundsE{run.boundaries_id}_labelsE{run.labels_id}"
    return Path(load_msaf().config.results_dir, f"results_{source.stem[:60]}_{ids}_{digest}.csv")
