import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
from conftest import SAMPLE_RATE, synthesize_song, write_profile, write_reference
from filelock import FileLock

from msaf_skip import MsafSkipError, write_profiles
from msaf_skip.cli import main
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.detectors.weights import open_weights
from msaf_skip.evaluation.columns import PAPER_ROWS
from msaf_skip.reproduce import reproduce
from msaf_skip.training.methods import Schedule

NETWORKS = ["skipprofile-nn", "audio-nn-salami", "audio-nn-skip-profiles", "audio-nn-finetune"]
DIRECTORIES = {
    "salami": "references",
    "sp20k": "skip_profiles",
    "top100": "references skip_profiles",
}
SIZES = {"salami": 2, "sp20k": 2, "top100": 5}


@pytest.fixture(scope="module")
def shared_roles(tmp_path_factory):
    root, seeds = tmp_path_factory.mktemp("roles"), iter(range(99))
    for role, directories in DIRECTORIES.items():
        for directory in ("audio", *directories.split()):
            (root / role / directory).mkdir(parents=True)
        for number, seed in zip(range(SIZES[role]), seeds, strict=False):
            name = f"{role}-{number}"
            soundfile.write(
                root / role / f"audio/{name}.wav", synthesize_song(seed=seed), SAMPLE_RATE
            )
            if "references" in directories:
                write_reference(root / role / f"references/{name}.jams")
            if "skip_profiles" in directories:
                write_profile(root / role / f"skip_profiles/{name}.csv", seed=seed)
    return root


@pytest.fixture
def roles(shared_roles, tmp_path):
    return shutil.copytree(shared_roles, tmp_path / "roles")


@pytest.fixture
def run_reproduce(roles, tmp_path):
    def call_reproduce(sp20k=roles / "sp20k", out="out", **options):
        defaults = {"algorithms": NETWORKS, "steps": 2, "paper_schedule": True, "n_jobs": 1}
        datasets = roles / "salami", sp20k, roles / "top100"
        return reproduce(*datasets, tmp_path / out, **defaults | options)

    return call_reproduce


def get_song_ids(result, algorithm):
    return open_weights(DETECTORS[algorithm], result.weights[algorithm]).card.song_ids


def test_reproduce_command_writes_four_networks_and_table(roles, tmp_path, monkeypatch):
    # MSAF's own rows take long, and test_table1.py has them.
    rows = [row for row in PAPER_ROWS if row in DETECTORS]
    monkeypatch.setattr("msaf_skip.reproduce.PAPER_ROWS", rows)
    before = set(roles.rglob("*"))
    flags = [f"--{role}={roles / role}" for role in DIRECTORIES]
    with pytest.raises(SystemExit) as exit_info:
        main(["reproduce", *flags, f"--out={tmp_path}", "--steps=2", "--paper-schedule", "-j1"])
    assert exit_info.value.code == 0
    assert {path.stem for path in (tmp_path / "weights").glob("[!.]*")} == set(NETWORKS)
    table = pd.read_csv(tmp_path / "table1.csv", index_col="algorithm")
    assert list(table.index) == ["baseline", *NETWORKS]
    assert set(table["n_tracks"]) == {5}
    assert table.loc["audio-nn-finetune", "paper_wt3F"] == 0.575
    assert "grid search" in table.loc["baseline", "trained_on"]
    assert "cross-validation" in table.loc["skipprofile-nn", "trained_on"]
    # The labeller trained on TOP100, so the networks that use its labels are flagged.
    assert table["n_in_training"].tolist() == [0, 0, 0, 5, 5]
    assert set(roles.rglob("*")) == before


def test_reproduce_with_salami_profiles_trains_nothing_on_top100(run_reproduce, roles):
    (roles / "salami/skip_profiles").mkdir()
    for number in range(2):
        write_profile(roles / f"salami/skip_profiles/salami-{number}.csv", seed=50 + number)
    result = run_reproduce()
    assert get_song_ids(result, "skipprofile-nn") == ["salami-0", "salami-1"]
    assert not result.table.summary["n_in_training"].any()


def test_reproduce_without_sp20k_trains_two_networks(run_reproduce, roles, monkeypatch):
    monkeypatch.setattr("msaf_skip.reproduce.PAPER_ROWS", NETWORKS)
    shutil.rmtree(roles / "top100/skip_profiles")
    result = run_reproduce(sp20k=None, algorithms=None)
    assert result.table.summary["algorithm"].tolist() == ["audio-nn-salami", "audio-nn-finetune"]
    assert get_song_ids(result, "audio-nn-salami") == ["salami-0", "salami-1"]


@pytest.mark.parametrize("name", ["TOP100-3", "top100-3@live", "renamed"])
@pytest.mark.parametrize("role", ["salami", "sp20k"])
def test_reproduce_with_song_in_two_roles_raises_before_training(
    run_reproduce, roles, tmp_path, role, name
):
    for path in (roles / role).glob(f"*/{role}-0.*"):
        path.rename(path.with_stem(name))
    if name == "renamed":
        shutil.copy(roles / "top100/audio/top100-3.wav", roles / role / "audio/renamed.wav")
    with pytest.raises(MsafSkipError, match=f"two roles: .*{name} as .* top100-3 as TOP100"):
        run_reproduce()
    assert not (tmp_path / "out").exists()


def test_reproduce_with_too_few_songs_for_folds_raises_before_training(
    run_reproduce, roles, tmp_path
):
    (roles / "top100/references/top100-0.jams").unlink()
    with pytest.raises(MsafSkipError, match="needs 5 songs"):
        run_reproduce()
    assert not (tmp_path / "out").exists()


def test_reproduce_with_invalid_training_file_excludes_and_names_it(run_reproduce, roles):
    (roles / "salami/audio/salami-0.wav").write_text("not audio")
    (roles / "sp20k/skip_profiles/sp20k-1.csv").write_text("time,skips\n1.0,3\n30.0,1\n")
    result = run_reproduce(algorithms=["audio-nn-finetune"])
    assert [str(error).split(": ")[0].rpartition("/")[2] for error in result.failures] == [
        "salami-0.wav",
        "sp20k-1.csv",
    ]
    training_ids = [
        name for name in get_song_ids(result, "audio-nn-finetune") if "top100" not in name
    ]
    assert training_ids == ["salami-1", "sp20k-0"]


def test_reproduce_after_interrupt_resumes_to_equal_table(run_reproduce, tmp_path, monkeypatch):
    steps, get_learning_rate = [], Schedule.get_learning_rate

    def interrupt_once(schedule, step):
        steps.append(step)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return get_learning_rate(schedule, step)

    uninterrupted = run_reproduce(out="uninterrupted")
    monkeypatch.setenv("MSAF_SKIP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Schedule, "get_learning_rate", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_reproduce()
    resumed = run_reproduce()
    assert len(steps) == 1 + 2 * (len(NETWORKS) + SIZES["top100"])
    assert resumed.table.per_track.equals(uninterrupted.table.per_track)
    for algorithm, path in uninterrupted.weights.items():
        assert resumed.weights[algorithm].read_bytes() == path.read_bytes()


def test_reproduce_with_locked_output_directory_raises(run_reproduce, tmp_path):
    (tmp_path / "out/reproduce_cache").mkdir(parents=True)
    lock = FileLock(tmp_path / "out/reproduce_cache/lock")
    with lock, pytest.raises(MsafSkipError, match="locked by another process"):
        run_reproduce()


@pytest.mark.parametrize("kept_csv", [[], ["sp20k-0.csv"]])
def test_reproduce_with_catalogue_trains_on_every_song(run_reproduce, roles, tmp_path, kept_csv):
    for path in (roles / "sp20k/skip_profiles").iterdir():
        if path.name not in kept_csv:
            path.unlink()
    positions = np.random.default_rng(0).integers(40_000, size=40_000)
    plays = {
        "track_id": ["sp20k-0", "sp20k-1"] * 20_000,
        "ms_played": positions,
        "duration_ms": 40_000,
    }
    pd.DataFrame(plays).to_csv(tmp_path / "plays.csv", index=False)
    write_profiles([tmp_path / "plays.csv"], roles / "sp20k/skip_profiles.parquet")
    result = run_reproduce(algorithms=["audio-nn-skip-profiles"])
    assert result.failures == []
    assert {"sp20k-0", "sp20k-1"} <= set(get_song_ids(result, "audio-nn-skip-profiles"))
