import pytest

from msaf_skip import MsafSkipError
from msaf_skip.annotations.word_files import read_word_intervals

LAYOUTS = {
    "jamendolyrics": "word_start,word_end,line_end\n8.75,9.25,nan\n9.25,9.5,9.5\n12,12.5,12.5\n",
    "no header": "8.75,9.25\n9.25,9.5\n12,12.5\n",
    "audacity": '8.75\t9.25\t99\n9.25\t9.5\t"red\n12\t12.5\tballoons, oh\n',
    "unsorted": "12 12.5 c\n8.75 9.25 a\n9.25 9.5 b\n",
    "word first": "word;start_ms;duration_ms\ntime;8750;500\nto;9250;250\nend;12000;500\n",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_word_intervals_any_layout_gives_seconds(tmp_path, layout):
    (path := tmp_path / "song.csv").write_text(LAYOUTS[layout])
    assert read_word_intervals(path).tolist() == [[8.75, 9.25], [9.25, 9.5], [12, 12.5]]


def test_read_word_intervals_header_only_has_no_words(tmp_path):
    (path := tmp_path / "song.csv").write_text("word_start,word_end\n")
    assert read_word_intervals(path).shape == (0, 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("8750,9250\n9250,9500\n", "median word duration is 375 s"),
        ("8.75,0.5\n9.25,0.25\n", "line 1: expected 0 <= start <= end"),
        ("start,word\n8.75,a\n", "names no end"),
        ("8.75 a\n9.25 b\n", "line 1: 'a' is not a time"),
        ("first_frame,last_frame\n1,5\n", "the header 'first_frame, last_frame'"),
    ],
)
def test_read_word_intervals_invalid_file_names_the_cause(tmp_path, text, cause):
    (path := tmp_path / "song.csv").write_text(text)
    with pytest.raises(MsafSkipError, match=rf"song\.csv: .*{cause}"):
        read_word_intervals(path)
