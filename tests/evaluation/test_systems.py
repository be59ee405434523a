"""Each kind of system: saved estimates, functions, MSAF, weights and the other annotator."""

import json
import shutil
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import SECTION_LABELS, SECTION_TIMES

from msaf_skip import MsafSkipError, Segmentation, read_table1, table1, write_report
from msaf_skip.annotations.jams_files import write_reference
from msaf_skip.detectors.weights import (
    SHIPPED,
)
from msaf_skip.evaluation.formatting import format_footnotes
from msaf_skip.plugin.host import get_msaf_version
from msaf_skip.segmentation import FUNCTIONS

REFERENCE = Segmentation(np.array(SECTION_TIMES), SECTION_LABELS)
BEATS = "".join(f"{beat / 2}\t{beat % 4 + 1}\n" for beat in range(80))


@pytest.fixture
def run_table1(dataset, tmp_path):
    return partial(table1, dataset, tmp_path / "out", n_jobs=1)


@pytest.fixture
def estimates_directory(tmp_path):
    """A directory with correct estimates for both tracks."""
    for name in ("one", "two"):
        REFERENCE.save(tmp_path / "saved" / f"{name}.lab")
    return tmp_path / "saved"


@pytest.fixture
def code_directory(tmp_path, monkeypatch):
    """A working directory for modules, which are unloaded afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("my_method", "my_helper"):
        sys.modules.pop(name, None)


def get_column(table, score):
    return table.summary.query("level == 'structural'").set_index("algorithm")[score].to_dict()


def write_files(root, text, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_saved_system_in_every_format_scores_equally_without_audio(cli, dataset, tmp_path):
    shutil.rmtree(dataset / "audio")
    sections = [
        {"start": start, "end": end, "label": label}
        for (start, end), label in zip(REFERENCE.intervals.tolist(), REFERENCE.labels, strict=True)
    ]
    for name in ("one", "two"):
        for suffix in ("lab", "csv", "jams", "json"):
            REFERENCE.save(tmp_path / suffix / f"{name}.{suffix}")
        (tmp_path / "allin1" / "deep").mkdir(parents=True, exist_ok=True)
        (tmp_path / "allin1/deep" / f"{name.upper()}.mp3.json").write_text(
            json.dumps({"path": "x.mp3", "bpm": 120, "segments": sections})
        )
        REFERENCE.save(tmp_path / "tagged" / f"{name}.segments.txt", "lab")
    kinds = ["tagged", "lab", "csv", "jams", "json", "allin1"]
    flags = [f"--estimates={kind}={tmp_path / kind}" for kind in kinds]
    status, output, _ = cli("table1", dataset, "-o", tmp_path / "out", *flags)
    rows = pd.read_csv(tmp_path / "out" / "table1.csv")
    assert (status, rows["algorithm"].tolist()) == (0, kinds)
    scores = rows[["HR.5F", "HR3F_untrimmed", "pairwise_F", "V_measure", "label_accuracy"]]
    assert scores.to_numpy() == pytest.approx(1)
    assert "Too few songs for a significance test" in output


@pytest.mark.parametrize(
    ("corrupt", "cause", "failed"),
    [
        (Path.unlink, "no file in the estimates of rival", False),
        (lambda path: path.write_text("no sections"), "two.lab", True),
        (lambda path: path.write_text("0 10000 a\n10000 40000 b\n"), "seconds", True),
        (lambda path: path.with_suffix(".txt").write_text("0 40 a\n"), "other sections", True),
    ],
)
def test_saved_system_with_missing_or_invalid_file_excludes_and_names_track(
    run_table1, estimates_directory, corrupt, cause, failed
):
    corrupt(estimates_directory / "two.lab")
    table = run_table1(algorithms=["baseline"], estimates={"rival": estimates_directory})
    assert get_column(table, "n_tracks") == {"baseline": 1, "rival": 1}
    (entry,) = table.left_out
    assert (entry.name, entry.failed) == ("two", failed)
    assert cause in entry.reason
    (note,) = (note for note in format_footnotes(table) if note.startswith("Left out"))
    assert cause in note and str(estimates_directory) not in note


def test_saved_system_with_no_matching_file_shows_expected_and_actual_name(run_table1, tmp_path):
    write_files(tmp_path / "rival", "0 40 verse\n", "README.md", "one_predicted.lab")
    with pytest.raises(MsafSkipError, match=r"such as one\.lab .*, found one_predicted\.lab"):
        run_table1(estimates={"rival": tmp_path / "rival"})


def test_saved_system_with_no_matching_beat_file_warns(run_table1, estimates_directory):
    write_files(estimates_directory, BEATS, "beats/01 one.beats")
    (warning,) = run_table1(estimates={"rival": estimates_directory}).warnings
    assert warning.endswith("such as one.beats, found 01 one.beats.")


def test_saved_system_without_beats_for_one_track_scores_zero_there(
    run_table1, dataset, estimates_directory
):
    write_files(dataset, BEATS, "beats/one.txt", "beats/two.txt")
    write_files(estimates_directory, BEATS, "beats/one.beats")
    table = run_table1(algorithms=["baseline"], estimates={"rival": estimates_directory})
    for score in ("beat_F", "downbeat_F"):
        assert get_column(table, score) == pytest.approx(
            {"baseline": np.nan, "rival": 0.5}, nan_ok=True
        )
    assert np.isnan(get_column(table, "pairwise_F")["baseline"])


@pytest.mark.parametrize("has_references", [True, False])
@pytest.mark.parametrize(
    ("pattern", "argument"),
    [("{}.beats", ""), ("x/{}.wav.beats.txt", ""), ("beats/{}.txt", ""), ("beats/{}.txt", "beats")],
)
def test_saved_system_with_only_beats_gets_only_beat_scores(
    run_table1, dataset, tmp_path, has_references, pattern, argument
):
    write_files(dataset, BEATS, "beats/one.beats", "beats/two.txt")
    write_files(tmp_path / "tracker", BEATS, *map(pattern.format, ("one", "two")))
    if not has_references:
        shutil.rmtree(dataset / "references")
    table = run_table1(estimates={"tracker": tmp_path / "tracker" / argument})
    assert list(table.per_track.columns[4:]) == ["beat_F", "downbeat_F"]
    assert table.summary[["n_tracks", "beat_F", "downbeat_F"]].to_numpy().tolist() == [[2, 1, 1]]
    assert (table.left_out, table.warnings) == ([], [])


def test_saved_system_with_empty_beat_file_scores_zero_there(run_table1, dataset, tmp_path):
    write_files(tmp_path, BEATS, "dataset/beats/one.txt", "dataset/beats/two.txt", "x/one.beats")
    write_files(tmp_path, "", "x/two.beats")
    summary = run_table1(estimates={"tracker": tmp_path / "x"}).summary
    assert "HR3F" not in summary and summary["beat_F"].tolist() == [0.5]


def test_function_system_returning_only_beats_gets_only_beat_scores(run_table1, dataset):
    write_files(dataset, BEATS, "beats/one.txt")
    result = Segmentation.from_boundaries([], 40, beats=np.arange(80) / 2, beat_positions=[0] * 80)
    per_track = run_table1(algorithms={"tracker": lambda path: result}).per_track
    assert per_track.iloc[:, 4:].to_dict("list") == {"beat_F": [1]}


def test_saved_system_with_only_downbeats_gets_no_beat_score(run_table1, dataset, tmp_path):
    write_files(dataset, BEATS, "beats/one.txt")
    write_files(tmp_path, "".join(f"{2 * bar}\n" for bar in range(20)), "bars/downbeats/one.txt")
    summary = run_table1(estimates={"bars": tmp_path / "bars"}).summary
    assert "beat_F" not in summary and summary["downbeat_F"].tolist() == [1]


def test_saved_system_with_only_beats_and_no_annotated_beats_is_left_out(run_table1, tmp_path):
    write_files(tmp_path, BEATS, "tracker/one.beats", "tracker/two.beats")
    (entry,) = run_table1(
        algorithms=["baseline"], estimates={"tracker": tmp_path / "tracker"}
    ).left_out
    assert (entry.name, entry.failed) == ("tracker", True) and "only beats" in entry.reason


def test_table1_command_on_beats_only_dataset_scores_beat_trackers(cli, dataset, tmp_path):
    for name in ("references", "skip_profiles"):
        shutil.rmtree(dataset / name)
    write_files(dataset, BEATS, "beats/one.beats")
    status, output, _ = cli("table1", dataset, "-o", tmp_path / "out")
    table = read_table1(tmp_path / "out")
    assert (status, list(get_column(table, "beat_F"))) == (0, ["structure-nn"])
    assert get_column(table, "beat_F")["structure-nn"] > 0.5
    assert "Beats, 1 track" in output and "does not track beats" in output


def test_table1_with_one_beats_only_track_marks_partial_scores(
    cli, dataset, estimates_directory, tmp_path
):
    (dataset / "references" / "two.jams").unlink()
    for root in (dataset, estimates_directory):
        write_files(root, BEATS, "beats/one.txt", "beats/two.txt")
    flags = ["-abaseline", f"--estimates=rival={estimates_directory}", "--scores=HR3F,beat_F"]
    _, output, _ = cli("table1", dataset, "-o", tmp_path / "out", *flags)
    counts = pd.read_csv(tmp_path / "out/table1.csv")[["n_tracks", "HR3F_n", "beat_F_n"]]
    assert counts.to_numpy().tolist() == [[1, 1, 0], [2, 1, 2]]
    assert "Structural, 2 tracks" in output and "baseline (n=1)" in output
    for text in (output, *(path.read_text() for path in tmp_path.glob("out/table1.[mt]*"))):
        (rival,) = (row for row in text.splitlines() if "rival" in row[:8] and "1.000" in row)
        assert rival.count("(n=1)") == 1
        assert "HR 3 s: only 1 of the 2 tracks" in text


def test_human_system_excludes_no_track_and_is_never_best(run_table1, dataset, tmp_path):
    other = Segmentation(np.array([0.0, 10, 20, 40]), ["verse", "chorus", "verse"])
    write_reference(
        dataset / "references/two.jams", {"structural": REFERENCE}, {"structural": other}
    )
    table = run_table1(algorithms=["baseline"])
    assert get_column(table, "n_tracks") == {"baseline": 2, "human": 1}
    assert get_column(table, "HR.5F")["human"] == pytest.approx(0.8)
    assert set(table.comparisons["n_tracks"]) == {1}
    assert "**0.800**" not in (tmp_path / "out/table1.md").read_text()
    assert get_column(run_table1(algorithms=["baseline", "human"]), "n_tracks") == {
        "baseline": 1,
        "human": 1,
    }
    assert get_column(run_table1(algorithms=["human"], annotator=1), "label_accuracy") == {
        "human": 0.75
    }
    assert list(get_column(run_table1(algorithms=["baseline"], human=False), "HR3F")) == [
        "baseline"
    ]


def test_table1_with_two_levels_computes_l_measure_once(
    run_table1, dataset, estimates_directory, monkeypatch
):
    coarse = Segmentation(np.array([0.0, 20, 40]), ["A", "B"], extended=REFERENCE)
    levels = {"structural": coarse, "extended": REFERENCE}
    write_reference(dataset / "references/two.jams", levels, levels)
    assert "L_measure" not in run_table1(estimates={"flat": estimates_directory}).summary
    for name in ("one", "two"):
        coarse.save(estimates_directory.with_name("deep") / f"{name}.json")
    rows = {"flat": estimates_directory, "deep": estimates_directory.with_name("deep")}
    expected = pytest.approx({"flat": np.nan, "deep": 1, "human": 1}, nan_ok=True)
    assert get_column(run_table1(estimates=rows), "L_measure") == expected
    monkeypatch.setattr("mir_eval.hierarchy.lmeasure", None)
    assert get_column(run_table1(estimates=rows), "L_measure") == expected
    assert "L_measure" not in run_table1(estimates=rows, l_measure=False).summary


def test_function_system_is_scored_under_its_name(run_table1):
    lock = threading.Lock()  # Cannot be pickled, like many loaded models

    def label_sections(path):
        with lock:
            return SECTION_TIMES, SECTION_LABELS

    table = run_table1(algorithms=[label_sections, lambda path: [10, 20]])
    assert get_column(table, "HR3F") == pytest.approx({"label_sections": 1, "<lambda>": 0.8})
    assert get_column(table, "label_accuracy")["label_sections"] == 1
    assert list(
        get_column(run_table1(algorithms={"mine": label_sections, "grid": "baseline"}), "HR3F")
    ) == [
        "mine",
        "grid",
    ]
    with pytest.raises(MsafSkipError, match="2 rows are called '<lambda>'"):
        run_table1(algorithms=[lambda path: [10], lambda path: [20]])


def test_function_system_that_raises_excludes_that_track(run_table1):
    table = run_table1(algorithms={"mine": lambda path: {"one": [10]}[Path(path).stem]})
    assert list(table.estimates) == ["one"]
    assert "mine raised KeyError" in table.left_out[0].reason


def test_function_system_is_cached_only_under_function_cache_key(run_table1, tmp_path):
    checkpoint = tmp_path / "checkpoint.json"

    def load_boundaries(path):
        return json.loads(checkpoint.read_text())

    steps = [(10, None, 10), (15, None, 15), (20, "v1", 20), (25, "v1", 20), (30, "v2", 30)]
    for boundary, cache_key, expected in steps:
        checkpoint.write_text(f"[{boundary}]")
        table = run_table1(algorithms=[load_boundaries], function_cache_key=cache_key)
        assert table.estimates["one"]["load_boundaries"].times[1] == expected


def test_function_system_from_partial_is_named_after_wrapped_function(run_table1):
    def make_grid(seconds, path):
        return np.arange(0, 40, seconds)

    scores = [
        get_column(run_table1(algorithms=[partial(make_grid, step)]), "HR.5F")["make_grid"]
        for step in (10, 20)
    ]
    assert scores == pytest.approx([1, 0.5])


@pytest.mark.parametrize("spec", ["my_method:find", "my_method.py:find"])
def test_function_system_after_source_edit_runs_new_code(run_table1, code_directory, spec):
    source = "import my_helper\nfind = lambda path: [my_helper.FIRST, {}]\n"
    for first, second in ((10, 20), (10, 30), (15, 30)):
        (code_directory / "my_helper.py").write_text(f"FIRST = {first}\n")
        (code_directory / "my_method.py").write_text(source.format(second))
        table = run_table1(algorithms=[spec])
        assert table.estimates["two"][spec].times.tolist() == [0, first, second, 40]


def test_function_systems_from_files_of_equal_name_are_distinct(run_table1, code_directory):
    for first in (10, 15):
        (directory := code_directory / f"v{first}").mkdir()
        (directory / "my_helper.py").write_text(f"FIRST = {first}\n")
        (directory / "my_method.py").write_text("from my_helper import *\nfind = lambda _: [FIRST]")
    table = run_table1(algorithms=["v10/my_method.py:find", "v15/my_method.py:find"])
    assert [estimate.times[1] for estimate in table.estimates["one"].values()] == [10, 15]
    (code_directory / "json.py").write_text("loads = lambda _: [10]")
    with pytest.raises(MsafSkipError, match="has the same name"):
        run_table1(algorithms=["json.py:loads"])


def test_function_system_returning_frame_indices_raises(run_table1):
    with pytest.raises(MsafSkipError, match=r"mine.*in seconds"):
        run_table1(algorithms={"mine": lambda path: [431, 861, 1292]})


def test_msaf_system_with_our_labeller_keeps_boundaries(run_table1, dataset):
    (dataset / "audio" / "two.wav").unlink()
    table = run_table1(algorithms=["foote", "foote+structure-nn"])
    unlabelled, labelled = table.estimates["one"].values()
    assert labelled.times.tolist() == unlabelled.times.tolist()
    assert set(labelled.labels) <= set(FUNCTIONS)
    assert "Licence" in get_column(table, "trained_on")["foote+structure-nn"]


def test_detector_systems_with_different_weights_and_settings_are_distinct(
    run_table1, untrained_weights
):
    weights = untrained_weights / "skipprofile-nn.safetensors"
    table = run_table1(
        algorithms=["skipprofile-nn", f"skipprofile-nn@{weights}", "baseline,spacing=10"]
    )
    estimates = table.estimates["one"]
    assert list(estimates) == [
        "skipprofile-nn",
        f"skipprofile-nn@{weights.name}",
        "baseline,spacing=10",
    ]
    assert len({estimate.provenance.get("weights_sha256") for estimate in estimates.values()}) == 3
    assert estimates["baseline,spacing=10"].times.tolist() == SECTION_TIMES
    specs = [f"skipprofile-nn@{weights}", f"skipprofile-nn@{SHIPPED / weights.name}"]
    assert list(run_table1(algorithms=specs).estimates["one"]) == specs


def test_msaf_system_with_labeller_and_settings_matches_msaf_process(run_table1, dataset, msaf):
    (dataset / "audio" / "two.wav").unlink()
    table = run_table1(algorithms=["small=foote+fmc2d,M_gaussian=16,feature=mfcc"])
    config = msaf.io.get_configuration("mfcc", False, False, "foote", "fmc2d") | {"M_gaussian": 16}
    ids = {"boundaries_id": "foote", "labels_id": "fmc2d", "feature": "mfcc"}
    times, labels = msaf.process(str(dataset / "audio/one.wav"), **ids, config=config)
    estimate = table.estimates["one"]["small"]
    assert estimate.times.tolist() == list(times)
    assert [ord(letter) - ord("A") for letter in estimate.letters] == list(labels)


@pytest.mark.parametrize("spec", ["cbm,barwise=false", "cc", "siplca"])
def test_msaf_system_with_newer_id_runs_or_names_msaf_version(run_table1, dataset, msaf, spec):
    (dataset / "audio" / "two.wav").unlink()
    if spec.partition(",")[0] in msaf.get_all_boundary_algorithms():
        assert get_column(run_table1(algorithms=[spec]), "n_tracks") == {spec: 1}
    else:
        with pytest.raises(MsafSkipError, match=f"not in MSAF {get_msaf_version()}"):
            run_table1(algorithms=[spec])


def test_write_report_from_table_shows_every_system_and_executes_no_stored_name(
    run_table1, dataset, estimates_directory, code_directory
):
    shutil.rmtree(dataset / "audio")
    shutil.rmtree(dataset / "skip_profiles")
    (code_directory / "my_method.py").write_text("open('ran', 'w').close()")
    write_reference(
        dataset / "references/two.jams", {"structural": REFERENCE}, {"structural": REFERENCE}
    )
    run_table1(
        estimates={"my_method:find": estimates_directory, "structure-nn": estimates_directory}
    )
    report = write_report([code_directory / "out"], code_directory / "report", n_jobs=1)
    assert (report.n_songs, report.failures) == (2, [])
    songs = "".join(path.read_text() for path in (code_directory / "report").glob("*/*.js"))
    for name in read_table1(code_directory / "out").summary["algorithm"]:
        assert name in report.page.read_text() and name in songs
    assert not (code_directory / "ran").exists()
