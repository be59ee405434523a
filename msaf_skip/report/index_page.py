"""index.html: the song list, Table 1 with its pairwise comparisons, the style and the scripts."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from msaf_skip.evaluation.columns import COLUMNS, select_score_columns
from msaf_skip.evaluation.formatting import format_caption, format_footnotes, format_training_notes
from msaf_skip.evaluation.result import Table1
from msaf_skip.evaluation.significance import (
    MIN_SONGS,
    compute_paired_differences,
    find_best_scores,
)
from msaf_skip.report.inputs import FILES_DIRECTORY
from msaf_skip.report.rendering import read_asset, render_template
from msaf_skip.report.song_page import LABEL_COLOURS, SongListItem, TrackScores
from msaf_skip.segmentation import LEVELS
from msaf_skip.version import __version__

# In templates/, in execution order.
_SCRIPTS = "dom songs timeline player corrections editor saving table1 view_state controls".split()
_LINKED_TRACK_COUNT = 3


def render_index_page(
    songs: Sequence[SongListItem],
    table: Table1 | None,
    *,
    featured: str,
    failed_ids: Sequence[str],
    saved_names: Mapping[str, str],
    note: str,
    expanded: bool,
) -> str:
    """Return the HTML. With `expanded`, every algorithm's lane is visible from the start."""
    script = "\n".join(read_asset(f"{name}.js") for name in _SCRIPTS)
    return render_template(
        "index.html",
        songs=songs,
        keys={song.name: song.key for song in songs},
        featured=featured,
        saved_names=saved_names,
        failed_ids=failed_ids,
        note=note,
        expanded=expanded,
        label_colours=LABEL_COLOURS,
        directory=FILES_DIRECTORY,
        version=__version__,
        style=read_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **(_build_table_context(table) if table else {}),
    )


def get_ranking_score(table: Table1) -> str:
    """Return the score that ranks rows and tracks. A table may have only beat scores."""
    return next(name for name in ("inner_3F", *COLUMNS) if name in table.summary)


def group_track_scores(table: Table1) -> Mapping[str, TrackScores]:
    """Return the inner F scores by track id. The structural level comes first."""
    scores: dict[str, dict[str, dict[str, tuple[float, float]]]] = {}
    records = table.per_track.reindex(
        columns=["track_id", "algorithm", "level", "inner_0.5F", "inner_3F"]
    ).dropna()
    for level in LEVELS:
        for track_id, algorithm, _, strict, lenient in records[
            records["level"] == level
        ].to_numpy():
            scores.setdefault(track_id, {}).setdefault(algorithm, {})[level] = (strict, lenient)
    return scores


def _build_table_context(table: Table1) -> dict[str, Any]:
    rows, columns, levels = _describe_rows(table), _describe_columns(table), []
    for level in table.summary["level"].unique():
        level_rows = [row for row in rows if row["level"] == level]
        level_columns = [
            column
            for column in columns
            if any(row[column["name"]] is not None for row in level_rows)
        ]
        levels.append((level, level_rows, level_columns))
    return {
        "title": table.dataset.resolve().name,
        "caption": format_caption(table),
        "ranking_score": get_ranking_score(table),
        "ranking_title": COLUMNS[get_ranking_score(table)].title,
        "columns": columns,
        "levels": levels,
        "comparisons": _describe_comparisons(table),
        "min_songs": MIN_SONGS,
        "footnotes": format_footnotes(table) + format_training_notes(table),
    }


def _describe_columns(table: Table1) -> list[dict[str, Any]]:
    """Describe the table's scores. The primary ones are those that `table1` prints."""
    primary_names = select_score_columns(table.summary.columns, table.scores)
    return [
        {"name": name, **column._asdict(), "is_primary": name in primary_names}
        for name, column in COLUMNS.items()
        if name in table.summary
    ]


def _describe_rows(table: Table1) -> list[dict[str, Any]]:
    """Return the summary's rows, with their worst tracks, best scores and tracks per score."""
    summary, keys = table.summary, ["level", "algorithm"]
    score = get_ranking_score(table)
    sort_keys = [name for name in (score, "inner_0.5F") if name in table.per_track]
    ranked = table.per_track.sort_values(sort_keys, kind="stable")
    worst_tracks = ranked.groupby(keys).head(_LINKED_TRACK_COUNT).groupby(keys)
    track_counts = table.per_track.groupby(keys).count()
    rows = summary.astype(object).where(summary.notna(), None).to_dict("records")
    for row, best_scores in zip(rows, find_best_scores(summary), strict=True):
        key = row["level"], row["algorithm"]
        row["worst_tracks"] = (
            worst_tracks.get_group(key)[["track_id", score]].dropna().to_numpy().tolist()
        )
        row["best_scores"] = best_scores
        row["track_counts"] = track_counts.loc[key].to_dict()
    return rows


def _describe_comparisons(table: Table1) -> list[dict[str, Any]]:
    """Return the table's pairwise comparisons, as table1.js reads them."""
    differences = compute_paired_differences(table.per_track)
    keys = ("level", "score", "first", "second")
    return [
        {
            **{key: record[key] for key in (*keys, "better", "low", "high")},
            "hasEnoughSongs": record["n_songs"] >= MIN_SONGS,
            "mean": record["mean_difference"],
            "p": record["p_corrected"],
            **_summarize_differences(differences[tuple(record[key] for key in keys)]),
        }
        for record in table.comparisons.to_dict("records")
    ]


def _summarize_differences(differences: pd.Series) -> dict[str, Any]:
    """Count the wins, ties and losses over tracks, and list each side's largest leads."""
    values = differences.to_numpy()
    return {
        "counts": [int(np.sum(mask)) for mask in (values > 0, values == 0, values < 0)],
        "leads": [
            [
                (differences.index[index], round(float(leads[index]), 3))
                for index in np.argsort(-leads, kind="stable")[:_LINKED_TRACK_COUNT]
                if leads[index] > 0
            ]
            for leads in (values, -values)
        ],
    }
