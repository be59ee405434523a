import gzip

import duckdb
import pytest
from log_data import (
    save_text,
)

from msaf_skip import MsafSkipError
from msaf_skip.tables.dates import build_day_sql, build_epoch_sql
from msaf_skip.tables.reader import open_table
from msaf_skip.tables.sql import translate_duckdb_errors

CLEAN = "track_id,ms_played\n007,1200.5\n8,30\n"
ROWS = [("007", 1200.5), ("8", 30.0)]


def read_rows(path):
    table = open_table(path, ("track_id", "ms_played"))
    select = (
        f"{table.build_text_sql('track_id')} AS id, {table.build_number_sql('ms_played')} AS ms"
    )
    columns = table.fetch(select, f"WHERE NOT ({table.blank_row_sql})")
    return list(zip(columns["id"].tolist(), columns["ms"].tolist(), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n", 1),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        "Track ID;MS-PLAYED\n007;1200,5\n8;30\n",
        "track_id;ms_played\n007;1.200,5\n8;30\n",
        'track_id,ms_played\n"007","1,200.5"\n8,30',
        'track_id,ms_played\n007,"1200,5"\n8,30',
        "track_id,ms_played,\n\n007,1200.5,\n,,\n  \n8,30,\n\n",
        '\nPlays of the 12" mix, by track_id\n\n' + CLEAN,
        '"A title\nof two lines"\n' + CLEAN,
        'note,ms_played,track_id\n"two\nlines",1200.5,007\nx,30,8\n',
    ],
)
def test_open_table_any_dialect_reads_same_rows(tmp_path, text):
    assert read_rows(save_text(tmp_path, text)) == ROWS


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.json", "a.jsonl.gz"])
def test_open_table_other_formats_read_same_rows(tmp_path, name):
    rows = duckdb.sql(
        """SELECT * FROM (VALUES ('007', 1200.5), ('8', 30)) t("Track ID", ms_played)"""
    )
    formats = {"csv": "csv", "parquet": "parquet", "json": "json, array true", "jsonl": "json"}
    rows.query("plays", f"COPY plays TO '{tmp_path / name}' (FORMAT {formats[name.split('.')[1]]})")
    assert read_rows(tmp_path / name) == ROWS


@pytest.mark.parametrize("name", ["a[b].csv", "a*.csv", "a?.csv", "it's.csv", "track_id=9/a.csv"])
def test_open_table_special_characters_in_name_are_literal(tmp_path, name):
    save_text(tmp_path, "track_id,ms_played\nother,1\n", "ab.csv")
    assert read_rows(save_text(tmp_path, CLEAN, name)) == ROWS


def test_open_table_large_file_skips_blank_rows(tmp_path):
    assert read_rows(save_text(tmp_path, CLEAN + "\n" * 1_000_000 + "  \n9,1\n")) == [
        *ROWS,
        ("9", 1),
    ]


def test_build_number_sql_ambiguous_number_is_null(tmp_path):
    assert read_rows(save_text(tmp_path, "track_id;ms_played\na;1.234\nb;5\n")) == [
        ("a", None),
        ("b", 5),
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "track_id;ms\n1;2\n", "no column ms_played among 'track_id, ms'"),
        ("a.csv", "track_id,ms_played,MS_Played\n1,2,3\n", "two columns"),
        ("a.csv", "track_id,ms_played\n007,1200,5\n", "more cells than the header"),
        ("a.csv", 'track_id,ms_played\n"secret,1\n2,2\n', "quote is not closed"),
        ("a.csv", CLEAN + "1,1\n" * 300_000 + '"secret,1\n2,2\n', "quote is not closed"),
        ("a.csv", CLEAN.encode("utf-16"), "UTF-8"),
        ("a.csv", (CLEAN + "1,1\n" * 300_000 + "secreté,1\n").encode("latin-1"), "UTF-8"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cannot be read"),
        ("a.csv", CLEAN + "1,1\n" * 300_000 + "secret,1,1\n", "more or fewer cells"),
        ("a.csv", "x" * 200_000, "not a readable table"),
        ("a.parquet", CLEAN, "not a readable table"),
        ("a.json", '{"track_id', "Malformed JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_open_table_invalid_file_raises_one_line(tmp_path, name, content, cause):
    path = save_text(tmp_path, content, name)
    with pytest.raises(MsafSkipError, match=cause) as raised:
        read_rows(path)
    message = str(raised.value)
    assert message.startswith(str(path)) and "\n" not in message and "secret" not in message


def test_translate_duckdb_errors_interrupted_query_raises_keyboard_interrupt():
    with pytest.raises(KeyboardInterrupt), translate_duckdb_errors("plays.csv"):
        raise RuntimeError("Query interrupted")


@pytest.mark.parametrize(
    "cell",
    [
        "2024-05-13T21:00:07Z",
        "2024-05-13 23:00:07.9+02:00",
        "1715634007",
        "1715634007900",
        "13.05.2024 21:00:07",
        "5/13/24 9:00:07 PM",
        "45425.87508102",
    ],
)
def test_build_epoch_sql_any_spelling_gives_same_second(tmp_path, cell):
    table = open_table(save_text(tmp_path, f"ts\n{cell}\n2024-05-13\n"), ["ts"])
    epoch = build_epoch_sql(table, "ts", build_day_sql(table, "ts"))
    assert table.fetch(f"{epoch} AS epoch")["epoch"].tolist() == [1715634007, None]
