import numpy as np
import pandas as pd
import pytest
from log_data import count_lines

from msaf_skip import MsafSkipError, make_profiles

SKIPS = np.arange(5000, 125_000, 4000)


@pytest.mark.parametrize(
    ("header", "rows", "option"),
    [
        ("duration", ["5000,200", "61000,200", "200000,200"], "duration_unit="),
        ("duration_ms,reason_end", ["5,200000,skip", "200,200000,finish"], "unit=s"),
        ("reason_end", ["5,skip", "200,finish"] * 10, "unit=s"),
        ("duration_ms", [f"{ms},200000" for ms in [*SKIPS, *[194_000] * 30]], "finish_within="),
        ("duration_ms", [f"{ms},{ms}" for ms in SKIPS], "duration_column="),
        ("reason_end", ["9000,fwdbtn", *(f"{ms},next" for ms in SKIPS)], "skip_values="),
        ("reason_end", [*(f"{ms},skip" for ms in SKIPS), *["soon,skip"] * 9], "no readable pos"),
        ("duration_ms,reason_end", [f"{ms},200000," for ms in SKIPS], "ignore_columns="),
        ("reason_end", ["01:23:00,skip", "00:05:00,skip"], "a spreadsheet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_validate_statistics_implausible_log_requires_as_is(tmp_path, header, rows, option):
    lines = (f"track_id,ms_played,{header}", *(f"a,{row}" for row in rows))
    with pytest.raises(MsafSkipError, match=rf"plays\.csv: .*{option}"):
        count_lines(tmp_path, *lines)
    assert count_lines(tmp_path, *lines, as_is=True).tally.streams


def test_validate_statistics_checks_each_log_alone(tmp_path):
    good = pd.DataFrame({"track_id": "a", "ms_played": np.repeat(SKIPS, 20), "duration_ms": 2e5})
    good.to_csv(tmp_path / "good.csv", index=False)
    good[::20].assign(duration_ms=200).to_csv(tmp_path / "seconds.csv", index=False)
    with pytest.raises(MsafSkipError, match=r"seconds\.csv: most plays end far past"):
        make_profiles(tmp_path)


@pytest.mark.parametrize("size", [60, 2000])
def test_validate_statistics_log_without_short_plays_is_rejected(size):
    positions = np.random.default_rng(0).exponential(50_000, size).astype(int)
    plays = pd.DataFrame({"track_id": "a", "ms_played": positions, "duration_ms": 200_000})
    assert make_profiles(plays).tally.cutoff_seconds is None
    paid = plays[plays.ms_played >= 30_000]
    with pytest.raises(MsafSkipError, match="seems to omit short plays"):
        make_profiles(paid)
    assert "No skip is in the first" in " ".join(make_profiles(paid, as_is=True).tally.notes)


def test_find_cutoff_seconds_log_from_10_seconds_gets_note():
    plays = pd.DataFrame({"track_id": "a", "ms_played": range(10_000, 60_000, 100)})
    assert "No skip is in the first 9 s" in " ".join(make_profiles(plays).tally.notes)
