import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msaf_skip import MsafSkipError, Segmentation
from msaf_skip.annotations.reader import read_levels, read_sections
from msaf_skip.segmentation import map_label_to_function

TIMES, LABELS = [0, 12.5, 83.25, 100], ["intro", "verse 1", "chorus"]
CSV_ROWS = "0,12.5,intro\n12.5,83.25,verse 1\n83.25,100,chorus\n"
TAB_ROWS = CSV_ROWS.replace(",", "\t")

LAYOUTS = {
    "tabs": TAB_ROWS,
    "spaces": CSV_ROWS.replace(",", "   "),
    "commas": CSV_ROWS,
    "windows": "\ufeff" + TAB_ROWS.replace("\n", "\r\n"),
    "markdown fence": f"```csv\n{CSV_ROWS}```\n",
    "old mac": TAB_ROWS.replace("\n", "\r"),
    "decimal commas": TAB_ROWS.replace(".", ","),
    "semicolons": "Start;End;Label\n" + CSV_ROWS.replace(",", ";").replace(".", ","),
    "title and blanks": f"My song,,\n,,\nStart (s),End (s),Section\n\n{CSV_ROWS},,\n",
    "title without header": f"Labels from Monday\n{TAB_ROWS}",
    "comments": f"# by ear\n{TAB_ROWS}# 100\t120\toutro\n",
    "shuffled": "83.25 100 chorus\n0 12.5 intro\n12.5 83.25 verse 1\n",
    "repeated and empty rows": f"{TAB_ROWS}12.5\t12.5\tclick\n{TAB_ROWS}",
    "other columns": ",name,endTime,startTime\n0,intro,12.5,0\n1,verse 1,83.25,12.5\n"
    "2,chorus,100,83.25\n",
    "durations": "onset,duration,label\n0,12.5,intro\n12.5,70.75,verse 1\n83.25,16.75,chorus\n",
    "milliseconds": "start_ms,label\n0,intro\n12500,verse 1\n83250,chorus\n100000,end\n",
    "clock times": "0:00 intro\n0:12.5 verse 1\n1:23.25 chorus\n0:01:40 End\n",
    "audacity points": "0\t0\tintro\n12.5\t12.5\tverse 1\n83.25\t83.25\tchorus\n100\t100\tend\n",
    "audacity frequencies": TAB_ROWS.replace("intro\n", "intro\n\\\t100.0\t2000.0\n"),
    "sonic visualiser": "0.000,1,12.500,intro\n12.500,2,70.750,verse 1\n83.250,1,16.750,chorus\n",
    "sonic visualiser, rounded": "0 20 12.5 intro\n12.5 30 70.75 verse 1\n83.25 90 16.75 chorus\n",
    "sonic visualiser, header": "TIME,VALUE,DURATION,LABEL\n0,1,12.5,intro\n12.5,2,70.75,verse 1\n"
    "83.25,1,16.75,chorus\n",
    "ends and durations": "0,12.5,12.5,intro\n12.5,83.25,70.75,verse 1\n83.25,100,16.75,chorus\n",
    "durations and ends": "0,12.5,12.5,intro\n12.5,70.75,83.25,verse 1\n83.25,16.75,100,chorus\n",
    "durations without header": "0,12.5,intro\n12.5,70.75,verse 1\n83.25,16.75,chorus\n",
    "numpy header": "# start duration label\n0 12.5 intro\n12.5 70.75 verse 1\n"
    "83.25 16.75 chorus\n",
    "units between spaces": f"start (s) end (s) label\n{CSV_ROWS.replace(',', ' ')}",
    "clock header": "Time (min),Part\n0,intro\n0:12.5,verse 1\n1:23.25,chorus\n1:40,end\n",
    "ranges": "My song\n0:00 - 0:12.5 intro\n0:12.5 - 1:23.25 verse 1\n1:23.25 - 1:40 chorus\n",
    "tight ranges": "0-12.5: intro\n12.5-83.25: verse 1\n83.25\u2013100 - chorus\n",
    "chapters": "0:00 - intro\n0:12.5 - verse 1\n1:23.25 \u2013 chorus\n1:40 - end\n",
    "brackets": "[0:00] intro\n[0:12.5] verse 1\n[1:23.25 - 1:40] chorus\n",
    "last row backwards": f"{TAB_ROWS}100\t99.984\tsilence\n",
    "notes on three lines": 'start,end,label,notes\n0,12.5,intro,"soft,\nthen\nloud"\n'
    "12.5,83.25,verse 1,\n83.25,100,chorus,\n",
}


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")

    def write_content(text, name="song.txt"):
        path = directory / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_content


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_sections_any_layout_gives_the_same_sections(write_file, layout):
    sections = read_sections(write_file(LAYOUTS[layout]))
    assert (sections.times.tolist(), sections.labels) == (TIMES, LABELS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("just words\n", "no line starts with a time"),
        (TAB_ROWS.encode("utf-16"), "not UTF-8"),
        (TAB_ROWS.replace("\n12.5", "\n12,5x"), "line 2: '12,5x' is not a time"),
        (TAB_ROWS.replace("0\t", "O\t", 1), "line 1: 'O' is not a time"),
        (CSV_ROWS.replace("\n12.5", "\n#VALUE!"), "line 2: '#VALUE!' is not a time"),
        ("start,end,label\n#N/A,5,a\n5,9,b\n", "line 2: '#N/A' is not a time"),
        ('start_ms,label\n0,a\n"12,500",b\n"99,000",end\n', "line 3: '12,500' ms is ambiguous"),
        ("0 60 a\n60 20 b\n", "line 2: end 20 is before start 60"),
        ("0 a\n60 b\n20 c\n90 end\n", "line 3: the time decreases"),
        ("0.0 1.5 20.0 A\n", "three numbers of unclear meaning"),
        ("Time (min),Section\n0,intro\n0.25,verse\n", "line 3: '0.25' in a column of minutes"),
        ("time (hh:mm),label\n0:00,a\n0:03,end\n", "line 1: the header 'time .hh:mm., label'"),
        ("bar,label\n1,intro\n9,verse\n46,end\n", "line 1: the header 'bar, label'"),
        ("Takt Teil\n1 intro\n9 verse\n46 end\n", "line 1: the header 'Takt, Teil'"),
        ("# bar label\n1 intro\n9 verse\n46 end\n", "line 1: the header '#bar, label'"),
        ("start_ms,end,label\n0,9,a\n", "state the unit in every column"),
        ("0,15,intro\n15,75,verse\n90,90,chorus\n", "only if the second column is a duration"),
        ("1,0,12.5,a\n2,12.5,80,b\n3,80,99,c\n", "count the rows"),
        ("   start  label\n0  0.0  a\n1  12.5  b\n2  80.0  end\n", "the header has 2 words"),
        ("0:00 - 0:15 a\n0:15 - 1:3O b\n1:30 - 2:00 c\n", "line 2: .* valid range"),
        ("intro 0 12\nverse 12 80\n8 bars 80 99\n", "line 1: 'intro' is not a time"),
        ("1 intro\n2 verse\n3 end\n", "count the rows"),
        ("1-8 intro\n9-24 verse\n25-32 chorus\n", "look like bar numbers"),
        ("0 1250 a\n1250 8325 b\n8325 10000 c\n", "the median section would last"),
        (f"{CSV_ROWS}start,end,label\n", "line 4: 'start' is not a time"),
        ("-5 10 a\n", "negative"),
        ("0 60 A\n0 30 a\n30 60 b\n", "overlap"),
        ("0 90000 a\n90000 200000 b\n", "times must be in seconds"),
        ("0 intro\n10 verse\n", "'verse' at 10 s, has no end"),
        ("5 5 end\n", "duration of 0"),
        ("0 1 a\n" * 200_000, "limit of 1000000 bytes"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_read_sections_invalid_file_names_the_cause(write_file, text, cause):
    with pytest.raises(MsafSkipError, match=rf"song\.txt: .*{cause}"):
        read_sections(write_file(text))


def test_read_sections_first_column_of_numeric_labels_keeps_the_delimiter(write_file):
    sections = read_sections(write_file("label\tstart\tend\nA\t0\t36\n8 bars\t36\t50\n"))
    assert (sections.times.tolist(), sections.labels) == ([0, 36, 50], ["A", "8 bars"])


def test_read_sections_unlabelled_minutes_raises(write_file):
    with pytest.raises(MsafSkipError, match=r"song\.txt: all 3 sections start in the first 1\.5 s"):
        read_sections(write_file("0,intro\n0.25,verse\n1.5,chorus\n"), audio=180)


def test_read_sections_rwc_name_reads_hundredths(write_file):
    text = '0\t1250\t"intro"\n1250\t8325\t"verse 1"\t(+1)\n8325\t10000\t"chorus"\n'
    sections = read_sections(write_file(text, "RM-P001.CHORUS.TXT"))
    assert (sections.times.tolist(), sections.labels) == (TIMES, LABELS)


@pytest.mark.parametrize(
    ("text", "times", "labels"),
    [
        ("0:00-0:14 a\n0:15-0:29 b\n0:30-0:45 c\n", [0, 15, 30, 45], ["a", "b", "c"]),
        ("0:00 - 2 guitars\n0:15 - 1\n0:30 - end\n", [0, 15, 30], ["2 guitars", "1"]),
        ("0 - 10 a\n10 - 20 b\n30 - 40 c\n", [0, 10, 20, 30, 40], ["a", "b", "unannotated", "c"]),
    ],
)
def test_read_sections_typed_list_gives_its_ranges(write_file, text, times, labels):
    sections = read_sections(write_file(text))
    assert (sections.times.tolist(), sections.labels) == (times, labels)


@pytest.mark.parametrize(
    "text",
    [
        "0 intro\n12.5 verse 1\n83.25 chorus\n",
        "start,end,label\n0,12.5,intro\n12.5,83.25,verse 1\n83.25,,chorus\n",
        "Time, part\n0:00 -0:12.5 intro\n0:12.5- 1:23.25 verse 1\n1:23.25 chorus\n",
    ],
)
def test_read_sections_last_row_without_end_ends_with_the_audio(write_file, text):
    sections = read_sections(write_file(text), audio=100)
    assert (sections.times.tolist(), sections.labels) == (TIMES, LABELS)


@pytest.mark.parametrize(
    ("text", "times", "labels"),
    [
        ("0.0\t1\t20.0\tA\n", [0, 20], ["A"]),
        ("0.000,1,8.500,\n8.500,2,11.500,\n", [0, 8.5, 20], ["section 1", "section 2"]),
        ("0.0,1,8.5,A\n12.0,1,8.0,B\n", [0, 8.5, 12, 20], ["A", "unannotated", "B"]),
        ("0 8.5 1\n8.5 20 2\n", [0, 8.5, 20], ["1", "2"]),
        ("0.0 20.0 8 bars\n", [0, 20], ["8 bars"]),
    ],
)
def test_read_sections_third_number_is_duration_or_label(write_file, text, times, labels):
    sections = read_sections(write_file(text))
    assert (sections.times.tolist(), sections.labels) == (times, labels)


def test_read_sections_gaps_and_small_overlaps_give_a_partition(write_file):
    sections = read_sections(write_file("2 10.4 a\n10 20 b\n20.05 30 c\n35 40\n"))
    assert sections.times.tolist() == [0, 2, 10, 20.05, 30, 35, 40]
    assert sections.labels == ["unannotated", "a", "b", "c", "unannotated", "section 4"]


def test_read_sections_unbalanced_quote_keeps_every_row(write_file):
    assert read_sections(write_file('0\t5\t"hey\n5\t9\tyou"\n')).times.tolist() == [0, 5, 9]


@pytest.mark.parametrize("format", ["lab", "audacity", "csv"])
def test_read_levels_exported_result_round_trips(tmp_path, format):
    extended = Segmentation.from_boundaries([6, 12.5, 83.25], 100)
    labels = ["=1+1", 'the "big", loud one', "副歌"]
    Segmentation(np.array(TIMES), labels, list("ABA"), extended=extended).save(
        tmp_path / "a", format
    )
    levels = read_levels(tmp_path / "a")
    assert (levels["structural"].times.tolist(), levels["structural"].labels) == (TIMES, labels)
    if format == "csv":
        assert levels["structural"].letters == list("ABA")
        assert levels["extended"].times.tolist() == extended.times.tolist()


# For each unit: how it writes seconds, and what a header appends to a column's name.
UNITS = {
    "seconds": (lambda time: f"{time:.2f}", ["", "_s", " (sec)", "Time"]),
    "clock": (lambda time: f"{time // 60:.0f}:{time % 60:05.2f}", ["", " (mm:ss)", " (min)"]),
    "milliseconds": (lambda time: f"{time * 1000:.0f}", ["", "_ms"]),
    "hundredths": (lambda time: f"{time * 100:.0f}", ["", "_hundredths"]),
    "minutes": (lambda time: f"{time / 60:.6f}", ["", " (min)", "_minutes"]),
}
COLUMN_NAMES = {
    "start": ["start", "Onset", "from", "anfang"],
    "end": ["end", "Stop", "to", "ende"],
    "duration": ["duration", "length", "dauer"],
    "label": ["label", "Section", "teil"],
    "index": ["", "#", "index"],
}


@st.composite
def generate_label_tables(draw):
    """Return the text of a table of adjacent sections, their boundaries, and their labels."""
    hundredths = st.integers(500, 6000) | st.sampled_from([1000, 1500, 2000, 3000])
    times = np.cumsum([0, *draw(st.lists(hundredths, min_size=3, max_size=8))]) / 100
    label_choices = st.sampled_from(["intro", "verse 1", "A'", "start", "8 bars", "副歌"])
    labels = [draw(label_choices) for _ in times[1:]]
    format_time, suffixes = UNITS[draw(st.just("seconds") | st.sampled_from(list(UNITS)))]
    cells = {
        "start": map(format_time, times[:-1]),
        "end": map(format_time, times[1:]),
        "duration": map(format_time, np.diff(times)),
        "label": labels,
        "index": map(str, range(draw(st.integers(0, 1)), 9)),
    }
    extents = draw(st.lists(st.sampled_from(["end", "duration"]), unique=True))
    columns = [*draw(st.sampled_from([[], [], ["index"]])), "start", *extents, "label"]
    delimiter, lines = draw(st.sampled_from("\t,;| ")), []
    if draw(st.booleans()):
        if delimiter != " ":
            columns = draw(st.permutations(columns))
        suffix = draw(st.sampled_from(suffixes))
        lines.append(
            delimiter.join(
                draw(st.sampled_from(COLUMN_NAMES[key])) + suffix * (key not in ("label", "index"))
                for key in columns
            )
        )
    lines += map(delimiter.join, zip(*(cells[key] for key in columns), strict=False))
    text = draw(st.sampled_from(["", "# by ear\n", "My song\n\n"])) + "\n".join(lines)
    if delimiter in "\t;" and draw(st.booleans()):
        text = text.replace(".", ",")
    return text, times.tolist(), labels


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(generate_label_tables())
def test_read_sections_generated_table_is_correct_or_rejected(write_file, table):
    text, times, labels = table
    try:
        sections = read_sections(write_file(text), audio=times[-1])
    except MsafSkipError:
        return
    assert (sections.times.tolist(), sections.labels) == (pytest.approx(times), labels)


@pytest.mark.parametrize(
    ("label", "function"),
    [
        ("Pre-Chorus", "pre-chorus"),
        ("chorus B", "chorus"),
        ("instchorus", "instrumental"),
        ("Fade-out", "outro"),
        ("no_function", None),
        ("A'", None),
    ],
)
def test_map_label_to_function_other_vocabulary_gives_function(label, function):
    assert map_label_to_function(label) == function
