import json
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from msaf_skip import MsafSkipError, Segmentation, load
from msaf_skip.annotations.jams_files import write_reference
from msaf_skip.annotations.reader import read_annotators, read_levels, read_sections

EXTENDED = Segmentation(np.array([0, 4, 10.5, 30]), ["verse", "verse", "chorus"], list("aab"))
RESULT = Segmentation(
    np.array([0, 10.5, 30]),
    ["verse", "chorus"],
    ["A", "B"],
    np.array([0.75]),
    extended=EXTENDED,
    algorithm="structure-nn",
    provenance={"licence": "MIT"},
    source="song.wav",
)
SEGMENTS = [{"start": 0, "end": 1, "label": "start"}, {"start": 1, "end": 9, "label": "verse"}]
ESTIMATION = {
    "namespace": "segment_open",
    "sandbox": {"boundaries_id": "sf"},
    "data": [{"time": time, "duration": 5, "value": "@"} for time in (0, 5)],
}


@pytest.fixture
def write_json(tmp_path):
    def write_document(document, name="song.json"):
        (tmp_path / name).write_text(json.dumps(document))
        return tmp_path / name

    return write_document


@pytest.mark.parametrize("format", ["json", "jams", "csv"])
def test_read_sections_saved_result_without_suffix_round_trips(tmp_path, format):
    RESULT.save(tmp_path / "song", format)
    result = read_sections(tmp_path / "song")
    for actual, expected in zip(result.levels, RESULT.levels, strict=True):
        assert actual.times.tolist() == expected.times.tolist()
        assert (actual.labels, actual.letters) == (expected.labels, expected.letters)
    assert result.confidences.tolist() == [0.75]
    if format != "csv":
        assert (result.algorithm, result.source) == ("structure-nn", "song.wav")
        assert result.provenance == {"licence": "MIT"}


@pytest.mark.parametrize(
    "bar_fields", [{"beat_positions": [3, 1, 2, 3, 1]}, {"downbeats": [1.01, 2.5]}]
)
def test_read_sections_all_in_one_json_gives_sections_and_beats(write_json, bar_fields):
    beats = [0.5, 1, 1.5, 2, 2.5]
    document = {
        "path": "/a/song.wav",
        "bpm": 120,
        "beats": beats,
        "segments": SEGMENTS,
        **bar_fields,
    }
    result = read_sections(write_json(document))
    assert (result.times.tolist(), result.labels) == ([0, 1, 9], ["start", "verse"])
    assert (result.beats.tolist(), result.beat_positions.tolist()) == (beats, [3, 1, 2, 3, 1])


def test_read_sections_json_list_gives_sections(write_json):
    assert read_sections(write_json(SEGMENTS)).times.tolist() == [0, 1, 9]


def test_read_sections_msaf_no_label_value_gives_default_labels(write_json):
    assert read_sections(write_json({"annotations": [ESTIMATION]})).labels == [
        "section 1",
        "section 2",
    ]


def test_read_sections_two_unicode_forms_give_one_label(write_json):
    rows = [SEGMENTS[0] | {"label": "refr\u00e3o"}, SEGMENTS[1] | {"label": " refra\u0303o "}]
    assert read_sections(write_json(rows)).labels == ["refr\u00e3o"] * 2


def test_read_sections_jams_hierarchy_gives_outer_levels_and_beats(write_json):
    def make_rows(*triples):
        return [
            {"time": time, "duration": length, "value": value} for time, length, value in triples
        ]

    sections = [(0, 0, 30), (1, 0, 10), (1, 10, 20), (2, 0, 5), (2, 5, 5), (2, 10, 20)]
    nested = make_rows(
        *((time, length, {"label": "a", "level": depth}) for depth, time, length in sections)
    )
    annotations = [
        {"namespace": "beat", "data": make_rows((1, 0, 4.0), (2, 0, "1"), (3, 0, None))},
        {"namespace": "multi_segment", "data": nested},
    ]
    result = read_sections(write_json({"annotations": annotations}, "song.jams"))
    assert (result.times.tolist(), result.extended.times.tolist()) == ([0, 30], [0, 5, 10, 30])
    assert (result.beats.tolist(), result.downbeats.tolist()) == ([1, 2, 3], [2])


def test_read_annotators_only_jams_has_several(tmp_path):
    write_reference(tmp_path / "a.jams", {"structural": RESULT}, {"structural": EXTENDED})
    annotators = read_annotators(tmp_path / "a.jams")
    assert [len(levels["structural"].labels) for levels in annotators] == [2, 3]
    RESULT.save(tmp_path / "a.lab")
    with pytest.raises(MsafSkipError, match="no annotator 1; the file has 1"):
        read_levels(tmp_path / "a.lab", annotator=1)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"sections": [{"annotation_metadata": {}, "data": []}]}, "before version 0.2"),
        ({"format_version": 99, "sections": SEGMENTS}, "needs a newer msaf_skip"),
        ({"track": {}}, 'no "annotations", "sections" or "segments"'),
        ({"segments": [{"end": 5}]}, "'start' is missing"),
        ({"segments": [{"start": 0, "end": float("nan")}]}, "must be finite"),
        ({"segments": SEGMENTS, "beats": [1, 2], "beat_positions": [1]}, "2 beats but 1"),
        ({"segments": SEGMENTS, "beats": [2, 1]}, "increasing"),
        ({"segments": SEGMENTS, "beats": [500, 1000, 1500]}, "median beat interval is 500 s"),
        ({"annotations": [ESTIMATION, ESTIMATION]}, r"2 runs of MSAF \(sf, sf\)"),
        (7, "not a valid"),
    ],
)
def test_read_sections_invalid_json_names_the_cause(write_json, document, cause):
    with pytest.raises(MsafSkipError, match=rf"song\.json: .*{cause}"):
        read_sections(write_json(document))


@pytest.mark.parametrize("suffix", [".jams", ".json", ".lab"])
@pytest.mark.parametrize(
    ("scale", "is_accepted"), [(1000, 0), (2, 0), (1.2, 1), (0.7, 1), (1 / 60, 0)]
)
def test_read_sections_duration_mismatch_raises(tmp_path, suffix, scale, is_accepted):
    audio, path = tmp_path / "song.wav", tmp_path / f"song{suffix}"
    soundfile.write(audio, np.zeros(30 * 8000), 8000)
    Segmentation(RESULT.times * scale, RESULT.labels).save(path)
    for audio_or_duration in (audio, 30, np.float32(30)):
        if is_accepted:
            assert read_sections(path, audio=audio_or_duration).duration == pytest.approx(
                30 * scale
            )
        else:
            with pytest.raises(MsafSkipError, match=rf"{suffix} and .* 30\.0 s differ by more"):
                read_sections(path, audio=audio_or_duration)


BEATS, POSITIONS = [0.5, 1, 1.5, 2, 2.5, 3], [0, 3, 1, 2, 3, 1]
WITH_BEATS = Segmentation(
    np.array([0, 2, 30]),
    ["speech", "verse"],
    beats=np.array(BEATS),
    beat_positions=np.array(POSITIONS),
)


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".jams", ".beats"])
def test_load_saved_result_keeps_beats(tmp_path, suffix):
    WITH_BEATS.save(tmp_path / f"song{suffix}")
    result = load(tmp_path / f"song{suffix}")
    assert (result.beats.tolist(), result.beat_positions.tolist()) == (BEATS, POSITIONS)
    assert result.labels == (["section 1"] if suffix == ".beats" else ["speech", "verse"])


def test_load_beats_file_with_audio_spans_the_audio(tmp_path):
    soundfile.write(tmp_path / "song.wav", np.zeros(30 * 8000), 8000)
    for result in (WITH_BEATS, RESULT):
        result.save(tmp_path / "song.beats")
        loaded = load(tmp_path / "song.beats", audio=tmp_path / "song.wav")
        assert (loaded.times.tolist(), loaded.beats.tolist()) == ([0, 30], result.beats.tolist())


def test_load_beats_parameter_sets_beats_of_every_level(tmp_path):
    RESULT.save(tmp_path / "song.csv")
    WITH_BEATS.save(tmp_path / "song.beats")
    result = load(tmp_path / "song.csv", beats=tmp_path / "song.beats")
    assert [level.downbeats.tolist() for level in result.levels] == [[1.5, 3], [1.5, 3]]


def test_load_several_json_lines_raises(tmp_path):
    (tmp_path / "all.jsonl").write_text(RESULT.to_text("jsonl") * 2)
    with pytest.raises(MsafSkipError, match="contains several results"):
        load(tmp_path / "all.jsonl")


def make_beat_data(**attributes):
    """Return an object with the attributes of mirdata's BeatData."""
    defaults = {"times": np.array(BEATS), "positions": np.array(POSITIONS, float)}
    return SimpleNamespace(
        **defaults | {"time_unit": "s", "position_unit": "bar_index"} | attributes
    )


def test_load_mirdata_objects_gives_sections_and_beats():
    intervals = np.array([[0, 10_500], [12_000, 30_000.0]])
    sections = SimpleNamespace(intervals=intervals, interval_unit="ms", labels=["verse", "chorus"])
    result = load(sections, beats=make_beat_data())
    assert result.times.tolist() == [0, 10.5, 12, 30]
    assert result.labels == ["verse", "unannotated", "chorus"]
    assert (result.beats.tolist(), result.beat_positions.tolist()) == (BEATS, POSITIONS)


@pytest.mark.parametrize(
    "attributes", [{"positions": None}, {"position_unit": "global_index", "positions": range(1, 7)}]
)
def test_load_mirdata_beats_without_bars_has_no_downbeats(attributes):
    result = load(make_beat_data(**attributes))
    assert (result.beats.tolist(), result.downbeats.tolist()) == (BEATS, [])


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (make_beat_data(time_unit="ticks"), "time_unit='ticks' is not supported"),
        (make_beat_data(position_unit="bar_fraction"), "position_unit='bar_fraction'"),
        (None, "got NoneType"),
    ],
)
def test_load_unsupported_object_raises(annotation, cause):
    with pytest.raises(MsafSkipError, match=cause):
        load(annotation)
