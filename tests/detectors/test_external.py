"""Detectors that another package adds by an entry point."""

import sys

import numpy as np
import pytest

from msaf_skip import MsafSkipError, segment, table1
from msaf_skip.detectors.registry import DETECTORS, add_installed_detectors
from msaf_skip.plugin.patches import register_detectors

CODE = """
import soundfile

def tens(path, min_duration=10):
    starts = list(range(0, round(soundfile.info(path).duration), min_duration))
    return starts, ["xy"[number % 2] for number in range(len(starts))]

def frames(path):
    return [0, 431, 1292, 2153]
"""
ENTRY_POINTS = """[msaf_skip.detectors]
sf-tens = other_package:tens
frames = other_package:frames
broken = other_package:missing
sf = other_package:tens
"""


@pytest.fixture(autouse=True)
def installed_package(msaf, tmp_path, monkeypatch):
    info = tmp_path / "site-packages" / "other_package-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: other_package\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (info.parent / "other_package.py").write_text(CODE)
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setattr(msaf.algorithms, "__all__", list(msaf.algorithms.__all__))
    with pytest.warns(UserWarning, match="'sf', is already in use"):
        add_installed_detectors()
    register_detectors(msaf)
    yield
    del DETECTORS["sf-tens"], DETECTORS["frames"], DETECTORS["broken"]
    sys.modules.pop("other_package", None)


def test_segment_with_entry_point_forwards_audio_and_supported_options(song_file, song_samples):
    result = segment(song_file, algorithm="sf-tens")
    assert (result.times.tolist(), result.labels) == ([0, 10, 20, 30, 40], list("xyxy"))
    assert result.algorithm == "sf-tens"
    halves = segment(song_samples, 22050, algorithm="sf-tens", min_duration=20)
    assert halves.times.tolist() == [0, 20, 40]
    with pytest.raises(MsafSkipError, match=r"sf-tens cannot run with .*n_segments"):
        segment(song_file, algorithm="sf-tens", n_segments=3)


def test_entry_point_runs_and_is_scored_in_msaf_and_table1(msaf, dataset, tmp_path):
    (times, labels), _ = msaf.process(dataset, boundaries_id="sf-tens", n_jobs=1)
    np.testing.assert_array_equal(times, [0, 10, 20, 30, 40])
    assert labels.tolist() == [0, 1, 0, 1]
    assert msaf.eval.process(dataset, "sf-tens", n_jobs=1)["PWF"].tolist() == [1, 1]
    table = table1(dataset, tmp_path / "table", algorithms=["sf-tens"], n_jobs=1)
    assert table.summary["inner_0.5F"].tolist() == [1]


def test_segment_with_unimportable_entry_point_names_cause(song_file):
    with pytest.raises(MsafSkipError, match="broken: other_package:missing cannot be imported"):
        segment(song_file, algorithm="broken")


def test_entry_point_returning_frame_indices_is_rejected(song_file, dataset, tmp_path):
    with pytest.raises(MsafSkipError, match=r"the result of frames.*seconds"):
        segment(song_file, algorithm="frames")
    with pytest.raises(MsafSkipError, match=r"the result of frames.*seconds"):
        table1(dataset, tmp_path / "table", algorithms=["frames"], n_jobs=1)


def test_table1_with_entry_point_does_not_cache_its_estimates(dataset, tmp_path, monkeypatch):
    for boundary in (10, 15):
        monkeypatch.setattr("other_package.tens", lambda path, time=boundary: [time])
        table = table1(dataset, tmp_path / "table", algorithms=["sf-tens"], n_jobs=1)
        assert table.estimates["one"]["sf-tens"].times[1] == boundary
