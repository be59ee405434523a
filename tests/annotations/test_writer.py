import csv
import io
import json
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import jams
import jsonschema
import mir_eval
import numpy as np
import pytest

from msaf_skip import MsafSkipError, Segmentation, __version__, load, segment
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.annotations.writer import FORMATS, get_file_suffix, to_bytes
from msaf_skip.segmentation import LABELS

FLAT = Segmentation(
    np.array([0, 10.25, 20.5, 31.125]),
    ["verse", "pre-chorus", "verse"],
    ["A", "B", "A"],
    np.array([0.75, 0.5], np.float32),
    algorithm="some-nn",
    provenance={"weights_sha256": "abc"},
    source="/home/me/song.mp3",
)
EXTENDED = Segmentation(np.array([0, 5, 10.25, 20.5, 31.125]), ["verse"] * 4, list("abcd"))
TWO_LEVELS = replace(FLAT, extended=EXTENDED)
FULL = replace(
    TWO_LEVELS,
    label_confidences=np.array([0.5, 0.25, 1], np.float32),
    beats=0.25 + np.arange(5) / 2,
    beat_positions=np.array([3, 1, 2, 3, 1]),
)
SCHEMA = json.loads((files("msaf_skip.annotations") / "result.schema.json").read_text())


def test_save_jams_is_valid_and_records_provenance(tmp_path):
    FLAT.save(tmp_path / "song.jams")
    jam = jams.load(str(tmp_path / "song.jams"), strict=True)
    (annotation,) = jam.annotations
    intervals, labels = annotation.to_interval_values()
    np.testing.assert_allclose(intervals, FLAT.intervals)
    assert labels == FLAT.labels
    assert [section.confidence for section in annotation.data] == [None, 0.75, 0.5]
    assert jam.file_metadata.duration == 31.125
    assert annotation.annotation_metadata.version == __version__
    sandbox = annotation.sandbox
    assert (sandbox.algorithm, sandbox.weights_sha256) == ("some-nn", "abc")
    assert (sandbox.letters, sandbox.source) == (["A", "B", "A"], "song.mp3")


def test_save_jams_two_levels_load_in_mir_eval_and_as_reference(tmp_path):
    TWO_LEVELS.save(tmp_path / "song.jams")
    (multi,) = jams.load(str(tmp_path / "song.jams")).search(namespace="multi_segment")
    intervals, labels = jams.eval.hierarchy_flatten(multi)
    assert labels == [FLAT.labels, EXTENDED.labels]
    np.testing.assert_allclose(intervals[1], EXTENDED.intervals)
    levels = read_references(tmp_path / "song.jams")
    assert [level.letters for level in levels.values()] == [FLAT.letters, EXTENDED.letters]


@pytest.mark.parametrize("name", ["song.lab", "song.audacity", "song.TXT"])
def test_save_label_file_loads_in_mir_eval(tmp_path, name):
    TWO_LEVELS.save(tmp_path / name)
    intervals, labels = mir_eval.io.load_labeled_intervals(str(tmp_path / name), delimiter="\t")
    np.testing.assert_allclose(intervals, FLAT.intervals)
    assert labels == FLAT.labels


def test_save_csv_and_json_include_both_levels(tmp_path):
    TWO_LEVELS.save(tmp_path / "song.csv")
    lines = (tmp_path / "song.csv").read_text().splitlines()
    assert lines[0] == "start,end,label,letter,confidence,level"
    assert lines[2] == "10.25,20.5,pre-chorus,B,0.75,structural"
    assert lines[4:6] == ["0.0,5.0,verse,a,,extended", "5.0,10.25,verse,b,,extended"]
    TWO_LEVELS.save(tmp_path / "song.out", "json")
    document = json.loads((tmp_path / "song.out").read_text())
    assert (document["format_version"], document["weights_sha256"]) == (1, "abc")
    assert [section["end"] for section in document["sections"]] == [10.25, 20.5, 31.125]
    assert [section["letter"] for section in document["extended"]] == EXTENDED.letters


def test_save_formula_and_control_characters_are_escaped(tmp_path):
    unsafe = replace(FLAT, labels=["=1+1", "a\tb\nc", 'サビ, "2"'])
    unsafe.save(tmp_path / "song.csv")
    with (tmp_path / "song.csv").open(encoding="utf-8", newline="") as stream:
        assert [row["label"] for row in csv.DictReader(stream)] == ["'=1+1", *unsafe.labels[1:]]
    unsafe.save(tmp_path / "song.lab")
    assert (tmp_path / "song.lab").read_text("utf-8").splitlines()[1].split("\t")[2:] == ["a b c"]


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "beats"])
def test_save_infers_format_from_suffix(song_file, tmp_path, format):
    path = tmp_path / "new" / f"song{get_file_suffix(format)}"
    segment(song_file, algorithm="baseline").save(
        path, "rekordbox" if path.suffix == ".xml" else None
    )
    assert b"section 4" in path.read_bytes()


def test_save_to_audio_path_raises_and_keeps_file(song_file):
    before = song_file.read_bytes()
    with pytest.raises(MsafSkipError, match=r"song\.wav: unknown format 'wav'"):
        FLAT.save(song_file)
    with pytest.raises(MsafSkipError, match="has the suffix of an audio file"):
        FLAT.save(song_file, "chapters")
    assert song_file.read_bytes() == before


def test_to_text_json_has_rhythm_under_all_in_one_keys():
    document = json.loads(FULL.to_text("json"))
    assert document == FULL.to_dict()
    assert (document["bpm"], document["downbeats"]) == (120, [0.75, 2.25])
    assert document["beats"] == [0.25, 0.75, 1.25, 1.75, 2.25]
    assert document["beat_positions"] == [3, 1, 2, 3, 1]
    assert [section["label_confidence"] for section in document["sections"]] == [0.5, 0.25, 1]
    assert (FLAT.to_dict()["bpm"], FLAT.to_dict()["beats"]) == (None, [])


def test_to_text_jams_has_rhythm_and_label_confidences():
    jam = jams.load(io.StringIO(FULL.to_text("jams")), strict=True)
    times, positions = jam.annotations["beat", 0].to_event_values()
    assert (times.tolist(), positions) == (FULL.beats.tolist(), [3, 1, 2, 3, 1])
    assert jam.annotations["tempo", 0].data[0].value == 120
    assert jam.annotations["segment_open", 0].sandbox.label_confidences == [0.5, 0.25, 1]


@pytest.mark.parametrize("result", [FLAT, EXTENDED, FULL, Segmentation(np.array([0, 1.0]), ["a"])])
def test_from_dict_round_trips_to_dict(result):
    assert Segmentation.from_dict(result.to_dict()).to_dict() == result.to_dict()


@pytest.mark.parametrize("name", ["song.json", "song.jams"])
def test_load_saved_result_round_trips(name, tmp_path):
    FULL.save(tmp_path / name)
    assert load(tmp_path / name).to_dict() == FULL.to_dict()


@pytest.mark.parametrize("suffix", ["json", "jams", "csv", "lab"])
def test_load_first_release_result_keeps_fields(suffix):
    directory = Path(__file__).parents[1] / "released" / "files"
    stored = json.loads((directory / "result.json").read_text())
    loaded = load(directory / f"result.{suffix}").to_dict()
    keys = ["start", "end", "label"] + ["letter", "confidence"] * (suffix != "lab")
    for level in ["sections"] + ["extended"] * (suffix != "lab"):
        for row, expected in zip(loaded[level], stored.pop(level), strict=True):
            assert [row[key] for key in keys] == pytest.approx([expected[key] for key in keys])
    if suffix in ("json", "jams"):
        assert stored.items() <= loaded.items()


def test_load_with_audio_ends_last_section_and_sets_source(song_file, tmp_path):
    (tmp_path / "marks.txt").write_text("0 intro\n12 verse\n")
    result = load(tmp_path / "marks.txt", audio=song_file)
    assert result.times.tolist() == pytest.approx([0, 12, 40])
    assert f'FILE "{song_file.name}"' in result.to_text("cue")


def test_from_dict_restores_provenance_and_beats():
    rebuilt = Segmentation.from_dict(FULL.to_dict())
    assert (rebuilt.algorithm, rebuilt.source) == ("some-nn", "song.mp3")
    assert rebuilt.provenance == {"weights_sha256": "abc"}
    assert (rebuilt.downbeats.tolist(), rebuilt.extended.bpm) == ([0.75, 2.25], 120)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "needs a newer msaf_skip"),
        ({"sections": []}, "not a valid result: it has no"),
        ({"sections": [{"end": 5}]}, "'start' is missing"),
        ({"sections": [{"start": 0, "end": float("nan"), "label": "a"}]}, "must be finite"),
        ({"beats": [1, 2]}, "2 beats but 5 beat_positions"),
    ],
)
def test_from_dict_invalid_document_names_cause(change, cause):
    with pytest.raises(MsafSkipError, match=cause):
        Segmentation.from_dict(FULL.to_dict() | change)


@pytest.mark.parametrize("format", FORMATS)
def test_save_to_stream_matches_file(format, tmp_path):
    result = replace(FULL, labels=["サビ", "b", "c"])
    result.save(tmp_path / "out", format)
    result.save(binary := io.BytesIO(), format)
    assert binary.getvalue() == (tmp_path / "out").read_bytes()
    if format != "midi":
        result.save(text := io.StringIO(), format)
        assert text.getvalue() == result.to_text(format) == binary.getvalue().decode()


def test_save_to_stream_without_suitable_format_raises():
    with pytest.raises(MsafSkipError, match="requires format="):
        FLAT.save(io.StringIO())
    with pytest.raises(MsafSkipError, match="pass a binary stream"):
        FLAT.save(io.StringIO(), "midi")
    with pytest.raises(MsafSkipError, match="format=midi is binary"):
        FLAT.to_text("midi")


def test_import_writer_loads_no_large_library():
    code = (
        "import sys, msaf_skip.annotations.writer;"
        "sys.exit(bool({'av', 'jams', 'mido', 'pandas'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_to_dict_has_metre_and_section_tempos():
    document = FULL.to_dict()
    assert document["beats_per_bar"] == 3
    assert [section["bpm"] for section in document["sections"]] == [120, None, None]
    assert [section["bpm"] for section in document["extended"]] == [120, None, None, None]


def test_to_text_jsonl_is_json_on_one_line():
    result = replace(FULL, labels=["a\nb", "\u2028", "c"])
    (line,) = result.to_text("jsonl").splitlines()
    assert json.loads(line) == result.to_dict()


def test_save_beats_has_time_and_position_on_each_line(tmp_path):
    FULL.save(tmp_path / "song.beats")
    times, positions = mir_eval.io.load_time_series(str(tmp_path / "song.beats"), delimiter="\t")
    assert (times.tolist(), positions.tolist()) == (FULL.beats.tolist(), [3, 1, 2, 3, 1])
    assert replace(FLAT, beats=[1, 1.5]).to_text("beats") == "1.000000\n1.500000\n"


def test_to_bytes_source_name_replaces_file_name():
    document = json.loads(to_bytes(FULL, "json", source_name="live/song.mp3"))
    assert document == FULL.to_dict() | {"source": "live/song.mp3"}


def test_schema_describes_every_written_key(song_file):
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    section = SCHEMA["$defs"]["section"]["properties"]
    document = segment(song_file, hier=True).to_dict()
    jsonschema.validate(document, SCHEMA)
    assert document.keys() == SCHEMA["properties"].keys()
    assert document["sections"][0].keys() == section.keys()
    assert section["label"]["examples"] == list(LABELS)


def test_schema_accepts_written_and_released_results():
    released = sorted((Path(__file__).parents[1] / "released").rglob("result.json"))
    assert len(released) == 2
    texts = [result.to_text("json") for result in (FLAT, EXTENDED, FULL)]
    for text in [*texts, *(path.read_text() for path in released)]:
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    "change", [{"bpm": "120"}, {"sections": []}, {"extended": [{"start": 0}]}, {"beats": [None]}]
)
def test_schema_rejects_invalid_document(change):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(FULL.to_dict() | change, SCHEMA)
