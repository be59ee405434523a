"""The challenge's track feature file, and the 63 features of the paper.

The paper is Ferraro, Bogdanov and Serra (2019), section 2.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from msaf_skip.errors import MsafSkipError
from msaf_skip.sessions.batches import Observation, average_rows
from msaf_skip.sessions.columns import (
    TRACK_HEADERS,
    build_missing_test_sql,
    build_quoted_cell_sql,
    build_track_key_sql,
)
from msaf_skip.sessions.inputs import TableSource, open_tables, require_model_columns
from msaf_skip.tables.reader import Table
from msaf_skip.util.types import Array

DESCRIPTOR_COLUMNS = (
    "us_popularity_estimate acousticness beat_strength bounciness danceability dyn_range_mean "
    "energy flatness instrumentalness liveness loudness mechanism tempo organism speechiness "
    "valence"
).split()
DIFFERENCE_COLUMNS = ["duration", "release_year", "us_popularity_estimate"]
EMBEDDING_COLUMNS = [f"acoustic_vector_{dimension}" for dimension in range(8)]
TRACK_COLUMNS = list(dict.fromkeys([*DESCRIPTOR_COLUMNS, *DIFFERENCE_COLUMNS, *EMBEDDING_COLUMNS]))

# The columns of the log that the paper uses.
CONTEXT_COLUMNS = ("premium", "shuffle", "hour", "day", "month")
RATIO_COLUMNS = ("skip_1", "skip_2")

_HISTORY_GROUPS = ("skipped", "listened")
_LOG_FEATURES = [*CONTEXT_COLUMNS, *(f"{name}_ratio" for name in RATIO_COLUMNS)]
GROUP_MEAN_FEATURES = [
    f"{group}_{name}" for group in _HISTORY_GROUPS for name in DESCRIPTOR_COLUMNS
]
PAPER_FEATURES = [
    *DESCRIPTOR_COLUMNS,
    *GROUP_MEAN_FEATURES,
    *_LOG_FEATURES,
    *(f"{group}_{name}_difference" for group in _HISTORY_GROUPS for name in DIFFERENCE_COLUMNS),
    *(f"{group}_similarity" for group in _HISTORY_GROUPS),
]


@dataclass(frozen=True)
class TrackTable:
    """Track features. `values` has a row for each key, and a last row of NaN for unknown tracks."""

    keys: pd.Index
    columns: Sequence[str]
    values: Array

    def get_features(self, track_keys: Array) -> dict[str, Array]:
        """Return each column's values, shaped like `track_keys`."""
        rows = self.keys.get_indexer(track_keys.ravel()).reshape(track_keys.shape)
        values_by_column = np.moveaxis(self.values.take(rows, axis=0), -1, 0).copy()
        return dict(zip(self.columns, values_by_column, strict=True))

    def compute_coverage(self, key_arrays: Iterable[Array]) -> float:
        """Return the fraction of the keys in `key_arrays` that the table has."""
        masks = (self.keys.get_indexer(keys.ravel()) >= 0 for keys in key_arrays)
        known_count, total_count = np.sum([(mask.sum(), len(mask)) for mask in masks], axis=0)
        return known_count / total_count


def read_track_table(source: TableSource, columns: Sequence[str] | None = None) -> TrackTable:
    """Read `columns`, by default those of `TRACK_COLUMNS` that every file has."""
    tables = open_tables(source, TRACK_HEADERS[1:], [TRACK_HEADERS[:1]])
    if columns is None:
        columns = [name for name in TRACK_COLUMNS if all(name in table for table in tables)]
    advice = "add it, or train on a file without it"
    require_model_columns(tables, [[name] for name in columns], advice)
    if not columns:
        raise MsafSkipError(
            f"{tables[0].path}: no track feature column, such as duration or energy"
        )
    rows = pd.concat([_read_rows(table, columns) for table in tables], ignore_index=True)
    is_duplicate = rows["key"].duplicated(keep=False)
    if is_duplicate.any():
        keys = rows[is_duplicate].drop_duplicates()["key"]
        if keys.duplicated().any():
            _reject_conflicting_track(tables, keys[keys.duplicated()].iloc[0])
        rows = rows.drop_duplicates("key")
    values = np.full((len(rows) + 1, len(columns)), np.nan, np.float32)
    values[:-1] = rows[list(columns)]
    return TrackTable(pd.Index(rows["key"]), columns, values)


def compute_paper_features(
    observation: Observation, track_table: TrackTable | None
) -> dict[str, Array]:
    """Return those of `PAPER_FEATURES` whose input columns are available."""
    history = observation.history
    features = {name: history[name][:, -1:] for name in CONTEXT_COLUMNS if name in history}
    features |= {
        f"{name}_ratio": average_rows(history[name]) for name in RATIO_COLUMNS if name in history
    }
    features |= compute_track_features(observation, track_table)
    return {name: features[name] for name in PAPER_FEATURES if name in features}


def compute_track_features(
    observation: Observation, track_table: TrackTable | None
) -> dict[str, Array]:
    """Return each target's descriptors, and compare it with the skipped and the listened tracks."""
    if track_table is None or observation.track_keys is None:
        return {}
    history = track_table.get_features(observation.track_keys[:, : observation.history_length])
    targets = track_table.get_features(observation.track_keys[:, observation.history_length :])
    is_skip = observation.history["skip_2"] == 1
    features = {name: targets[name] for name in DESCRIPTOR_COLUMNS if name in targets}
    for group, mask in zip(_HISTORY_GROUPS, (is_skip, ~is_skip), strict=True):
        means = {name: average_rows(values, mask) for name, values in history.items()}
        features |= {f"{group}_{name}": means[name] for name in DESCRIPTOR_COLUMNS if name in means}
        for name in DIFFERENCE_COLUMNS:
            if name in means:
                features[f"{group}_{name}_difference"] = means[name] - targets[name]
        # The mean of dot products is the dot product with the mean.
        if products := [means[name] * targets[name] for name in EMBEDDING_COLUMNS if name in means]:
            features[f"{group}_similarity"] = np.sum(products, axis=0)
    return features


def format_feature_note(available_features: Sequence[str]) -> str:
    """Return a note that lists the `PAPER_FEATURES` missing from `available_features`."""
    missing = [name for name in PAPER_FEATURES if name not in available_features]
    if not missing:
        return f"The paper's models use all {len(PAPER_FEATURES)} features."
    missing_log_features = [name for name in missing if name in _LOG_FEATURES]
    track_feature_count = len(PAPER_FEATURES) - len(_LOG_FEATURES)
    if len(missing) - len(missing_log_features) == track_feature_count:
        missing = [f"the {track_feature_count} that need track features", *missing_log_features]
    return (
        f"The paper's models use {len(available_features)} of {len(PAPER_FEATURES)} features. "
        f"Unavailable: {', '.join(missing)}."
    )


def _read_rows(table: Table, columns: Sequence[str]) -> pd.DataFrame:
    track_id = _build_track_id_sql(table)

    def build_column_sql(name: str) -> str:
        number = f"try_cast({table.build_number_sql(name)} AS FLOAT)"
        error = (
            f"error(concat('track ', {track_id}, ': {name} is ', "
            f"{build_quoted_cell_sql(table, name)}, if({table.build_ambiguity_sql(name)}, "
            "', whose decimal mark is ambiguous', ', not a number')))"
        )
        fallback = f"if({build_missing_test_sql(table, name)}, 'nan'::FLOAT, {error})"
        return f"if({number} IS NULL, {fallback}, {number}) AS {name}"

    select = ", ".join([f"{build_track_key_sql(table)} AS key", *map(build_column_sql, columns)])
    rows = pd.DataFrame(table.fetch(select, f"WHERE {track_id} IS NOT NULL"))
    return rows.replace([np.inf, -np.inf], np.nan)


def _reject_conflicting_track(tables: list[Table], key: int) -> None:
    for table in tables:
        rows = table.fetch(
            f"{_build_track_id_sql(table)} AS id", f"WHERE {build_track_key_sql(table)} = {key}"
        )
        for track_id in rows["id"]:
            raise MsafSkipError(
                f"{table.path}: duplicate track_id {track_id} with conflicting feature values"
            )


def _build_track_id_sql(table: Table) -> str:
    return table.build_text_sql(table.find_column(*TRACK_HEADERS) or "")
