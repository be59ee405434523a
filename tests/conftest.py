"""Cheap songs and data sets for every test file. The session-wide files are for reading only."""

import json
import os
import shutil
from itertools import pairwise

import numpy as np
import pytest
import soundfile

os.environ.setdefault("MPLBACKEND", "Agg")

SAMPLE_RATE = 22050
SECTION_TIMES = [0.0, 10.0, 20.0, 30.0, 40.0]
SECTION_LABELS = ["verse", "chorus", "verse", "chorus"]


def synthesize_song(times=SECTION_TIMES, labels=SECTION_LABELS, seed=0):
    """Return samples at 120 BPM whose chord, brightness and drums change with the label."""
    rng = np.random.default_rng(seed)
    sections = []
    for start, end, label in zip(times[:-1], times[1:], labels, strict=True):
        is_chorus = label == "chorus"
        t = np.arange(round(start * SAMPLE_RATE), round(end * SAMPLE_RATE)) / SAMPLE_RATE
        chord = np.array([53, 57, 60, 72, 81] if is_chorus else [52, 55, 59]) + seed % 12
        tones = np.sin(2 * np.pi * np.outer(440 * 2 ** ((chord - 69) / 12), t)).sum(axis=0)
        drums = rng.normal(size=len(t)) * np.exp(-40 * (t % (0.25 if is_chorus else 0.5)))
        sections.append((0.1 if is_chorus else 0.04) * (tones + drums))
    return np.concatenate(sections).clip(-1, 1).astype(np.float32)


def write_reference(path, times=SECTION_TIMES, labels=SECTION_LABELS):
    data = [
        {"time": start, "duration": end - start, "value": label, "confidence": None}
        for start, end, label in zip(times[:-1], times[1:], labels, strict=True)
    ]
    annotations = [{"namespace": "segment_open", "data": data}]
    path.write_text(
        json.dumps({"file_metadata": {"duration": times[-1]}, "annotations": annotations})
    )


def write_profile(path, times=SECTION_TIMES, seed=0):
    """Write skips that fall off over the song and surge 3.5 s after each boundary."""
    bins = np.arange(round(times[-1] * 10)) / 10
    surges = sum(np.exp(-0.5 * ((bins - time - 3.5) / 1.2) ** 2) for time in times[1:-1])
    skips = np.random.default_rng(seed).poisson(3000 / (1 + bins / 4) * (1 + 0.6 * surges))
    rows = (f"{time:.1f},{count}\n" for time, count in zip(bins, skips, strict=True))
    path.write_text("time,skips\n" + "".join(rows))


def write_analysis(path, times=SECTION_TIMES):
    sections = [{"start": start, "duration": end - start} for start, end in pairwise(times)]
    path.write_text(json.dumps({"sections": sections}))


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Keep the tests out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSAF_SKIP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def scheduler(isolated_cache, tmp_path_factory):
    """The address of a real Dask scheduler on loopback. Its two workers restart if they die."""
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=str(tmp_path_factory.mktemp("dask")),
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(scope="session")
def section_times():
    """Where the sections of every fixture song start and end."""
    return np.array(SECTION_TIMES)


@pytest.fixture(scope="session")
def song_samples():
    """40 s of verse, chorus, verse and chorus: mono, at 22050 Hz."""
    return synthesize_song()


@pytest.fixture(scope="session")
def songs():
    """The samples, spectra and true levels of five generated songs that no network trained on."""
    from msaf_skip.audio.decode import convert_array_blocks
    from msaf_skip.audio.spectra import compute_spectra
    from msaf_skip.synthesis.arrange import arrange_chart
    from msaf_skip.synthesis.compose import compose_chart
    from msaf_skip.synthesis.mixing import render_score

    rendered = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        score = arrange_chart(compose_chart(rng, max_seconds=170), rng)
        samples = render_score(score, [], rng)
        rendered.append(
            (samples, compute_spectra(convert_array_blocks(samples, SAMPLE_RATE)), score.levels)
        )
    return rendered


@pytest.fixture(scope="session")
def shared_dataset(tmp_path_factory):
    """The tracks `one` and `two`, each with audio, a reference, a skip profile and an analysis."""
    root = tmp_path_factory.mktemp("shared_dataset")
    for name in ("audio", "references", "skip_profiles", "analyses"):
        (root / name).mkdir()
    for seed, stem in enumerate(("one", "two")):
        soundfile.write(root / "audio" / f"{stem}.wav", synthesize_song(seed=seed), SAMPLE_RATE)
        write_reference(root / "references" / f"{stem}.jams")
        write_profile(root / "skip_profiles" / f"{stem}.csv", seed=seed)
        write_analysis(root / "analyses" / f"{stem}.json")
    return root


@pytest.fixture
def dataset(shared_dataset, tmp_path):
    """A copy of `shared_dataset` that a test may change."""
    return shutil.copytree(shared_dataset, tmp_path / "dataset")


@pytest.fixture
def song_file(shared_dataset, tmp_path):
    """A lone ``music/song.wav``, with its skip profile and analysis beside it."""
    directory = tmp_path / "music"
    directory.mkdir()
    shutil.copy(shared_dataset / "skip_profiles" / "one.csv", directory / "song.skips.csv")
    shutil.copy(shared_dataset / "analyses" / "one.json", directory / "song.analysis.json")
    return shutil.copy(shared_dataset / "audio" / "one.wav", directory / "song.wav")


@pytest.fixture
def msaf(tmp_path, monkeypatch):
    """MSAF, in an empty working directory, since its own algorithms leave files there."""
    from msaf_skip.plugin.host import load_msaf

    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    return load_msaf()


@pytest.fixture
def cli(capsys):
    """Run a command in this process alone, and return its status, output and errors."""
    from msaf_skip.cli import main

    def run_command(command, *arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([command, "-j", "1", *map(str, arguments)])
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def untrained_weights(tmp_path_factory):
    """A directory with weights of `skipprofile-nn`, for tests that ignore its accuracy."""
    pytest.importorskip("torch")
    from msaf_skip.detectors.weights import ModelCard, save_weights
    from msaf_skip.networks.paper import FeedForward

    directory = tmp_path_factory.mktemp("untrained")
    card = ModelCard("skipprofile-nn", "nothing", "MIT", [])
    save_weights(directory / "skipprofile-nn.safetensors", FeedForward(), card)
    return directory
