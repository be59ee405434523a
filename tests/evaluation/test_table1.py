"""The pipeline of `table1`: selection, caching, training overlap and cross-validation."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from conftest import SAMPLE_RATE, synthesize_song

import msaf_skip
from msaf_skip import MsafSkipError, Segmentation, read_table1, table1
from msaf_skip.annotations.jams_files import write_reference
from msaf_skip.cli import main
from msaf_skip.datasets.layout import Track
from msaf_skip.datasets.leakage import fingerprint_audio
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.detectors.weights import (
    ModelCard,
    create_network,
    open_weights,
    save_weights,
)
from msaf_skip.evaluation import systems
from msaf_skip.evaluation.cross_validation import assign_folds
from msaf_skip.evaluation.significance import compute_bootstrap_interval
from msaf_skip.plugin.host import get_msaf_version, load_msaf
from msaf_skip.plugin.runner import MsafRunner
from msaf_skip.training.train import train
from msaf_skip.util import cache

QUICK_FOLDS = {"cross_validate": True, "fold_schedule": {"steps": 1}}


@pytest.fixture
def run_table1(dataset, tmp_path):
    def call_table1(*algorithms, **options):
        return table1(dataset, tmp_path / "out", algorithms=algorithms, n_jobs=1, **options)

    return call_table1


@pytest.fixture
def detect_calls(monkeypatch):
    """The file and algorithm of every estimate that is not loaded from the cache."""
    calls, detect = [], systems.detect

    def record_call(song, algorithm, options):
        calls.append((song.path.stem, algorithm))
        return detect(song, algorithm, options)

    monkeypatch.setattr(systems, "detect", record_call)
    return calls


@pytest.fixture
def five_songs(dataset):
    for seed, name in enumerate(("three", "four", "five"), 2):
        copy_track(dataset, "one", name)
        soundfile.write(dataset / "audio" / f"{name}.wav", synthesize_song(seed=seed), SAMPLE_RATE)


@pytest.fixture
def trained_cards(monkeypatch):
    """The card of every fold that is trained rather than cached, by its file."""
    cards = {}

    def record_call(tracks, algorithm, out_path, **options):
        cards[out_path] = train(tracks, algorithm, out_path, **options)

    monkeypatch.setattr("msaf_skip.training.train.train", record_call)
    return cards


def write_weights(directory, song_ids, **card_fields):
    network = create_network(DETECTORS["skipprofile-nn"])
    card = ModelCard("skipprofile-nn", "test songs", "CC0", song_ids, **card_fields)
    save_weights(directory / "skipprofile-nn.safetensors", network, card)


def copy_track(dataset, source, target):
    for path in list(dataset.glob(f"*/{source}.*")):
        shutil.copy(path, path.with_stem(target))


def test_table1_with_msaf_baselines_matches_msaf_times_scores_and_version(
    run_table1, dataset, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (dataset / "audio" / "two.wav").unlink()
    before = set(dataset.rglob("*"))
    table = run_table1("foote", "olda", "scluster", "sf")
    assert set(dataset.rglob("*")) == before
    msaf, audio = load_msaf(), str(dataset / "audio" / "one.wav")
    for row in table.per_track.to_dict("records"):
        times, _ = msaf.process(audio, boundaries_id=row["algorithm"], feature="pcp")
        np.testing.assert_array_equal(table.estimates["one"][row["algorithm"]].times, times)
        scores = msaf.eval.process(audio, row["algorithm"], feature="pcp").filter(like="HitRate")
        assert {name: row[name] for name in scores} == pytest.approx(scores.iloc[0].to_dict())
    assert len(table.per_track) == 4
    assert table.versions["msaf"] == get_msaf_version()
    for name in ("table1.csv", "table1.md", "table1.tex"):
        assert get_msaf_version() in (tmp_path / "out" / name).read_text()


def test_msaf_runner_on_silence_returns_one_section_and_preserves_random_state(tmp_path):
    soundfile.write(tmp_path / "silence.flac", np.zeros(44100), 22050)
    before = np.random.get_state()[1].tolist()  # noqa: NPY002
    with MsafRunner(Track("silence", tmp_path, tmp_path / "silence.flac")) as runner:
        assert runner.detect("olda").times.tolist() == [0, 2]
    assert np.random.get_state()[1].tolist() == before  # noqa: NPY002


def test_table1_with_two_levels_writes_expected_scores_to_every_file(run_table1, dataset, tmp_path):
    coarse = Segmentation.from_boundaries(np.array([20.0]), 40)
    fine = Segmentation.from_boundaries(np.array([10.0, 20, 30]), 40)
    write_reference(dataset / "references" / "two.jams", {"structural": coarse, "extended": fine})
    table = run_table1("baseline", "ten", published=True, note="Generated songs: 100% <fake>.")
    out = tmp_path / "out"
    csv = pd.read_csv(out / "table1.csv")
    assert csv[["algorithm", "level", "n_tracks"]].to_numpy().tolist() == [
        ["baseline", "structural", 2],
        ["ten", "structural", 2],
        ["baseline", "extended", 1],
        ["ten", "extended", 1],
    ]
    one_of_three = 1.3364 / 3 / (0.3364 / 3 + 1)
    ten = csv.iloc[1]
    assert ten["inner_3F"] == ten["HitRate_wt3F"] == pytest.approx((1 + one_of_three) / 2)
    assert [ten["inner_3F_low"], ten["inner_3F_high"]] == pytest.approx([one_of_three, 1])
    assert csv["paper_wt3F"].tolist() == [0.273, 0.536, 0.372, 0.607]
    for name in ("table1.csv", "table1.md", "table1.tex"):
        text = (out / name).read_text()
        assert "Generated songs" in text
        assert ("false edge boundaries" in text) == (name != "table1.tex")
    assert "| **1.000** [1.00, 1.00] |" in (out / "table1.md").read_text()
    assert r"100\% \textless{}fake" in (out / "table1.tex").read_text()
    stored = read_table1(out)
    pd.testing.assert_frame_equal(stored.per_track, table.per_track)
    assert stored.estimates["two"]["ten"].times.tolist() == [0, 10, 20, 30, 40]
    assert stored.warnings == ["No extended reference, so not in that level: one."]


def test_table1_command_with_invalid_tracks_excludes_and_names_them(dataset, tmp_path, capsys):
    for name in ("=analysis", "audio", "reference", "lacking"):
        copy_track(dataset, "one", name)
    (dataset / "analyses" / "=analysis.json").write_text("{")
    (dataset / "audio" / "audio.wav").write_text("not audio")
    (dataset / "references" / "reference.jams").write_text("{")
    (dataset / "analyses" / "lacking.json").unlink()
    with pytest.raises(SystemExit) as exit_info:
        main(["table1", str(dataset), "-abaseline", "-aten", "-j1", "-o", str(tmp_path)])
    assert exit_info.value.code == 1
    assert len(capsys.readouterr().err.splitlines()) == 3
    assert pd.read_csv(tmp_path / "table1.csv")["n_tracks"].tolist() == [2, 2]
    reasons = pd.read_csv(tmp_path / "left_out.csv").set_index("name")["reason"]
    assert set(reasons.index) == {"'=analysis", "audio", "reference", "lacking"}
    assert reasons["lacking"] == "it has no analysis"
    assert str(dataset) not in (tmp_path / "table1.md").read_text()


def test_table1_without_algorithms_selects_systems_by_available_inputs(
    run_table1, dataset, tmp_path
):
    shutil.rmtree(dataset / "audio")
    copy_track(dataset, "one", "three")
    for name in ("two", "three"):
        (dataset / "analyses" / f"{name}.json").unlink()
    write_weights(tmp_path, ["one"])
    table = run_table1(weights=tmp_path)
    assert table.summary["algorithm"].tolist() == ["baseline", "skipprofile-nn"]
    assert table.summary["n_tracks"].tolist() == [3, 3]
    assert table.estimates["one"]["baseline"].times.tolist() == [0, 12, 24, 36, 40]
    assert {"olda", "ten"} <= {entry.name for entry in table.left_out}
    assert not any(entry.failed for entry in table.left_out)
    with pytest.raises(MsafSkipError, match="olda is left out: it needs the audio"):
        run_table1("olda")


def test_table1_rerun_recomputes_only_changed_inputs(run_table1, dataset, tmp_path, detect_calls):
    run_table1("baseline", "ten")
    assert len(detect_calls) == 4
    detect_calls.clear()
    copy_track(dataset, "one", "renamed")
    run_table1("baseline", "ten")
    assert detect_calls == []
    soundfile.write(dataset / "audio" / "one.wav", np.zeros(41 * 22050), 22050)
    sections = [{"start": 0, "duration": 40}]
    (dataset / "analyses" / "two.json").write_text(json.dumps({"sections": sections}))
    table = run_table1("baseline", "ten")
    assert detect_calls == [("one", "baseline"), ("one", "ten"), ("two", "ten")]
    assert table.estimates["one"]["baseline"].duration == 41
    for path in (tmp_path / "out" / "table1_cache").glob("*.json"):
        path.write_text("{")
    pd.testing.assert_frame_equal(run_table1("baseline", "ten").summary, table.summary)


def test_table1_rerun_returns_cached_curve(run_table1, detect_calls):
    first, second = (
        run_table1("skipprofile-nn").estimates["one"]["skipprofile-nn"] for _ in range(2)
    )
    assert len(detect_calls) == 2
    assert second.curve.times[-1] == pytest.approx(40, abs=1)
    np.testing.assert_array_equal(second.curve.values, first.curve.values)


def test_table1_after_package_file_changes_recomputes_estimates(dataset, tmp_path):
    package = shutil.copytree(Path(msaf_skip.__file__).parent, tmp_path / "msaf_skip")
    script = """
import sys, msaf_skip
from msaf_skip.util import cache
for path in sys.argv[1:]:
    with open(f"msaf_skip/{path}", "ab") as stream:
        stream.write(b" ")
    cache.hash_code.cache_clear(), cache.hash_package.cache_clear()
    msaf_skip.table1("dataset", "out", algorithms="skipprofile-nn", n_jobs=1)
"""
    dependencies = [
        next(package.rglob("rhythm.onnx")).relative_to(package),
        "plugin/runner.py",
        "weights/structure-nn.safetensors",
    ]
    edits = ["cli/research.py", "cli/options.py", *dependencies]
    subprocess.run([sys.executable, "-c", script, *edits], cwd=tmp_path, check=True)
    entries = [path.read_text() for path in tmp_path.glob("out/table1_cache/*.json")]
    assert sum("times" in entry for entry in entries) == 2 * (1 + len(dependencies))


def test_table1_with_new_weights_recomputes_and_flags_training_ids_in_any_case(
    run_table1, dataset, tmp_path, detect_calls
):
    copy_track(dataset, "one", "one@1")
    write_weights(tmp_path, [])
    assert not run_table1("skipprofile-nn", weights=tmp_path).per_track["in_training"].any()
    write_weights(tmp_path, ["ONE"])
    table = run_table1("skipprofile-nn", weights=tmp_path)
    assert len(detect_calls) == 4
    assert table.per_track.query("in_training")["track_id"].tolist() == ["one", "one@1"]
    assert "skipprofile-nn trained on 2 of these" in (tmp_path / "out" / "table1.md").read_text()
    assert "CC0" in table.summary["trained_on"][0]


def test_table1_with_renamed_and_reencoded_training_song_flags_it(run_table1, dataset, tmp_path):
    original = dataset / "audio" / "two.wav"
    write_weights(tmp_path, ["other name"], audio_fingerprints=[fingerprint_audio(original)])
    soundfile.write(original.with_suffix(".mp3"), *soundfile.read(original))
    original.unlink()
    table = run_table1("baseline", "skipprofile-nn", weights=tmp_path)
    flagged = table.per_track.query("in_training")[["track_id", "algorithm"]]
    assert flagged.to_numpy().tolist() == [["two", "skipprofile-nn"]]


def test_table1_with_search_baseline_finds_best_spacing(run_table1):
    (row,) = run_table1("baseline", search_baseline=True).summary.to_dict("records")
    assert row["inner_0.5F"] == row["HitRate_wt0.5F"] == 1
    assert "spacing of 10 s" in row["trained_on"]


def test_table1_with_cross_validate_never_scores_training_song(
    run_table1, dataset, five_songs, trained_cards
):
    copy_track(dataset, "one", "copy")
    run_table1("skipprofile-nn", **QUICK_FOLDS)
    assert len(trained_cards) == 5
    folds = [open_weights(DETECTORS["skipprofile-nn"], path) for path in trained_cards]
    training_ids = {weights.sha256: set(weights.card.song_ids) for weights in folds}
    folds[0].path.write_text("damaged")
    trained_cards.clear()
    table = run_table1("skipprofile-nn", **QUICK_FOLDS)
    assert list(trained_cards) == [folds[0].path]
    for track_id, results in table.estimates.items():
        test_ids = (
            table.estimates.keys()
            - training_ids[results["skipprofile-nn"].provenance["weights_sha256"]]
        )
        assert test_ids == ({"one", "copy"} if track_id in ("one", "copy") else {track_id})
    assert table.summary[["n_tracks", "n_in_training"]].to_numpy().tolist() == [[6, 0]]


def test_table1_after_training_code_changes_retrains_folds(
    run_table1, five_songs, trained_cards, monkeypatch
):
    versions = {}
    monkeypatch.setattr(cache, "hash_package", lambda directory: versions.get(directory.name))
    try:
        for run_count, subpackage in enumerate(("cli", "training", "networks"), 1):
            versions[subpackage] = "edited"
            cache.hash_code.cache_clear()
            run_table1("skipprofile-nn", **QUICK_FOLDS)
            assert len(trained_cards) == 5 * run_count
    finally:
        cache.hash_code.cache_clear()


def test_table1_with_duplicates_across_folds_flags_them(run_table1, dataset):
    for name in ("three", "four", "five"):
        copy_track(dataset, "one", name)
    rows = run_table1("skipprofile-nn", **QUICK_FOLDS).per_track
    assert rows.query("not in_training")["track_id"].tolist() == ["two"]


def test_table1_with_fine_tune_trains_only_named_row(
    run_table1, dataset, five_songs, trained_cards
):
    shutil.rmtree(dataset / "skip_profiles")
    options = QUICK_FOLDS | {"cross_validate": ["tuned"], "fine_tune": True}
    table = run_table1("structure-nn", "tuned=structure-nn", **options)
    assert table.summary["algorithm"].tolist() == ["structure-nn", "tuned"]
    assert table.summary["trained_on"].str.contains("cross-validation").tolist() == [False, True]
    shipped = open_weights(DETECTORS["structure-nn"]).sha256
    assert [card.training["start"] for card in trained_cards.values()] == [shipped] * 5
    hashes = {results["tuned"].provenance["weights_sha256"] for results in table.estimates.values()}
    assert len(hashes - {shipped}) == 5


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ("skipprofile-nn", {"cross_validate": True}, "needs 5 songs"),
        ("baseline", {"cross_validate": True}, "cross_validate=True requires one of our networks"),
        ("structure-nn", {"fine_tune": True}, "fine_tune=True requires cross_validate=True"),
        ("baseline", {"scores": "HR3"}, "unknown score 'HR3'"),
        ("baseline,spasing=3", {}, "did you mean 'spacing'"),
        ("baseline@mine.safetensors", {}, "takes no weights"),
        ("structure-nn@absent.safetensors", {}, "no such file"),
        ("human=baseline", {}, "other annotator"),
        ("human", {}, "needs the second annotator"),
        ("absent.module:function", {}, "cannot be imported: ModuleNotFoundError"),
    ],
)
def test_table1_with_invalid_argument_raises_before_detection(
    run_table1, detect_calls, row, options, cause
):
    with pytest.raises(MsafSkipError, match=cause):
        run_table1(row, **options)
    assert detect_calls == []


def test_table1_with_reference_in_milliseconds_excludes_only_its_track(run_table1, dataset):
    song = Segmentation.from_boundaries(np.array([10_000.0, 20_000]), 40_000)
    write_reference(dataset / "references" / "two.jams", {"structural": song})
    for _with_audio in (True, False):
        table = run_table1("baseline")
        assert list(table.estimates) == ["one"]
        (entry,) = table.left_out
        assert entry.name == "two" and "seconds" in entry.reason
        shutil.rmtree(dataset / "audio", ignore_errors=True)


@pytest.mark.parametrize("corruption", ["", "[]", "null", "\xff", ("12.0", "13.0"), ("times", "t")])
def test_table1_with_corrupt_cache_entry_recomputes_it(run_table1, tmp_path, corruption):
    before = run_table1("baseline").summary
    for path in (tmp_path / "out" / "table1_cache").glob("*.json"):
        text = corruption if isinstance(corruption, str) else path.read_text().replace(*corruption)
        path.write_text(text, "latin-1")
    table = run_table1("baseline")
    assert table.estimates["one"]["baseline"].times.tolist() == [0, 12, 24, 36, 40]
    pd.testing.assert_frame_equal(table.summary, before)


def test_table1_with_edited_output_requires_overwrite(run_table1, tmp_path, detect_calls):
    run_table1("baseline")
    (edited := tmp_path / "out" / "table1.tex").write_text("my own words")
    with pytest.raises(MsafSkipError, match=r"table1\.tex: was changed"):
        run_table1("ten")
    assert edited.read_text() == "my own words" and len(detect_calls) == 2
    run_table1("ten", overwrite=True)
    assert "{ten}" in edited.read_text()


def test_assign_folds_and_bootstrap_treat_takes_as_one_song(tmp_path):
    ids = [f"{song}@{take}" for song in "abcde" for take in range(20)]
    folds = assign_folds([Track(name, tmp_path) for name in ids], seed=0)
    assert len({(name[0], fold) for name, fold in folds.items()}) == len(set(folds.values())) == 5
    values = np.arange(5.0)
    by_take = compute_bootstrap_interval(values.repeat(20), ids)
    assert by_take == pytest.approx(compute_bootstrap_interval(values, list("abcde")))
