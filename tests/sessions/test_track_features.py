import hashlib

import numpy as np
import pandas as pd
import pytest
from sessions_data import (
    make_track_features,
    replace_cell,
    simulate_log,
)

from msaf_skip import MsafSkipError
from msaf_skip.sessions.log import open_session_log
from msaf_skip.sessions.track_features import (
    DESCRIPTOR_COLUMNS,
    EMBEDDING_COLUMNS,
    PAPER_FEATURES,
    compute_paper_features,
    read_track_table,
)


def test_read_track_table_key_is_md5_of_id():
    (key,) = read_track_table(make_track_features(1)).keys
    assert key == int.from_bytes(hashlib.md5(b"t0").digest()[8:], "little")


def test_read_track_table_null_marker_is_nan():
    table = read_track_table(replace_cell(make_track_features(), "tempo", "NA"), ["tempo"])
    assert np.flatnonzero(np.isnan(table.values[:-1, 0])).tolist() == [7]


@pytest.mark.parametrize(
    ("tracks", "message"),
    [
        (replace_cell(make_track_features(), "tempo", "fast"), 'track t7: tempo is "fast", not a'),
        (replace_cell(make_track_features(), "track_id", "t3"), "duplicate track_id t3"),
        (make_track_features()[["track_id"]], "no track feature"),
    ],
)
def test_read_track_table_invalid_file_error_names_cause(tracks, message, tmp_path):
    tracks.to_csv(tmp_path / "tracks.csv")
    with pytest.raises(MsafSkipError, match=f"tracks.csv: .*{message}"):
        read_track_table(tmp_path / "tracks.csv")


def test_compute_paper_features_small_session_returns_expected_values():
    # Tracks a and c were skipped, and b was not. The targets are d, an unknown track, and a.
    log = simulate_log(1, [6]).assign(
        track_id_clean=list("abcd?a"),
        skip_1=[1, 0, 0, 1, 1, 1],
        skip_2=[1, 0, 1, 1, 1, 1],
        premium=[0, 0, 1, 0, 0, 0],
        hist_user_behavior_is_shuffle=[1, 1, 0, 1, 1, 1],
        hour_of_day=[22, 22, 23, 0, 0, 0],
        date=["2018-07-31"] * 3 + ["2018-08-01"] * 3,
    )
    tracks = pd.DataFrame(
        {
            "track_id": list("abcd"),
            "duration": [200, 180, 240, 210],
            "release_year": [2000, 2010, 2004, 2018],
            **{
                name: np.array([1, 2, 5, 9]) + 10 * index
                for index, name in enumerate(DESCRIPTOR_COLUMNS)
            },
            **dict.fromkeys(EMBEDDING_COLUMNS, 0),
            EMBEDDING_COLUMNS[0]: [1, 0, 3, 2],
            EMBEDDING_COLUMNS[7]: [2, 1, 0, -1],
        }
    )
    with open_session_log(log) as batches:
        (batch,) = batches
    features = compute_paper_features(batch.observation, read_track_table(tracks))
    expected = {
        **{name: 9 + 10 * index for index, name in enumerate(DESCRIPTOR_COLUMNS)},
        **{f"skipped_{name}": 3 + 10 * index for index, name in enumerate(DESCRIPTOR_COLUMNS)},
        **{f"listened_{name}": 2 + 10 * index for index, name in enumerate(DESCRIPTOR_COLUMNS)},
        "premium": 1,
        "shuffle": 0,
        "hour": 23,
        "day": 31,
        "month": 7,
        "skip_1_ratio": 1 / 3,
        "skip_2_ratio": 2 / 3,
        "skipped_duration_difference": 10,
        "skipped_release_year_difference": -16,
        "skipped_us_popularity_estimate_difference": -6,
        "listened_duration_difference": -30,
        "listened_release_year_difference": -8,
        "listened_us_popularity_estimate_difference": -7,
        "skipped_similarity": (0 + 6) / 2,
        "listened_similarity": -1,
    }
    assert len(expected) == len(PAPER_FEATURES) == 63
    assert {name: values[0, 0] for name, values in features.items()} == pytest.approx(expected)
    assert np.isnan(features["energy"][0, 1]) and np.isnan(features["skipped_similarity"][0, 1])
    assert features["skipped_similarity"][0, 2] == (5 + 3) / 2

    with open_session_log(log.assign(skip_2=True)) as batches:
        (batch,) = batches
    assert np.isnan(
        compute_paper_features(batch.observation, read_track_table(tracks))["listened_energy"]
    ).all()
