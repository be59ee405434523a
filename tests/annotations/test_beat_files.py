import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msaf_skip import MsafSkipError
from msaf_skip.annotations.beat_files import read_beats, write_beats

TIMES = [0.25 + index / 2 for index in range(12)]
POSITIONS = [3, 1, 2] * 4


def format_rows(template, times=TIMES, positions=POSITIONS):
    bars = np.cumsum(np.equal(positions, 1)) + 1
    return "".join(
        template.format(
            index=index,
            number=index + 1,
            time=time,
            ms=round(time * 1000),
            cs=round(time * 100),
            frame=round(time * 22050 / 512),
            minutes=time / 60,
            position=position,
            bar=bar,
            from_zero=position - 1,
            flag=int(position == 1),
            boolean=position == 1,
            asap="db,3/4,0" if position == 1 else "b",
            rwc=384 if position == 1 else 48 * (position - 1),
        )
        + "\n"
        for index, (time, position, bar) in enumerate(zip(times, positions, bars, strict=True))
    )


TAB_ROWS = format_rows("{time}\t{position}")
WITH_POSITIONS = {
    "windows": "\ufeff" + TAB_ROWS.replace("\n", "\r\n") + "\r\n",
    "spaces": format_rows("  {time}   {position}.0"),
    "harmonix": format_rows("{time}\t{position}\t{bar}"),
    "bar first": "time,bar,beat\n" + format_rows("{time},{bar},{position}"),
    "time last": "beat,time\n" + format_rows("{position},{time}"),
    "qualified names": "beat_number,beat_time\n" + format_rows("{position},{time}"),
    "unit as name": "beat,seconds\n" + format_rows("{position},{time}"),
    "beat as time": "beat,position\n" + format_rows("{time},{position}"),
    "pandas": ",time,position\n" + format_rows("{index},{time},{position}"),
    "jazz trio database": ",beats,piano,metre_auto\n"
    + format_rows("{index},{time},{time}1,{position}.0"),
    "numpy header": "# position time\n" + format_rows("{position} {time}"),
    "decimal commas": "Time;Beat\n" + format_rows("{time};{position}").replace(".", ","),
    "milliseconds": "time_ms,beat\n" + format_rows("{ms},{position}"),
    "sonic visualiser": format_rows('{time},"{bar}.{position}"'),
    "audacity": format_rows("{time}\t{time}\t{position}"),
    "asap": format_rows("{time}\t{time}\t{asap}"),
    "rwc": "0\t25\t-1\n" + format_rows("{cs}\t{cs}\t{rwc}"),
    "from zero": format_rows("{time} {from_zero}"),
    "flags": format_rows("{time} {flag}"),
    "booleans": "time,is_downbeat\n" + format_rows("{time},{boolean}"),
    "comments, unsorted and repeated": f"# by ear\n2.75\t2\n{TAB_ROWS}",
}
WITHOUT_POSITIONS = {
    "bare": format_rows("{time}"),
    "decimal commas": format_rows("{time}").replace(".", ","),
    "named": format_rows("{time}\tNew Point"),
    "strengths": format_rows("{time}\t0.{index}7"),
    "bar numbers": format_rows("{time}\t{bar}"),
    "beat numbers": "beat,seconds\n" + format_rows("{number},{time}"),
    "confidences": "time,confidence\n" + format_rows("{time},1.0"),
}


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    root = tmp_path_factory.mktemp("dataset")

    def write_and_read(text, directory="beats", name="song.txt"):
        (root / directory).mkdir(exist_ok=True)
        (root / directory / name).write_bytes(text.encode())
        return read_beats(root / directory / name)

    return write_and_read


@pytest.mark.parametrize("layout", WITH_POSITIONS)
def test_read_beats_any_layout_gives_times_and_positions(read_text, layout):
    result = read_text(WITH_POSITIONS[layout])
    assert (result.beats.tolist(), result.positions.tolist()) == (TIMES, POSITIONS)
    assert result.downbeats.tolist() == TIMES[1::3]


@pytest.mark.parametrize("layout", WITHOUT_POSITIONS)
def test_read_beats_without_positions_depends_on_directory(read_text, layout):
    beats = read_text(WITHOUT_POSITIONS[layout])
    downbeats = read_text(WITHOUT_POSITIONS[layout], "downbeats")
    assert (beats.beats.tolist(), beats.downbeats) == (TIMES, None)
    assert (downbeats.beats, downbeats.downbeats.tolist()) == (None, TIMES)


def test_read_beats_downbeat_header_gives_downbeats(read_text):
    result = read_text("downbeat_time\n" + format_rows("{time}"))
    assert (result.beats, result.downbeats.tolist()) == (None, TIMES)


def test_read_beats_cut_time_counts_two_beats_per_bar(read_text):
    result = read_text(format_rows("{time} {position}", positions=[1, 3] * 6))
    assert result.positions.tolist() == [1, 2] * 6


@pytest.mark.parametrize("unknown", ["0", "", "New Point"])
def test_read_beats_unknown_positions_are_zero(read_text, unknown):
    rows = format_rows("{time}\t{position}", TIMES[2:], POSITIONS[2:])
    result = read_text(f"0.25\t{unknown}\n0.75\t{unknown}\n{rows}")
    assert result.positions.tolist() == [0, 0, *POSITIONS[2:]]


def test_read_beats_empty_tracker_output_has_no_beats(read_text):
    assert read_text("", name="song.beats").beats.tolist() == []


def test_write_beats_round_trips(tmp_path):
    write_beats(tmp_path / "song.txt", np.array(TIMES), np.array(POSITIONS))
    assert read_beats(tmp_path / "song.txt").positions.tolist() == POSITIONS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "the file is empty"),
        ("time,beat\n", "no data rows"),
        ("0.5\t1\n1.o\t2\n", "line 2: '1.o' is not a time"),
        ("o.5\t1\n1.0\t2\n", "line 1: 'o.5' is not a time"),
        (format_rows("{ms}\t{position}"), "median beat interval is 500 s"),
        (format_rows("{cs}\t{position}"), "median beat interval is 50 s"),
        (format_rows("{frame}"), "median beat interval is 2. s"),
        (format_rows("{minutes}"), "median beat interval is 0.008"),
        (format_rows("{number},{time}"), "count the rows"),
        (format_rows("{position},{time}"), "column 2 has times"),
        ("takt,zeit\n" + format_rows("{bar},{time}"), "line 1: the header 'takt, zeit'"),
        ("frame\n" + format_rows("{frame}"), "line 1: the header 'frame'"),
        ("bar beat\n" + format_rows("{bar} {position}"), "line 1: the header 'bar, beat'"),
        ("Beat Time row\n" + format_rows("{time} {number}"), "the header has 3 words"),
        (format_rows("{index},{ms}"), "count the rows"),
        ("0,1\n2,2\n4,3\n6,1\n", "may be a decimal mark"),
        ("0.5 1\n1.0 2\n0.5 3\n", "line 3: an earlier row has the same time"),
        ("0.5\n1.5\n2.5\n1.0\n2.0\n", "not in increasing order"),
        (format_rows("{time} {flag}", positions=[1, 2] * 6), "count beats from 0 or flag"),
        (format_rows("{time} {position}", positions=[3, 1, 1, 3, 3, 2] * 2), "not positions"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_read_beats_invalid_file_names_the_cause(read_text, text, cause):
    with pytest.raises(MsafSkipError, match=rf"song\.txt: .*{cause}"):
        read_text(text)


# Each kind of column, with names that people give it. The last time names are not supported.
TIME_COLUMNS = {
    "{time}": ["time", "Beat Time (s)", "seconds", "beats", "onset", "zeit", "x"],
    "{ms}": ["time_ms", "ms"],
    "{cs}": ["time", "hundredths"],
    "{frame}": ["frame", "beat"],
    "{minutes}": ["time (min)", "minutes"],
}
POSITION_COLUMNS = {
    "{position}": ["position", "beat", "beat_number", "metre", "schlag"],
    "{from_zero}": ["position", "beat_in_bar"],
    "{flag}": ["is_downbeat", "downbeat"],
    "{boolean}": ["downbeat"],
}
OTHER_COLUMNS = {"{index}": ["", "index"], "{number}": ["row", "beat_index"], "{bar}": ["bar"]}


@st.composite
def generate_beat_tables(draw):
    """Return a table's text, its times, and its positions if it has a column of them."""
    period, offset = draw(st.integers(25, 150)), draw(st.integers(0, 300))
    meter, first = draw(st.integers(2, 7)), draw(st.integers(0, 6))
    indices = range(draw(st.integers(16, 40)))
    times = [(offset + index * period) / 100 for index in indices]
    positions = [(first + index) % meter + 1 for index in indices]
    position_columns = draw(st.lists(st.sampled_from(list(POSITION_COLUMNS)), max_size=1))
    columns = [
        draw(st.just("{time}") | st.sampled_from(list(TIME_COLUMNS))),
        *position_columns,
        *draw(st.lists(st.sampled_from(list(OTHER_COLUMNS)), max_size=2, unique=True)),
    ]
    columns = draw(st.just(columns) | st.permutations(columns))
    delimiter = draw(st.sampled_from("\t,; "))
    text = format_rows(delimiter.join(columns), times, positions)
    if draw(st.booleans()):
        names = TIME_COLUMNS | POSITION_COLUMNS | OTHER_COLUMNS
        text = delimiter.join(draw(st.sampled_from(names[key])) for key in columns) + "\n" + text
    if delimiter in "\t;" and draw(st.booleans()):
        text = text.replace(".", ",")
    return text, times, positions if position_columns else None


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(generate_beat_tables())
def test_read_beats_generated_table_is_correct_or_rejected(read_text, table):
    text, times, positions = table
    try:
        result = read_text(text)
    except MsafSkipError:
        return
    assert result.beats.tolist() == pytest.approx(times)
    expected = positions and [
        time for time, position in zip(times, positions, strict=True) if position == 1
    ]
    assert (result.downbeats is None) == (expected is None)
    assert expected is None or result.downbeats.tolist() == pytest.approx(expected)
