"""Per-track scores from estimates, and their means and confidence intervals."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from msaf_skip.errors import MsafSkipError
from msaf_skip.evaluation.columns import SCORES
from msaf_skip.evaluation.estimates import get_library_versions, serialize_estimate
from msaf_skip.evaluation.significance import compute_bootstrap_interval, iterate_complete_blocks
from msaf_skip.evaluation.systems import System
from msaf_skip.metrics import Reference, compute_l_measure, score_estimate
from msaf_skip.segmentation import LEVELS, Segmentation
from msaf_skip.util.cache import get_cache_path, hash_code, load_or_compute_json

_KEY_COLUMNS = ("track_id", "algorithm", "level", "in_training")


def score_track(
    reference: Reference,
    estimates: Mapping[str, Segmentation],
    output_types: Mapping[str, Collection[str]],
    levels: Sequence[str],
    cache_directory: Path,
) -> list[dict[str, Any]]:
    """Return a record for each level and estimate that has a score. Mappings are by system name."""
    records = []
    for level in levels:
        has_l_measure = level == "structural" and "extended" in reference.levels
        for name, estimate in estimates.items():
            try:
                scores = score_estimate(reference, estimate, level, output_types[name])
                if has_l_measure and "levels" in output_types[name]:
                    scores["L_measure"] = _get_l_measure(reference, estimate, cache_directory)
            except ValueError as error:
                raise MsafSkipError(f"mir_eval cannot score {name}: {error}") from error
            if scores:
                records.append({"algorithm": name, "level": level, **scores})
    return records


def build_per_track_frame(records: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Return `per_track.csv`, with the table's scores before MSAF's other columns."""
    frame = pd.DataFrame(records)
    leading_columns = [name for name in (*_KEY_COLUMNS, *SCORES) if name in frame]
    return frame[[*leading_columns, *frame.columns.difference(leading_columns, sort=False)]]


def summarize_scores(
    per_track: pd.DataFrame, systems: Collection[System], seed: int
) -> pd.DataFrame:
    """Return `table1.csv`: a row for each level and system, with `structural` first."""
    scores = [name for name in SCORES if name in per_track]
    by_track = per_track.pivot(index="track_id", columns=["level", "algorithm"], values=scores)
    statistics: dict[tuple[str, str], dict[str, float]] = {}
    for block in iterate_complete_blocks(by_track):
        interval = compute_bootstrap_interval(block.to_numpy(), block.index, seed)
        for (score, level, name), mean, low, high in zip(
            block.columns, block.mean(), *interval, strict=True
        ):
            row = statistics.setdefault((level, name), {})
            row |= {score: mean, f"{score}_low": low, f"{score}_high": high}
    groups = dict(iter(per_track.groupby(["level", "algorithm"])))
    rows = [
        {
            "algorithm": system.name,
            "level": level,
            "n_tracks": len(group),
            **statistics[level, system.name],
            "trained_on": system.trained_on,
            "n_in_training": group["in_training"].sum(),
            **{f"{score}_n": group[score].count() for score in scores},
        }
        for level in LEVELS
        for system in systems
        if (group := groups.get((level, system.name))) is not None
    ]
    columns = [
        *("algorithm", "level", "n_tracks", *scores),
        *(f"{score}_{bound}" for score in scores for bound in ("low", "high")),
        *("trained_on", "n_in_training", *(f"{score}_n" for score in scores)),
    ]
    return pd.DataFrame(rows, columns=columns)


def _get_l_measure(reference: Reference, estimate: Segmentation, cache_directory: Path) -> float:
    cache_key = (
        list(map(serialize_estimate, (*reference.levels.values(), estimate))),
        [float(intervals.max()) for intervals in reference.intervals.values()],
        get_library_versions(("mir_eval", "numpy", "scipy")),
        hash_code("annotations"),
    )
    path = get_cache_path(cache_directory, cache_key, ".json")
    return load_or_compute_json(path, partial(compute_l_measure, reference, estimate))
