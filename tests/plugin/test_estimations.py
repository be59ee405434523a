"""Saved estimations, and `msaf.eval.process` on them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jams
import numpy as np
import pandas as pd
import pytest
import soundfile

from msaf_skip import MsafSkipError
from msaf_skip.annotations.jams_files import write_reference
from msaf_skip.annotations.reader import read_annotators
from msaf_skip.plugin.host import find_segmenter_class
from msaf_skip.segmentation import Segmentation


def read_annotations(file):
    return jams.load(str(file), strict=True).annotations


def make_level(*times):
    return Segmentation.from_boundaries(np.array(times), 40)


def test_process_rerun_replaces_only_own_estimation(msaf, song_file, tmp_path):
    tags = ["v10", "v1", "a+b[1]", r"C:\runs\new", Path("x"), np.int64(3), np.inf]
    for tag in tags * 2:
        msaf.process(song_file, boundaries_id="baseline", config={"tag": tag})
    file = tmp_path / "estimations" / "song.jams"
    saved = [
        annotation.sandbox.msaf_skip["run"]["settings"]["tag"]
        for annotation in read_annotations(file)
    ]
    assert saved == [*tags[:4], "x", 3, "inf"]
    assert "Infinity" not in file.read_text()


def test_eval_process_scores_estimation_of_matching_config(msaf, dataset):
    for config in ({"spacing": 10}, None):
        msaf.process(dataset, boundaries_id="baseline", config=config, n_jobs=1)
    exact = msaf.eval.process(dataset, "baseline", config={"spacing": 10.0}, n_jobs=1)
    assert exact["HitRate_wt0.5F"].tolist() == [1, 1]
    assert msaf.eval.process(dataset, "baseline", n_jobs=1)["HitRate_wt0.5F"].tolist() == [0, 0]
    with pytest.raises(MsafSkipError, match=r"one\.jams: no estimation of baseline"):
        msaf.eval.process(dataset, "baseline", config={"spacing": 11}, n_jobs=1)


def test_eval_process_new_default_key_still_finds_estimation(msaf, dataset, monkeypatch):
    msaf.process(dataset, boundaries_id="ten", n_jobs=1)
    segmenter_class = find_segmenter_class(msaf, "ten")
    defaults = getattr(segmenter_class, "default_config", None) or msaf.algorithms.ten.config
    monkeypatch.setitem(defaults, "added_later", 1)
    assert len(msaf.eval.process(dataset, "ten", n_jobs=1)) == 2


def test_eval_process_equals_upstream_process_track(msaf, dataset):
    msaf.process(dataset, boundaries_id="baseline", labels_id="fmc2d", feature="pcp", n_jobs=1)
    config = msaf.io.get_configuration("pcp", False, False, "baseline", "fmc2d") | {"hier": False}
    expected = [
        msaf.eval.process_track.upstream(file_struct, "baseline", "fmc2d", config)
        for file_struct in msaf.io.get_dataset_files(str(dataset))
    ]
    scores = msaf.eval.process(dataset, "baseline", "fmc2d", feature="pcp", n_jobs=1)
    assert "PWF" in scores
    pd.testing.assert_frame_equal(scores, pd.DataFrame(expected))


def test_process_same_stem_keeps_separate_estimations(msaf, song_samples, tmp_path):
    names = {"album1/01.wav": 3, "album2/01.wav": 2, "album2/01.flac": 1}
    for name, seconds in names.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        soundfile.write(tmp_path / name, song_samples[: seconds * 22050], 22050)
        msaf.process(tmp_path / name, boundaries_id="baseline")
    saved = read_annotations(tmp_path / "estimations" / "01.jams")
    assert {
        annotation.sandbox.msaf_skip["audio"]: annotation.duration for annotation in saved
    } == names


def test_process_msaf_and_our_ids_share_file(msaf, dataset):
    audio, file = str(dataset / "audio" / "one.wav"), dataset / "estimations" / "one.jams"
    msaf.process(audio, boundaries_id="ten")
    times, _ = msaf.process(audio, boundaries_id="sf", feature="pcp")
    msaf.process(audio, boundaries_id="baseline")
    assert [annotation.sandbox.boundaries_id for annotation in read_annotations(file)] == [
        "ten",
        "sf",
        "baseline",
    ]
    np.testing.assert_allclose([row.time for row in read_annotations(file)[1].data], times[:-1])
    assert len(msaf.eval.process(audio, "sf", feature="pcp")) == 1
    assert msaf.eval.process(audio, "ten")["HitRate_t0.5F"].tolist() == [1]


def save_times(msaf, audio, algorithm, times, **config):
    """Save an estimation as a run of MSAF's would, without computing it."""
    config = msaf.io.get_configuration("pcp", False, False, algorithm, None) | config
    labels = [np.arange(len(level) - 1) for level in times]
    if not config.setdefault("hier", len(times) > 1):
        times, labels = np.array(times[0], float), labels[0]
    msaf.io.save_estimations(
        msaf.io.FileStruct(str(audio)), times, labels, algorithm, None, **config
    )


def test_save_estimations_msaf_id_keeps_other_settings(msaf, dataset):
    audio = dataset / "audio" / "one.wav"
    for tag, time in ((Path("v10"), 10), ("v1", 15), ("v1", 15)):
        save_times(msaf, audio, "sf", [[0, time, 40]], tag=tag)
    assert [
        annotation.sandbox.tag for annotation in read_annotations(dataset / "estimations/one.jams")
    ] == [
        "v10",
        "v1",
    ]
    scores = [
        msaf.eval.process(audio, "sf", feature="pcp", config={"tag": tag}) for tag in ("v10", "v1")
    ]
    assert [frame["HitRate_t3P"][0] for frame in scores] == [1, 0]


@pytest.mark.parametrize("algorithm", ["sf", "baseline"])
def test_eval_process_replaced_audio_is_skipped(msaf, dataset, algorithm, caplog):
    one, two = sorted((dataset / "audio").iterdir())
    for audio in (one, two):
        save_times(msaf, audio, algorithm, [[0, 10, 40]])
    assert len(msaf.eval.process(dataset, algorithm, feature="pcp", save=True, n_jobs=1)) == 2
    soundfile.write(one, np.zeros(40 * 8000), 8000)
    assert msaf.eval.process(dataset, algorithm, feature="pcp", n_jobs=1).attrs["left_out"] == [
        "one"
    ]
    assert "one.wav has changed since" in caplog.text
    save_times(msaf, one, algorithm, [[0, 10, 40]])
    assert len(msaf.eval.process(dataset, algorithm, feature="pcp", n_jobs=1)) == 2
    assert len(read_annotations(dataset / "estimations" / "one.jams")) == 1


def test_eval_process_changed_sidecar_raises(msaf, dataset):
    audio = dataset / "audio" / "one.wav"
    msaf.process(audio, boundaries_id="ten")
    (dataset / "analyses/one.json").write_text('{"sections": [{"start": 5, "duration": 35}]}')
    with pytest.raises(MsafSkipError, match=r"one\.json has changed since ten"):
        msaf.eval.process(dataset, "ten", n_jobs=1)


@pytest.mark.parametrize("algorithm", ["sf", "baseline"])
def test_eval_process_estimation_without_hashes_is_checked_by_duration(msaf, dataset, algorithm):
    audio, file = dataset / "audio" / "one.wav", dataset / "estimations" / "one.jams"
    save_times(msaf, audio, algorithm, [[0, 10, 40]])
    document = json.loads(file.read_text())
    sandbox = document["annotations"][0]["sandbox"]
    del sandbox["msaf_skip"]["inputs"], sandbox["msaf_skip"]["sections_sha256"]
    if algorithm == "sf":
        del (
            sandbox["msaf_skip"],
            sandbox["letters"],
            sandbox["librosa_version"],
            sandbox["msaf_version"],
        )
    file.write_text(json.dumps(document))
    assert msaf.eval.process(audio, algorithm, feature="pcp")["HitRate_t3P"].tolist() == [1]
    soundfile.write(audio, np.zeros(35 * 8000), 8000)
    with pytest.raises(MsafSkipError, match="has changed since"):
        msaf.eval.process(audio, algorithm, feature="pcp")
    save_times(msaf, audio, algorithm, [[0, 10, 35]])
    assert len(read_annotations(file)) == 1


def test_process_rerun_keeps_edited_estimation_and_permissions(msaf, song_file, tmp_path):
    file = tmp_path / "estimations" / "song.jams"
    msaf.process(song_file, boundaries_id="baseline")
    jams.load(str(file)).save(str(file))  # Not an edit
    msaf.process(song_file, boundaries_id="baseline")
    file.write_text(file.read_text().replace('"@"', '"intro"', 1))
    file.chmod(0o600)
    for _ in range(2):
        msaf.process(song_file, boundaries_id="baseline")
    assert [annotation.data[0].value for annotation in read_annotations(file)] == ["intro", "@"]
    assert file.stat().st_mode & 0o777 == 0o600


def test_process_relative_name_saves_in_dataset(msaf, dataset, monkeypatch):
    monkeypatch.chdir(dataset / "audio")
    msaf.process("one.wav", boundaries_id="baseline")
    assert list(dataset.rglob("estimations")) == [dataset / "estimations"]


def test_eval_process_salami_uses_upper_layer(msaf, dataset):
    def make_layer(name, times, values):
        rows = zip(times, np.diff(times).tolist(), values, strict=False)
        data = [{"time": time, "duration": length, "value": value} for time, length, value in rows]
        return {"namespace": f"segment_salami_{name}", "data": data}

    layers = [
        make_layer("function", [0, 20, 40], ["verse"] * 2),
        make_layer("upper", [0, 10, 20, 40], "ABC"),
    ]
    (dataset / "references" / "one.jams").write_text(json.dumps({"annotations": layers}))
    audio = dataset / "audio" / "one.wav"
    for algorithm in ("sf", "baseline"):
        save_times(msaf, audio, algorithm, [[0, 10, 20, 40]])
        scores = msaf.eval.process(audio, algorithm, feature="pcp")
        assert scores[["HitRate_t0.5F", "PWF"]].to_numpy().tolist() == [[1, 1]]
    assert msaf.io.read_references(str(audio))[1] == list("ABC")


@pytest.mark.parametrize("written_by", ["0.1.0", "this release"])
@pytest.mark.parametrize("annotator", [0, 1])
def test_eval_process_hier_uses_both_imported_levels(msaf, dataset, written_by, annotator):
    audio, file = dataset / "audio" / "one.wav", dataset / "references" / "one.jams"
    shutil.copy(Path(__file__).parents[1] / "released/files/salami_reference.jams", file)
    annotators = read_annotators(file)
    if written_by == "this release":
        write_reference(file, *annotators, lettered=True)
    perfect = [level.times for level in annotators[annotator].values()]
    for algorithm in ("scluster", "structure-nn"):
        save_times(msaf, audio, algorithm, perfect)
        scores = msaf.eval.process(
            audio, algorithm, feature="pcp", hier=True, annotator_id=annotator
        )
        assert scores["t_measure15"].tolist() == [1]


@pytest.mark.parametrize("annotator", [0, 1])
def test_upstream_readers_read_our_references(msaf, dataset, annotator):
    audio, file = dataset / "audio" / "one.wav", dataset / "references" / "one.jams"
    annotators = [
        {"structural": make_level(time), "extended": make_level(5, time)} for time in (20, 25)
    ]
    write_reference(file, *annotators)
    expected = [level.times.tolist() for level in annotators[annotator].values()]
    levels, _, _ = msaf.io.read_hier_references(str(file), annotator)
    assert [times.tolist() for times in levels] == expected
    assert msaf.io.read_references.upstream(str(audio), annotator)[0].tolist() == expected[0]


def test_eval_process_reference_in_milliseconds_is_skipped(msaf, dataset, caplog):
    level = Segmentation.from_boundaries(np.array([10_000]), 40_000)
    write_reference(dataset / "references" / "one.jams", {"structural": level})
    msaf.process(dataset, boundaries_id="ten", n_jobs=1)
    assert msaf.eval.process(dataset, "ten", n_jobs=1).attrs["left_out"] == ["one"]
    assert "seconds" in caplog.text


def test_process_concurrent_calls_save_every_estimation(msaf, song_file, tmp_path):
    def run_baseline(spacing):
        msaf.process(song_file, boundaries_id="baseline", config={"spacing": spacing})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_baseline, range(1, 25)))
    saved = read_annotations(tmp_path / "estimations" / "song.jams")
    assert sorted(annotation.sandbox.spacing for annotation in saved) == list(range(1, 25))


@pytest.mark.parametrize("obstacle", ["estimations", "estimations/song.jams"])
def test_process_unwritable_estimations_still_returns_result(msaf, song_file, obstacle, caplog):
    file = song_file.parents[1] / obstacle
    file.parent.mkdir(exist_ok=True)
    file.write_text('{"annotations": [{"half')
    times, _ = msaf.process(song_file, boundaries_id="baseline")
    assert times.tolist() == [0, 12, 24, 36, 40]
    assert "returned but not saved" in caplog.text
    assert file.read_text() == '{"annotations": [{"half'


def test_eval_process_ignores_existing_csv(msaf, dataset, tmp_path):
    other = shutil.copytree(dataset, tmp_path / "other" / dataset.name)
    write_reference(other / "references" / "one.jams", {"structural": make_level(5)})
    for root, expected in ((dataset, [1, 1]), (other, [0, 1])):
        msaf.process(root, boundaries_id="ten", n_jobs=1)
        for out_file in (None, "scores.csv"):
            scores = msaf.eval.process(root, "ten", save=True, out_file=out_file, n_jobs=1)
            assert scores["HitRate_t3F"].tolist() == expected
    assert pd.read_csv("scores.csv")["HitRate_t3F"].tolist() == [0, 1]
    assert len(list(Path("results").glob("*.csv"))) == 2


def test_eval_process_unscorable_tracks_are_named(msaf, dataset, caplog):
    references = dataset / "references"
    shutil.copy(references / "one.jams", references / "no_audio.jams")
    (references / "two.jams").unlink()
    msaf.process(dataset, boundaries_id="ten", n_jobs=1)
    scores = msaf.eval.process(dataset, "ten", n_jobs=1)
    assert scores["track_id"].tolist() == ["one"]
    assert scores.attrs["left_out"] == ["no_audio", "two"]
    assert "two.jams: no such file" in caplog.text
    assert "no_audio.jams: no estimation" in caplog.text


def test_eval_process_ignores_zero_length_section(msaf, dataset):
    file = dataset / "references" / "one.jams"
    reference = json.loads(file.read_text())
    reference["annotations"][0]["data"].append({"time": 40, "duration": 0, "value": "end"})
    file.write_text(json.dumps(reference))
    msaf.process(dataset, boundaries_id="ten", n_jobs=1)
    assert msaf.eval.process(dataset, "ten", n_jobs=1)["HitRate_t0.5F"].tolist() == [1, 1]


def test_eval_process_annotator_id_selects_annotator(msaf, dataset):
    audio = dataset / "audio" / "one.wav"
    first = {"structural": make_level(20), "extended": make_level(10, 20)}
    write_reference(
        dataset / "references" / "one.jams", first, {"structural": make_level(10, 20, 30)}
    )
    msaf.process(audio, boundaries_id="ten")
    calls = [{}, {"config": {"level": "extended"}}, {"annotator_id": 1}]
    precisions = [msaf.eval.process(audio, "ten", **call)["HitRate_t3P"][0] for call in calls]
    assert precisions == pytest.approx([1 / 3, 2 / 3, 1])


def test_eval_process_saved_csv_escapes_formula(msaf, dataset):
    for file in [*dataset.glob("*/one.*")]:
        file.rename(file.with_stem("=1+1"))
    msaf.process(dataset, boundaries_id="baseline", n_jobs=1)
    scores = msaf.eval.process(dataset, "baseline", save=True, out_file="scores.csv", n_jobs=1)
    assert scores["track_id"].tolist() == ["=1+1", "two"]
    saved = pd.read_csv("scores.csv", index_col=0)
    assert saved["track_id"].tolist() == saved["ds_name"].str.removesuffix(".jams").tolist()
    assert saved["track_id"].tolist() == ["'=1+1", "two"]


def test_eval_process_out_file_is_reference_raises(msaf, dataset):
    msaf.process(dataset, boundaries_id="baseline", n_jobs=1)
    reference = dataset / "references" / "two.jams"
    content = reference.read_bytes()
    with pytest.raises(MsafSkipError, match=r"out_file=.*two\.jams exists"):
        msaf.eval.process(dataset, "baseline", save=True, out_file=reference, n_jobs=1)
    assert reference.read_bytes() == content


def test_eval_process_settings_of_other_release_are_scored_with_warning(msaf, dataset, caplog):
    audio, file = dataset / "audio" / "one.wav", dataset / "estimations" / "one.jams"
    save_times(msaf, audio, "sf", [[0, 10, 40]], removed_setting=1)
    with pytest.raises(MsafSkipError, match="no estimation of sf"):
        msaf.eval.process(audio, "sf", feature="pcp")
    file.write_text(file.read_text().replace(f'"{msaf.__version__}"', '"0.1.70"'))
    assert msaf.eval.process(audio, "sf", feature="pcp")["HitRate_t3P"].tolist() == [1]
    assert "is from MSAF 0.1.70" in caplog.text
    with pytest.raises(MsafSkipError, match="no estimation of sf"):
        msaf.eval.process(audio, "sf", feature="mfcc")
