import pandas as pd
import pytest
from sessions_data import read_sessions, replace_cell, simulate_log

from msaf_skip import MsafSkipError, sessions
from msaf_skip.sessions.log import TrainingOptions, open_session_log

LOG = simulate_log(12)
BOOLEAN_COLUMNS = list(LOG.select_dtypes(bool))


def format_dates(date_format):
    return LOG.assign(date=pd.to_datetime(LOG["date"]).dt.strftime(date_format))


@pytest.fixture(scope="module")
def expected_sessions():
    return read_sessions(LOG)


WRITERS = {
    "unsorted.csv.gz": lambda path: LOG.sample(frac=1, random_state=0).to_csv(path),
    "ones.tsv": lambda path: LOG.astype(dict.fromkeys(BOOLEAN_COLUMNS, int)).to_csv(path, sep="\t"),
    "floats.csv": lambda path: LOG.astype(
        dict.fromkeys([*BOOLEAN_COLUMNS, "session_position", "hour_of_day"], float)
    ).to_csv(path, sep=";", decimal=","),
    "typed.csv": lambda path: path.write_text(
        "My sessions\n\n"
        + format_dates("%d.%m.%Y")
        .rename(columns=lambda name: name.replace("_", " ").title())
        .to_csv(index=False)
        .replace(",", " , ")
        .replace("fwdbtn", "FwdBtn")
        .replace("True", "yes")
        + ",,,\n\n"
    ),
    "american.csv": lambda path: format_dates("%m/%d/%Y").to_csv(path),
    "short_years.csv": lambda path: format_dates("%d.%m.%y").to_csv(path),
    "unix_time.csv": lambda path: LOG.assign(
        date=pd.to_datetime(LOG["date"]).astype("datetime64[s]").astype(int) + 3600
    ).to_csv(path),
    "log.jsonl": lambda path: LOG.to_json(path, orient="records", lines=True),
    "log.parquet": lambda path: LOG.assign(date=pd.to_datetime(LOG["date"])).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_open_session_log_any_file_format_gives_same_sessions(name, expected_sessions, tmp_path):
    WRITERS[name](tmp_path / name)
    assert read_sessions(tmp_path / name) == expected_sessions


def test_open_session_log_sessions_across_files_and_chunks_are_joined(monkeypatch, tmp_path):
    log = simulate_log(500, [3, 20])
    expected = read_sessions(log)
    for index in range(3):
        log[index::3].to_csv(tmp_path / f"{index}.csv")
    monkeypatch.setattr("msaf_skip.sessions.log._VECTORS_PER_CHUNK", 1)
    assert read_sessions(tmp_path) == expected and sorted(expected) == list(range(500))


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (LOG.drop(columns="skip_2"), "no column skip_2"),
        (replace_cell(LOG, "session_position", 1), "session s0_1 has position 1 twice"),
        (replace_cell(LOG, "session_position", 1.5), 'session s0_1: session_position is "1.5"'),
        (
            replace_cell(LOG, "skip_2", "maybe"),
            'session s0_1: skip_2 is "maybe", not true or false',
        ),
        (replace_cell(LOG, "skip_2", None), "session s0_1: skip_2 is blank"),
        (replace_cell(LOG, "date", "7/8/2018"), "ambiguous date.*date_format="),
        (replace_cell(LOG, "date", "soon"), 'session s0_1: date is "soon", not a date'),
        (replace_cell(LOG, "session_id", None), "a row has no session_id"),
        (LOG[:1], "no session has two plays"),
        (LOG[:0], "no session has two plays"),
    ],
)
def test_train_invalid_log_error_names_file_and_cause(log, message, tmp_path):
    log.to_csv(tmp_path / "bad.csv", index=False)
    with pytest.raises(MsafSkipError, match=f"bad.csv: .*{message}"):
        sessions.train(tmp_path / "bad.csv")


def test_open_session_log_date_format_resolves_ambiguous_date():
    options = TrainingOptions(date_format="%d/%m/%Y")
    with open_session_log(LOG.assign(date="7/8/2018"), options) as log:
        codes = next(iter(log)).codes
    assert [codes[name][0, 0] for name in ("day", "month", "weekday")] == [7, 8, 2]


def test_open_session_log_null_marker_equals_blank_cell():
    expected = read_sessions(replace_cell(LOG, "premium", None))
    assert read_sessions(replace_cell(LOG, "premium", "NA")) == expected


def test_train_session_over_max_length_raises(monkeypatch):
    monkeypatch.setattr("msaf_skip.sessions.log.MAX_SESSION_LENGTH", 8)
    with pytest.raises(MsafSkipError, match="session s0_1 has over 8 plays"):
        sessions.train(LOG[:15])
