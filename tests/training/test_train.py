import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from conftest import write_reference

import msaf_skip
from msaf_skip.annotations.beat_files import write_beats
from msaf_skip.cli import main
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.detectors.weights import open_weights
from msaf_skip.training import examples, loop
from msaf_skip.training.methods import METHODS, Schedule

STEPS = 4


def run_command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments), "--jobs", "1"])
    return stop.value.code


def run_train(dataset, algorithm, out, *options, parents=None):
    """The paper's schedule has the smallest batches."""
    start = ["--start", parents] if METHODS[algorithm].starts_from else []
    quick = ["--steps", STEPS, "--paper-schedule"]
    return run_command("train", dataset, "-a", algorithm, "-o", out, *quick, *start, *options)


def open_trained(directory, algorithm):
    return open_weights(DETECTORS[algorithm], directory)


def list_changed_tensors(first, second):
    second_state = second.network().state_dict()
    first_state = first.network().state_dict()
    return {
        name
        for name in first_state
        if name in second_state and not torch.equal(first_state[name], second_state[name])
    }


@pytest.fixture(scope="module")
def songs(shared_dataset, tmp_path_factory):
    return shutil.copytree(shared_dataset, tmp_path_factory.mktemp("training") / "songs")


@pytest.fixture(scope="module")
def trained(songs):
    """A directory with every network, each made from the ones before it."""
    out = songs.parent / "weights"
    for algorithm in METHODS:
        assert run_train(songs, algorithm, out, parents=out) == 0
        if algorithm == "skipprofile-nn":
            assert run_command("weak-label", songs, "--weights", out) == 0
    return out


@pytest.fixture
def empty_cache(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("MSAF_SKIP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_methods_cover_every_trained_detector():
    assert set(METHODS) == {name for name, detector in DETECTORS.items() if detector.trained}


@pytest.mark.parametrize("algorithm", METHODS)
def test_train_writes_card_and_usable_weights(trained, song_file, algorithm):
    weights = open_trained(trained, algorithm)
    assert (weights.card.algorithm, weights.card.song_ids) == (algorithm, ["one", "two"])
    assert weights.card.trained_on.startswith("2 tracks of songs")
    result = msaf_skip.segment(song_file, algorithm=algorithm, weights=weights.path)
    assert result.provenance["weights_sha256"] == weights.sha256
    assert np.isfinite(result.curve.values).all()
    assert result.duration == pytest.approx(40)


@pytest.mark.parametrize("algorithm", METHODS)
def test_train_after_interrupt_resumes_to_same_bytes(
    songs, trained, empty_cache, tmp_path, monkeypatch, algorithm
):
    steps, get_learning_rate = [], Schedule.get_learning_rate

    def interrupt_once(schedule, step):
        steps.append(step)
        if steps == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return get_learning_rate(schedule, step)

    monkeypatch.setattr(Schedule, "get_learning_rate", interrupt_once)
    monkeypatch.setattr(loop, "_CHECKPOINT_STEPS", 2)
    assert run_train(songs, algorithm, tmp_path, parents=trained) != 0
    assert not list(tmp_path.glob("*.safetensors"))
    assert run_train(songs, algorithm, tmp_path, parents=trained) == 0
    assert steps[:6] == [0, 1, 2, 3, 2, 3]
    assert open_trained(tmp_path, algorithm).sha256 == open_trained(trained, algorithm).sha256


def test_train_when_killed_keeps_previous_weights(songs, trained, empty_cache, tmp_path):
    out = shutil.copy(trained / "skipprofile-nn.safetensors", tmp_path / "mine.safetensors")
    before = out.read_bytes()
    arguments = ["train", songs, "-a", "skipprofile-nn", "--paper-schedule", "--steps", "600"]
    arguments.append("--overwrite")
    command = [sys.executable, "-m", "msaf_skip", *arguments, "-o", out, "-j", "1"]
    with subprocess.Popen(command) as process:
        deadline = time.monotonic() + 120
        while process.poll() is None and not list(empty_cache.glob("checkpoints/*.pt")):
            assert time.monotonic() < deadline
            time.sleep(0.005)
        process.kill()
    assert process.returncode != 0
    assert out.read_bytes() == before

    assert run_command(*arguments, "-o", out) == 0
    shutil.rmtree(empty_cache)
    assert run_command(*arguments, "-o", tmp_path / "whole.safetensors") == 0
    assert out.read_bytes() == (tmp_path / "whole.safetensors").read_bytes() != before


def test_train_with_other_seed_gives_other_weights(songs, trained, tmp_path):
    run_train(songs, "skipprofile-nn", tmp_path, "--seed", 1)
    assert list_changed_tensors(
        open_trained(tmp_path, "skipprofile-nn"), open_trained(trained, "skipprofile-nn")
    )


def test_train_with_changed_reference_ignores_cache(dataset, trained, tmp_path):
    reference = dataset / "references" / "one.jams"
    reference.write_text(reference.read_text().replace("20.0", "17.0"))
    run_train(dataset, "skipprofile-nn", tmp_path)
    assert list_changed_tensors(
        open_trained(tmp_path, "skipprofile-nn"), open_trained(trained, "skipprofile-nn")
    )


def test_train_with_renamed_audio_reuses_cached_spectra(dataset, trained, tmp_path, monkeypatch):
    for path in dataset.glob("*/one.*"):
        path.rename(path.with_stem("renamed"))
    monkeypatch.setattr(examples, "decode_mono_blocks", None)
    assert run_train(dataset, "audio-nn-salami", tmp_path, "--seed", 1) == 0


def test_train_without_memory_cache_gives_same_weights(
    songs, trained, empty_cache, tmp_path, monkeypatch
):
    monkeypatch.setattr(examples, "_MEMORY_CACHE_BYTES", 0)
    run_train(songs, "audio-nn-salami", tmp_path)
    assert (
        open_trained(tmp_path, "audio-nn-salami").sha256
        == open_trained(trained, "audio-nn-salami").sha256
    )


def test_paper_schedule_fine_tunes_only_last_layer(trained):
    pair = (open_trained(trained, name) for name in ("audio-nn-skip-profiles", "audio-nn-finetune"))
    assert list_changed_tensors(*pair) == {"output.weight", "output.bias"}


def test_train_scores_held_out_songs_without_training_on_them(songs, tmp_path, capsys):
    assert run_train(songs, "skipprofile-nn", tmp_path, "--valid-share", 0.5) == 0
    assert len(open_trained(tmp_path, "skipprofile-nn").card.song_ids) == 1
    assert "on 1 tracks" in capsys.readouterr().out


def test_train_rejects_training_song_in_validation_set(songs, dataset, tmp_path, capsys):
    assert run_train(songs, "skipprofile-nn", tmp_path, "--valid", dataset) == 1
    assert "two roles" in capsys.readouterr().err


def test_train_lists_and_excludes_song_without_audio(dataset, tmp_path, capsys):
    (dataset / "audio" / "two.wav").unlink()
    assert run_train(dataset, "audio-nn-salami", tmp_path) == 0
    assert "two" in capsys.readouterr().err
    assert open_trained(tmp_path, "audio-nn-salami").card.song_ids == ["one"]


def test_train_lists_many_excluded_songs_on_one_line(dataset, tmp_path, capsys):
    for number in range(8):
        shutil.copy(dataset / "references" / "one.jams", dataset / "references" / f"{number}.jams")
    assert run_train(dataset, "skipprofile-nn", tmp_path) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line == "Excluded, with no skip profile: 0, 1, 2, 3, 4 and 3 more"


@pytest.mark.parametrize(
    ("algorithm", "options", "cause"),
    [
        (
            "audio-nn-salami",
            ["--level", "extended"],
            "one.jams: has no annotation for --level extended",
        ),
        ("audio-nn-skip-profiles", [], "needs its weak labels"),
        ("baseline", [], "unknown trainable algorithm 'baseline'"),
    ],
)
def test_train_with_invalid_option_prints_one_line(
    dataset, tmp_path, capsys, algorithm, options, cause
):
    assert run_command("train", dataset, "-a", algorithm, "-o", tmp_path / "out", *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "out").exists()


def test_msaf_process_keeps_estimations_of_different_weights_apart(
    msaf, dataset, trained, tmp_path
):
    algorithm, song = "audio-nn-salami", dataset / "audio" / "one.wav"
    configs = [{"weights": str(tmp_path / f"{name}.safetensors")} for name in ("first", "second")]
    shutil.copy(trained / f"{algorithm}.safetensors", configs[0]["weights"])
    run_train(dataset, algorithm, configs[1]["weights"], "--seed", 1)
    results = []
    for config in configs:
        config["n_segments"] = 4
        times, _ = msaf.process(str(song), boundaries_id=algorithm, config=config)
        expected = msaf_skip.segment(song, algorithm=algorithm, **config)
        assert times.tolist() == expected.times.tolist()
        results.append(expected)
    assert results[0].times.tolist() != results[1].times.tolist()
    saved = msaf.io.jams.load(str(dataset / "estimations" / "one.jams")).annotations
    for annotation, result in zip(saved, results, strict=True):
        assert annotation.sandbox.weights_sha256 == result.provenance["weights_sha256"]
        assert [observation.time for observation in annotation.data] == pytest.approx(
            result.times[:-1]
        )

    # New weights in the same file have no estimations yet.
    run_train(dataset, algorithm, configs[0]["weights"], "--seed", 2, "--overwrite")
    with pytest.raises(msaf_skip.MsafSkipError, match="estimation"):
        msaf.eval.process(str(dataset), boundaries_id=algorithm, config=configs[0])
    assert len(msaf.eval.process(str(dataset), boundaries_id=algorithm, config=configs[1])) == 1


def test_fine_tune_keeps_licence_of_initial_weights(songs, tmp_path):
    assert run_train(songs, "skipprofile-nn", tmp_path, "--fine-tune", "--licence", "MIT") == 0
    shipped = open_trained(None, "skipprofile-nn").card.licence
    assert (
        open_trained(tmp_path, "skipprofile-nn").card.licence
        == f"MIT; made from weights under {shipped}"
    )


def test_train_recomputes_corrupt_cache_files(songs, trained, empty_cache, tmp_path):
    run_train(songs, "audio-nn-salami", tmp_path / "first")
    cached = list(empty_cache.glob("*/*.*"))
    assert {file.parent.name for file in cached} == {
        "spectra",
        "examples",
        "checkpoints",
        "fingerprints",
    }
    for file in cached:
        file.write_bytes(file.read_bytes()[:-9])
    assert run_train(songs, "audio-nn-salami", tmp_path) == 0
    assert (
        open_trained(tmp_path, "audio-nn-salami").sha256
        == open_trained(trained, "audio-nn-salami").sha256
    )


def test_train_rejects_reference_in_milliseconds(dataset, tmp_path):
    write_reference(dataset / "references/one.jams", [0, 1e4, 2e4, 3e4, 4e4])
    with pytest.raises(msaf_skip.MsafSkipError, match=r"one\.jams"):
        msaf_skip.train(dataset, "structure-nn", tmp_path / "out", steps=1, n_jobs=1)


def test_train_fits_rhythm_stage_from_beats_without_reference(dataset, trained, tmp_path):
    shipped = open_trained(None, "structure-nn")
    without = list_changed_tensors(open_trained(trained, "structure-nn"), shipped)
    assert {name.partition(".")[0] for name in without} == {"members", "form"}

    (dataset / "references/two.jams").unlink()
    write_beats(dataset / "beats/two.txt", np.arange(80) / 2, np.arange(80) % 4 + 1)
    out, state = tmp_path / "structure-nn.safetensors", torch.get_rng_state()
    card = msaf_skip.train(dataset, "structure-nn", out, start=shipped.path, steps=2, n_jobs=1)
    assert card.training["tracks"] == 2
    assert "rhythm.output.weight" in list_changed_tensors(
        open_trained(out, "structure-nn"), shipped
    )
    assert torch.equal(torch.get_rng_state(), state)


def test_train_omits_stage_without_examples(trained):
    assert open_trained(trained, "structure-nn").stages == {"members", "form"}
    assert open_trained(trained, "structure-skip-nn").stages == {"members", "form", "listeners"}


def test_fine_tune_changes_every_layer_by_default(songs, trained, tmp_path):
    out = tmp_path / "audio-nn-finetune.safetensors"
    msaf_skip.train(songs, "audio-nn-finetune", out, start=trained, steps=2, n_jobs=1)
    pair = open_trained(out, "audio-nn-finetune"), open_trained(trained, "audio-nn-skip-profiles")
    assert len(list_changed_tensors(*pair)) == 8


def test_train_fits_voice_stage_to_word_timings(dataset, tmp_path):
    (dataset / "words").mkdir()
    for stem in ("one", "two"):
        (dataset / f"words/{stem}.csv").write_text("word_start,word_end\n10,20\n30,40\n")
        (dataset / f"references/{stem}.jams").unlink()
    out = tmp_path / "structure-nn.safetensors"
    msaf_skip.train(dataset, "structure-nn", out, steps=30, n_jobs=1)
    assert open_trained(out, "structure-nn").stages == {"members", "voice"}
    result = msaf_skip.segment(dataset / "audio/one.wav", weights=out, include_activations=True)
    voice = result.activations["voice"]
    is_voiced = voice.times % 20 >= 10
    assert voice.values[is_voiced].mean() > voice.values[~is_voiced].mean() + 0.3


def test_train_in_parallel_gives_each_member_its_own_weights(songs, trained, tmp_path):
    out = tmp_path / "structure-nn.safetensors"
    msaf_skip.train(songs, "structure-nn", out, seed=5, steps=STEPS, n_jobs=2)
    members = open_trained(out, "structure-nn").network().members
    # These matrices start at zero.
    matrices = [member.overviews[0].out.weight for member in members]
    assert all(matrix.any() for matrix in matrices)
    assert not torch.equal(matrices[0], matrices[1])


@pytest.mark.parametrize("name", ["initial.safetensors", "references/one.jams", "audio/one.wav"])
def test_train_never_replaces_its_inputs(dataset, trained, name):
    initial = shutil.copy(trained / "skipprofile-nn.safetensors", dataset / "initial.safetensors")
    before = (dataset / name).read_bytes()
    with pytest.raises(msaf_skip.MsafSkipError, match="choose another"):
        msaf_skip.train(dataset, "skipprofile-nn", dataset / name, start=initial, steps=1, n_jobs=1)
    assert (dataset / name).read_bytes() == before
