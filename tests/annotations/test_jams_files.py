import json

import jams
import numpy as np
import pytest

from msaf_skip import MsafSkipError, Segmentation
from msaf_skip.annotations.jams_files import (
    read_reference_annotators,
    read_references,
    write_reference,
)
from msaf_skip.metrics import compute_inner_f


def make_annotation(rows, namespace="segment_open", **sandbox):
    data = [{"time": time, "duration": length, "value": value} for time, length, value in rows]
    return {"namespace": namespace, "data": data, "sandbox": sandbox}


@pytest.fixture
def write_jams(tmp_path):
    def write_annotations(*annotations, duration=30):
        path = tmp_path / "song.jams"
        document = {"file_metadata": {"duration": duration}, "annotations": annotations}
        path.write_text(json.dumps(document))
        return path

    return write_annotations


def test_write_reference_levels_and_annotators_round_trip(tmp_path):
    structural = Segmentation(np.array([0, 10.5, 30]), ["verse", "chorus"], ["A", "B"])
    extended = Segmentation(np.array([0, 5, 10.5, 30]), ["a", "a", "b"])
    path = tmp_path / "song.jams"
    write_reference(
        path, {"structural": extended}, {"extended": extended, "structural": structural}
    )
    jams.load(str(path), validate=True)
    assert list(read_references(path)) == ["structural"]
    second = read_references(path, annotator=1)
    assert list(second) == ["structural", "extended"]
    assert second["structural"].times.tolist() == [0, 10.5, 30]
    assert (second["structural"].labels, second["structural"].letters) == (
        structural.labels,
        ["A", "B"],
    )
    assert (second["extended"].labels, second["extended"].letters) == (extended.labels, None)


def test_read_references_salami_levels_follow_namespaces(write_jams):
    path = write_jams(
        make_annotation([(0, 20, "verse"), (20, 10, "outro")], "segment_salami_function"),
        make_annotation([(0, 5, "a"), (5, 25, "b")], "segment_salami_lower"),
        make_annotation([(0, 10, "A"), (10, 10, "A"), (20, 10, "B")], "segment_salami_upper"),
        make_annotation([(0, 30, "Z")], "segment_salami_upper"),
    )
    structural, extended = read_references(path).values()
    assert (structural.labels, structural.letters) == (["verse", "verse", "outro"], list("AAB"))
    assert extended.times.tolist() == [0, 5, 30]
    assert read_references(path, annotator=1)["structural"].labels == ["Z"]
    with pytest.raises(MsafSkipError, match="no annotator 2"):
        read_references(path, annotator=2)


@pytest.mark.parametrize("namespace", ["segment_salami_lower", "segment_salami_function"])
def test_read_references_single_annotation_is_structural(write_jams, namespace):
    path = write_jams(
        make_annotation([(0, 0, 1)], "beat"), make_annotation([(0, 30, "a")], namespace)
    )
    assert list(read_references(path)) == ["structural"]


def test_read_references_gaps_and_overlaps_give_a_partition(write_jams):
    rows = [(20, 5, "d"), (0.05, 4.949, "a"), (5, 0, "empty"), (5, 6, "b"), (10, 5, "c")]
    path = write_jams(make_annotation([*rows, (10, 5, "c")]))
    level = read_references(path)["structural"]
    assert level.times.tolist() == [0, 5, 10, 15, 20, 25, 30]
    assert level.labels == ["a", "b", "c", "unannotated", "d", "unannotated"]
    intervals = read_reference_annotators(path)[0].intervals["structural"]
    assert intervals[[0, -1]].tolist() == [[0.05, 4.999], [20, 25]]


def test_read_reference_annotators_omits_an_invalid_second_annotator(write_jams):
    first = make_annotation([(10, 20, "B"), (0, 8, "A")], functions=["chorus", "verse"])
    references = read_reference_annotators(write_jams(first, make_annotation([(0, 30, "Z")])))
    assert references[0].levels["structural"].labels == ["verse", "unannotated", "chorus"]
    assert references[0].intervals["structural"].tolist() == [[0, 8], [10, 30]]
    assert [reference.values["structural"] for reference in references.values()] == [
        ["A", "B"],
        ["Z"],
    ]
    assert list(read_reference_annotators(write_jams(first, make_annotation([(-5, 9, "Z")])))) == [
        0
    ]


def test_read_references_dense_form_gives_sections(write_jams):
    data = {"time": [0, 10], "duration": [10, 20], "value": ["a", "b"]}
    path = write_jams({"namespace": "segment_open", "data": data}, duration=None)
    assert read_references(path)["structural"].times.tolist() == [0, 10, 30]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ('{"annotations": [', "not a valid JAMS"),
        ("[]", "not a valid JAMS"),
        ('{"annotations": []}', "no section annotation"),
        (json.dumps({"annotations": [make_annotation([(-1, 5, "a")])]}), "got start -1"),
    ],
)
def test_read_references_invalid_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.jams").write_text(text)
    with pytest.raises(MsafSkipError, match=rf"bad\.jams.*{cause}"):
        read_references(tmp_path / "bad.jams")


def test_compute_inner_f_ignores_edges_and_weights_precision():
    reference = np.array([0, 1, 10, 20, 30, 40])
    assert compute_inner_f(reference, np.array([0, 0.3, 10, 20, 30, 39, 40]), 0.5) == 1
    one_hit = np.array([0, 12, 40])
    assert compute_inner_f(reference, one_hit, 0.5) == 0
    assert compute_inner_f(reference, one_hit, 3) == pytest.approx(1.3364 / 3 / (0.3364 + 1 / 3))
    assert compute_inner_f(reference, np.array([0, 40]), 3) == 0
