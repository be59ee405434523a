"""Files that earlier releases stored open whole.

0.1.0 wrote the files in `files/`, and 0.2.0 those in `files/0.2.0/`. Never regenerate them.
"""

import json
import shutil

import pytest
from conftest import SECTION_LABELS, SECTION_TIMES
from fixed_weights import FILES

import msaf_skip
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.skips.profile import read_profile
from msaf_skip.training.weak_labels import read_weak_labels

FILES_0_2 = FILES / "0.2.0"


@pytest.fixture(params=[FILES, FILES_0_2], ids=["0.1.0", "0.2.0"])
def directory(request):
    return request.param


def read_json(path):
    return json.loads(path.read_text())


def test_read_references_one_level_returns_stored_sections():
    sections = read_references(FILES / "reference.jams")["structural"]
    assert (sections.times.tolist(), sections.labels) == (SECTION_TIMES, SECTION_LABELS)


@pytest.mark.parametrize("annotator", [0, 1])
def test_read_references_salami_returns_both_levels_of_annotator(annotator):
    levels = read_references(FILES / "salami_reference.jams", annotator)
    assert levels["structural"].times.tolist() == [0, 20 + annotator, 40]
    assert levels["extended"].times.tolist() == [0, 10, 20 + annotator, 30, 40]


@pytest.mark.parametrize("suffix", ["json", "jams", "csv", "lab"])
def test_load_result_returns_stored_levels(directory, suffix):
    result = msaf_skip.load(directory / f"result.{suffix}")
    document = read_json(directory / "result.json")
    levels = {"sections": result} | ({} if suffix == "lab" else {"extended": result.extended})
    for key, level in levels.items():
        expected_ends = [section["end"] for section in document[key]]
        assert level.times[1:] == pytest.approx(expected_ends, abs=1e-3)
        assert level.labels == [section["label"] for section in document[key]]


def copy_estimations(directory, dataset):
    (dataset / "estimations").mkdir()
    return shutil.copy(directory / "estimations.jams", dataset / "estimations" / "one.jams")


def test_process_new_run_keeps_stored_estimations(msaf, dataset, directory):
    path = copy_estimations(directory, dataset)
    msaf.process(str(dataset), boundaries_id="baseline", n_jobs=1)
    *stored, added = read_json(path)["annotations"]
    assert stored == read_json(directory / "estimations.jams")["annotations"]
    assert added["sandbox"]["boundaries_id"] == "baseline"


@pytest.mark.parametrize(("ids", "index"), [(("foote", None), 1), (("ten", "fmc2d"), 2)])
def test_eval_process_scores_estimation_saved_under_msaf_0_1_80(msaf, dataset, ids, index):
    path = copy_estimations(FILES_0_2, dataset)
    document = read_json(path)
    annotation = document["annotations"][index]
    del annotation["sandbox"]["msaf_skip"]["inputs"]  # The fixture's bytes depend on the platform
    path.write_text(json.dumps(document))
    scores = msaf.eval.process(dataset / "audio" / "one.wav", *ids, feature="pcp")
    starts = [row["time"] for row in annotation["data"]]
    hits = [any(abs(start - time) <= 3 for start in starts) for time in SECTION_TIMES[:-1]]
    assert scores["HitRate_3R"].tolist() == [pytest.approx((sum(hits) + 1) / 5)]


def test_open_catalogue_0_1_returns_stored_counts():
    catalogue = msaf_skip.open_catalogue(FILES / "catalogue.parquet")
    assert catalogue.streams == {"007": 3, "b": 1}
    profiles = [read_profile(FILES / "profile.csv"), read_profile(FILES_0_2 / "profiles/007.csv")]
    for profile in (*profiles, catalogue.profile("007")):
        assert profile.skips.nonzero()[0].tolist() == [10, 25]
        assert profile.listeners[[0, 11, 39]].tolist() == [3, 2, 1]


def test_open_catalogue_0_2_returns_stored_counts():
    catalogue = msaf_skip.open_catalogue(FILES_0_2 / "catalogue.parquet")
    assert catalogue.streams == {"007": 4, "b": 2}
    assert catalogue.profile("007").skips.nonzero()[0].tolist() == [5, 10, 25]


def test_write_profiles_stored_catalogue_adds_only_new_log(directory, tmp_path):
    path = shutil.copy(directory / "catalogue.parquet", tmp_path / "all.parquet")
    streams = dict(msaf_skip.open_catalogue(path).streams)
    new_log = tmp_path / "new.csv"
    new_log.write_text("track_id,ms_played,duration_ms,date,region\n007,700,4000,2024-05-04,SE\n")
    msaf_skip.write_profiles([directory / "plays.csv", new_log], path, by=["day", "region"])
    assert msaf_skip.open_catalogue(path).streams == streams | {"007": streams["007"] + 1}


def test_profiles_remove_subtracts_log_from_stored_catalogue(cli, tmp_path):
    path = shutil.copy(FILES_0_2 / "catalogue.parquet", tmp_path / "all.parquet")
    assert cli("profiles", "--remove", FILES_0_2 / "later.csv", "-o", path)[0] == 0
    assert msaf_skip.open_catalogue(path).streams == {"007": 3, "b": 1}


def test_segment_stored_record_allows_replacing_only_same_input(cli, tmp_path, song_file):
    output_directory = shutil.copytree(FILES_0_2 / "segmented", tmp_path / "out")
    options = ("-a", "baseline", "--n-segments", 2, "-f", "lab", "-o", output_directory)
    other_song = song_file.rename(song_file.with_name("clip.wav"))
    assert cli("segment", other_song, *options)[0] == 1
    assert len(msaf_skip.load(output_directory / "clip.lab").labels) == 1
    assert cli("segment", FILES_0_2 / "clip.wav", *options)[0] == 0
    assert len(msaf_skip.load(output_directory / "clip.lab").labels) == 2


def test_write_profiles_stored_records_allow_adding_log(tmp_path):
    output_directory = shutil.copytree(FILES_0_2 / "profiles", tmp_path / "out")
    msaf_skip.write_profiles([FILES_0_2 / "plays.csv", FILES_0_2 / "later.csv"], output_directory)
    assert read_profile(output_directory / "007.csv").listeners[0] == 4


def test_read_weak_labels_returns_stored_times(directory):
    labels = read_weak_labels(directory / "weak_labels.json")
    document = read_json(directory / "weak_labels.json")
    assert labels.boundaries.tolist() == document["boundaries"]
    assert labels.negatives.tolist() == document["negatives"]
    assert labels.song_ids == document["song_ids"]


def test_read_table1_returns_stored_rows_and_estimates(directory):
    table, document = msaf_skip.read_table1(directory), read_json(directory / "table1.json")
    assert table.summary["algorithm"].tolist() == ["baseline", "structure-nn"]
    assert set(document["summary"]) <= set(table.summary)
    assert len(table.per_track) == 2
    for algorithm, estimate in document["estimates"]["one"].items():
        assert table.estimates["one"][algorithm].times.tolist() == estimate["times"]
        assert table.estimates["one"][algorithm].labels == estimate["labels"]


@pytest.mark.parametrize("kind", ["default", "paper"])
def test_predict_stored_session_model_returns_stored_probabilities(directory, kind):
    pytest.importorskip("xgboost")
    import sessions_data

    from msaf_skip import sessions

    history, upcoming, _ = sessions_data.split_halves(sessions_data.simulate_log(3, seed=1))
    rows = sessions.predict(directory / f"{kind}_sessions.model", history, upcoming)
    expected = read_json(directory / "session_predictions.json")[kind]
    assert rows["probability"].tolist() == pytest.approx(expected, abs=1e-5)
