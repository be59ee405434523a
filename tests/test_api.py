"""`segment` and `segment_files`, with invariants tested on seeded random songs and options."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import SAMPLE_RATE, synthesize_song, write_analysis, write_profile

import msaf_skip
from msaf_skip import MsafSkipError, Segmentation, load, segment, segment_files
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.detectors.registry import DETECTORS

LABELS = ["verse", "pre-chorus", "solo, 2nd", 'the "hook"', "サビ", "refrão", "7"]


def draw_times(rng, duration):
    inner = np.unique(rng.uniform(0, duration, rng.integers(6)).round(1))
    return [0.0, *inner[(inner > 0) & (inner < duration - 0.1)], duration]


@pytest.mark.parametrize("algorithm", DETECTORS)
@pytest.mark.parametrize(("seed", "duration"), [*enumerate([0.3, 2.1, 9.7, 33.3, 61.0])])
def test_segment_random_song_and_options_give_valid_times(tmp_path, algorithm, seed, duration):
    rng = np.random.default_rng([seed, *algorithm.encode()])
    detector, times = DETECTORS[algorithm], draw_times(rng, duration)
    samples = synthesize_song(times, rng.choice(["verse", "chorus"], len(times) - 1), seed)
    write_profile(tmp_path / "skips.csv", times, seed)
    write_analysis(tmp_path / "analysis.json", times)
    choices = {"n_segments": int(rng.integers(1, 12)), "min_duration": rng.uniform(0, 15)}
    options = {
        name: value for name, value in choices.items() if algorithm != "ten" and rng.random() < 0.5
    }
    result = segment(
        samples,
        SAMPLE_RATE,
        algorithm=algorithm,
        skip_profile=tmp_path / "skips.csv",
        analysis=tmp_path / "analysis.json",
        sensitivity=rng.random(),
        hier=detector.hierarchical,
        **options,
    )
    for level in result.levels:
        assert level.times[0] == 0
        assert level.times[-1] == pytest.approx(duration, abs=1e-3)
        assert (np.diff(level.times) > 0).all()
        assert len(level.labels) == len(level.times) - 1
        assert set(result.times) <= set(level.times)
    assert len(result.labels) <= options.get("n_segments", np.inf)
    assert np.diff(result.times).min() > min(options.get("min_duration", 0), duration) - 1e-3


def parse_rows(rows):
    times = [*(row["start"] for row in rows), rows[-1]["end"]]
    return Segmentation(np.array(times, float), [row["label"] for row in rows])


READERS = {
    "jams": lambda path: read_references(path)["structural"],
    "lab": load,
    "audacity": load,
    "csv": lambda path: parse_rows(list(csv.DictReader(path.read_text("utf-8").splitlines()))),
    "json": lambda path: parse_rows(json.loads(path.read_bytes())["sections"]),
}


@pytest.mark.parametrize("format", READERS)
def test_save_random_result_round_trips(tmp_path, format):
    path = tmp_path / f"song.{format}"
    for seed in range(20):
        rng = np.random.default_rng(seed)
        times = np.cumsum([0, *rng.uniform(0.1, 10 ** rng.uniform(0, 3), rng.integers(1, 30))])
        labels = rng.choice(LABELS, len(times) - 1).tolist()
        Segmentation(times, labels).save(path)
        loaded = READERS[format](path)
        np.testing.assert_allclose(loaded.times, times, rtol=0, atol=1e-6)
        assert loaded.labels == labels


def test_segment_without_algorithm_selects_it_by_inputs(song_file):
    profile, analysis = song_file.with_suffix(".skips.csv"), song_file.with_suffix(".analysis.json")
    assert segment(song_file).algorithm == "structure-nn"
    assert segment(song_file, skip_profile=profile).algorithm == "structure-skip-nn"
    assert segment(skip_profile=profile).algorithm == "skipprofile-nn"
    assert segment(song_file, analysis=analysis).algorithm == "ten"
    with pytest.raises(MsafSkipError, match=r"missing\.csv"):
        segment(song_file, skip_profile="missing.csv")
    with pytest.raises(MsafSkipError, match="pass only one"):
        segment(song_file, skip_profile=profile, analysis=analysis)


def test_segment_input_that_algorithm_does_not_read_warns(song_file, caplog):
    segment(song_file, algorithm="baseline", skip_profile=song_file.with_suffix(".skips.csv"))
    assert "skip_profile= is ignored" in caplog.text


def test_segment_rhythm_options_reach_beat_tracker(song_file):
    result = segment(song_file, bpm=60, beats_per_bar=3)
    assert (result.bpm, result.beats_per_bar) == (pytest.approx(60, abs=1), 3)


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_segment_files_bad_inputs_are_paired_with_errors(dataset, n_jobs):
    (dataset / "audio/broken.mp3").write_text("not audio")
    outcomes = dict(segment_files([dataset / "audio", "gone/*.mp3"], n_segments=3, n_jobs=n_jobs))
    for path, cause in ((dataset / "audio/broken.mp3", "decoded"), (Path("gone/*.mp3"), "matches")):
        error = outcomes.pop(path)
        assert isinstance(error, MsafSkipError)
        assert str(error).startswith(str(path)) and cause in str(error)
    assert {path: result.to_dict() for path, result in outcomes.items()} == {
        path: segment(path, n_segments=3).to_dict() for path in dataset.glob("audio/*.wav")
    }


def test_segment_files_yields_result_before_reading_next_song(dataset):
    outcomes = segment_files(dataset / "audio", algorithm="baseline", n_jobs=1)
    assert isinstance(next(outcomes)[1], Segmentation)
    (dataset / "audio/two.wav").unlink()
    assert isinstance(next(outcomes)[1], MsafSkipError)


@pytest.mark.parametrize("options", [{"n_jobs": 0}, {"bpm": 1}, {"algorithm": "ten", "hier": True}])
def test_segment_files_invalid_option_raises_at_call(song_file, options):
    with pytest.raises(MsafSkipError, match=f"{list(options)[-1]}="):
        segment_files(song_file, **options)


CALLER = """
import io
import json
import tempfile
from pathlib import Path
from typing import assert_type

import msaf_skip
import numpy as np

result = msaf_skip.segment("song.mp3", bpm=174, boundaries=[10, 20.5])
assert_type(result, msaf_skip.Segmentation)
assert_type(result.bpm, float | None)
msaf_skip.segment(np.zeros(9, np.float32), sr=44100)
with open("song.mp3", "rb") as file, tempfile.SpooledTemporaryFile() as upload:
    for audio in (file, upload, io.BytesIO(), b"", bytearray(), memoryview(b""), Path()):
        msaf_skip.segment(audio)
        assert_type(msaf_skip.cut(audio, "clips", name="a", sections=result), list[Path])
for path, outcome in msaf_skip.segment_files(Path().glob("*.mp3"), n_jobs=2):
    if not isinstance(outcome, msaf_skip.MsafSkipError):
        outcome.save(path.with_suffix(".json"))
start, end = result.preview(30)
reply: str = json.dumps(result.to_dict())
msaf_skip.write_rekordbox([msaf_skip.load("song.json")], "set.xml")
msaf_skip.segment("song.mp3", n_segments="8")  # type: ignore[arg-type]
"""


def test_type_annotations_ordinary_caller_passes_strict_mypy(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "caller.py").write_text(CALLER)
    # As for an installed package, mypy reports no errors inside the package itself.
    flags = ["--strict", "--follow-imports=silent", "--config-file=", "--cache-dir", os.devnull]
    process = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, "caller.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(Path(msaf_skip.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout
