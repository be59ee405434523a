import numpy as np
import pandas as pd
import pytest
from scipy import stats

from msaf_skip import Segmentation, read_table1
from msaf_skip.annotations.jams_files import write_reference
from msaf_skip.evaluation.significance import (
    apply_holm_correction,
    compare_systems,
    compute_sign_flip_p_value,
    find_best_scores,
)


def make_per_track(ids, **rows):
    frames = (
        pd.DataFrame({"track_id": ids, "algorithm": name, "level": "structural", "HR3F": scores})
        for name, scores in rows.items()
    )
    return pd.concat(frames)


def test_compute_sign_flip_p_value_matches_exact_permutation_test():
    differences = np.random.default_rng(0).normal(0.5, 1, (10, 3))
    exact = stats.permutation_test(
        [differences], np.mean, permutation_type="samples", n_resamples=np.inf
    )
    assert compute_sign_flip_p_value(differences, list("abcdefghij")) == pytest.approx(
        exact.pvalue, abs=0.01
    )


def test_apply_holm_correction_returns_known_values():
    assert apply_holm_correction(np.array([0.04, 0.01, 0.03, 0.6])) == pytest.approx(
        [0.09, 0.04, 0.09, 0.6]
    )


def test_compare_systems_finds_small_constant_gain_significant_but_not_noise():
    rng = np.random.default_rng(0)
    base = rng.uniform(0.2, 0.8, 30)
    noise = np.repeat(rng.normal(0, 0.2, 15), 2) * np.tile([1, -1], 15)
    rows = make_per_track(list(map(str, range(30))), a=base, b=base + 0.01, c=base + noise)
    comparisons = compare_systems(rows).set_index(["first", "second"])
    assert comparisons["better"].to_dict() == {("a", "b"): "b", ("a", "c"): "", ("b", "c"): ""}
    constant = comparisons.loc["a", "b"]
    assert constant[["mean_difference", "low", "high"]].tolist() == pytest.approx([-0.01] * 3)
    assert constant["p_corrected"] == pytest.approx(3 * constant["p_raw"])


def test_compare_systems_with_many_takes_of_few_songs_names_no_winner():
    ids = [f"{song}@{take}" for song in "abc" for take in range(20)]
    (row,) = compare_systems(make_per_track(ids, a=0.9, b=0.1)).itertuples()
    assert (row.n_tracks, row.n_songs, row.better) == (60, 3, "")
    assert row.p_corrected == pytest.approx(0.25, abs=0.02)


def test_find_best_scores_includes_ties_and_excludes_ineligible_rows():
    summary = pd.DataFrame(
        {
            "algorithm": ["a", "b", "c", "overlapping", "human"],
            "level": "structural",
            "n_in_training": [0, 0, 0, 1, 0],
            "HR3F": [0.5001, 0.5004, 0.4, 0.9, 0.9],
            "beat_F": [np.nan, np.nan, 0.1, 0.9, np.nan],
        }
    )
    assert find_best_scores(summary) == [["HR3F"], ["HR3F"], ["beat_F"], [], []]


def test_table1_command_reports_equal_comparisons_in_csv_json_and_terminal(cli, tmp_path):
    for number in range(12):
        reference = Segmentation(np.array([0.0, 10, 20 + number, 40]), ["verse", "chorus", "verse"])
        write_reference(tmp_path / f"set/references/{number}.jams", {"structural": reference})
        reference.save(tmp_path / f"good/{number}.lab")
    out, flags = tmp_path / "out", ["--estimates", tmp_path / "good", "--scores", "hr.5f,V_measure"]
    _, output, _ = cli("table1", tmp_path / "set", "-o", out, "-abaseline", *flags, "--seed=3")
    assert "HR.5F: good beats baseline: +0.967" in output
    table, written = read_table1(out), pd.read_csv(out / "comparisons.csv")
    pd.testing.assert_frame_equal(written, table.comparisons, check_dtype=False)
    assert r"Algorithm & HR 0.5 s & V-measure \\" in (out / "table1.tex").read_text()
    assert "inner_3F" not in output and "inner_3F" in set(written["score"])
