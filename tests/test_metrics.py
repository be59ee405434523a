import json

import mir_eval
import numpy as np
import pytest

from msaf_skip import Segmentation
from msaf_skip.annotations.beat_files import AnnotatedBeats
from msaf_skip.metrics import Reference, compute_l_measure, get_output_types, score_estimate


def make_level(times, labels, **fields):
    return Segmentation(np.array(times, float), labels.split(), **fields)


def compute_scores(estimate, structural, extended=None, beats=None, level_name="structural"):
    levels = {"structural": structural} | ({"extended": extended} if extended else {})
    reference = Reference(levels, {name: level.intervals for name, level in levels.items()}, beats)
    return score_estimate(reference, estimate, level_name, get_output_types(estimate))


@pytest.mark.parametrize("end", [38.0, 40.0, 43.0])
def test_score_estimate_matches_mir_eval(end):
    annotation = make_level([0, 9, 20, 31, 40], "verse chorus verse outro", letters=list("ABAB"))
    estimate = make_level([0, 9.3, 18, 25, 33, end], "x y x z y")
    scores = compute_scores(estimate, annotation)
    expected = mir_eval.segment.evaluate(
        annotation.intervals, annotation.letters, estimate.intervals, estimate.labels
    )
    names = {"pairwise_F": "Pairwise F-measure", "V_measure": "V-measure", "NCE_F": "NCE F-measure"}
    assert [scores[name] for name in names] == [expected[name] for name in names.values()]
    for name, window in (("HR.5F", 0.5), ("HR3F", 3)):
        for suffix, trim in (("", True), ("_untrimmed", False)):
            hits = mir_eval.segment.detection(
                annotation.intervals, estimate.intervals, window, trim=trim
            )
            assert scores[name + suffix] == hits[2]
    assert "label_accuracy" not in scores


def test_score_estimate_ignores_section_starting_at_reference_end():
    scores = compute_scores(
        make_level([0, 20, 40, 42], "verse chorus end"), make_level([0, 20, 40], "verse chorus")
    )
    assert (scores["pairwise_F"], scores["label_accuracy"]) == (1, 1)


def test_score_estimate_with_default_labels_omits_clustering_scores():
    estimate = Segmentation.from_boundaries(np.array([20.0]), 40)
    assert "pairwise_F" not in compute_scores(estimate, make_level([0, 20, 40], "verse chorus"))


def test_score_estimate_maps_labels_to_functions_across_vocabularies():
    annotation = make_level([0, 10, 20, 30, 40, 50], "Verse_1 Pre-Chorus Refrain Solo no_function")
    estimate = make_level([0, 20, 25, 30, 50], "verse chorus bridge inst")
    assert compute_scores(estimate, annotation)["label_accuracy"] == pytest.approx(35 / 40)
    assert "label_accuracy" not in compute_scores(estimate, make_level([0, 1, 50], "Silence A"))


def test_compute_l_measure_matches_mir_eval_and_extended_level_uses_finer_boundaries():
    annotation = make_level([0, 6, 12], "A B"), make_level([0, 3, 6, 9, 12], "a b a c")
    estimate = make_level([0, 5, 12], "A B", extended=make_level([0, 3, 5, 9, 12], "a b b a"))
    arguments = [
        [getattr(level, part) for level in levels]
        for levels in (annotation, estimate.levels)
        for part in ("intervals", "labels")
    ]
    levels = dict(zip(("structural", "extended"), annotation, strict=True))
    reference = Reference(levels, {name: level.intervals for name, level in levels.items()})
    assert compute_l_measure(reference, estimate) == mir_eval.hierarchy.lmeasure(*arguments)[2]
    assert compute_scores(estimate, *annotation, level_name="extended")["HR.5F"] == pytest.approx(
        2 / 3
    )


def test_score_estimate_ignores_beats_in_first_5_seconds():
    beats = np.arange(80) / 2
    estimate = make_level(
        [0, 40], "A", beats=beats[10:] + 0.05, beat_positions=np.arange(70) % 4 + 1
    )
    scores = compute_scores(
        estimate, make_level([0, 40], "A"), beats=AnnotatedBeats(beats, beats[::4])
    )
    assert (scores["beat_F"], scores["downbeat_F"]) == (1, 0)


def test_score_estimate_with_rounded_reference_times_counts_boundaries_once(tmp_path):
    rows = [{"time": time, "duration": 9.999, "value": "A"} for time in (0, 10, 20)]
    path = tmp_path / "rounded.jams"
    path.write_text(json.dumps({"annotations": [{"namespace": "segment_open", "data": rows}]}))
    scores = score_estimate(
        Reference.read(path), make_level([0, 10, 20, 30], "A A A"), "structural", ["boundaries"]
    )
    assert (scores["HR.5F"], scores["HitRate_t0.5R"]) == (1, 0.5)
