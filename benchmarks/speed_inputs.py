"""The inputs of speed.py. Each is made once, in the working directory."""

import os
import shutil
from collections import defaultdict
from functools import cache
from pathlib import Path

import av
import duckdb
import logs
import numpy as np
import sessions_scale
import soundfile
from scipy.signal import resample_poly

import msaf_skip
from msaf_skip import Segmentation
from msaf_skip.annotations.jams_files import read_references, write_reference
from msaf_skip.audio.decode import SAMPLE_RATE, load_samples
from msaf_skip.datasets.simulated import simulate_dataset, simulate_dataset_log
from msaf_skip.generated import generate_dataset
from msaf_skip.skips.simulate import Settings

LISTENERS = Settings(streams=(1e5, 1e5))


class Inputs:
    """The paths that the command line gave."""

    song: str | None = None
    recordings: list[str] | None = None


@cache
def load_music() -> np.ndarray:
    generated = Path("generated")
    file = Inputs.song or next(generate_dataset(generated, 1, n_jobs=1).glob("audio/*"))
    return load_samples(file)


@cache
def write_dataset(name: str, count: int, seconds: int = 120) -> Path:
    """Write songs that each start elsewhere in the music, so that no cache takes two for one."""
    root, rng = Path(name), np.random.default_rng(list(name.encode()))
    (root / "audio").mkdir(parents=True)
    sections = Segmentation.from_boundaries(np.arange(9.0, seconds - 2, 16), seconds)
    for number in range(count):
        samples = np.resize(
            np.roll(load_music(), rng.integers(len(load_music()))), seconds * SAMPLE_RATE
        )
        soundfile.write(root / f"audio/{name}-{number}.wav", samples.clip(-1, 1), SAMPLE_RATE)
        write_reference(root / f"references/{name}-{number}.jams", {"structural": sections})
    simulate_dataset(root, settings=LISTENERS, n_jobs=1)
    return root


def write_datasets(count: int) -> None:
    write_dataset("many", count)
    write_dataset("few", max(count // 10, 1))


def write_mp3(name: str = "song", seconds: int = 240) -> None:
    """Write 44.1 kHz stereo with its profile, and a link in music/ for MSAF to write beside."""
    if Path(f"{name}.mp3").exists():
        return
    source = write_dataset(f"source-of-{name}", 1, seconds)
    left = resample_poly(load_samples(next(source.glob("audio/*"))), 2, 1).clip(-1, 1)
    soundfile.write(f"{name}.mp3", np.column_stack((left, np.roll(left, 30))), 2 * SAMPLE_RATE)
    shutil.copy(next(source.glob("skip_profiles/*")), f"{name}.skips.csv")
    Path("music").mkdir(exist_ok=True)
    os.link(f"{name}.mp3", f"music/{name}.mp3")


def write_repeated_mp3(name: str, times: int) -> None:
    write_mp3()
    concatenate_mp3s(["song.mp3"] * times, f"{name}.mp3")


def concatenate_mp3s(sources: list[str], target: str) -> None:
    """Copy the packets of MP3s that have one sample rate, without encoding them again."""
    with av.open(sources[0]) as first, av.open(target, "w") as output:
        stream, timestamp = output.add_stream_from_template(first.streams.audio[0]), 0
        for source in sources:
            with av.open(source) as container:
                for original in filter(lambda packet: packet.size, container.demux(audio=0)):
                    packet = av.Packet(bytes(original))
                    packet.stream, packet.time_base = stream, original.time_base
                    packet.pts = packet.dts = timestamp
                    timestamp += original.duration
                    output.mux(packet)


def link_recordings() -> None:
    """Link the real MP3s as real/<number>.mp3, and concatenate the first two of one format."""
    Path("real").mkdir()
    by_format = defaultdict(list)
    for number, file in enumerate(Inputs.recordings or []):
        Path(f"real/{number}.mp3").symlink_to(file)
        header = soundfile.info(file)
        by_format[header.samplerate, header.channels].append(file)
    concatenate_mp3s(max(by_format.values(), key=len)[:2], "two.mp3")


def write_album(count: int, seconds: int) -> None:
    write_mp3("track", seconds)
    Path("album").mkdir()
    for number in range(count):
        os.link("track.mp3", f"album/{number}.mp3")


def write_hook() -> None:
    Path("hook").mkdir()
    shutil.copy(Path(msaf_skip.__file__).parent / "plugin/msaf_skip_hook.pth", "hook")


def write_labels() -> None:
    for file in Path("many/references").iterdir():
        read_references(file)["structural"].save(f"labels/{file.stem}.lab")


def write_plays(count: int) -> None:
    for name, size in {"plays.parquet": 1, "tenth.parquet": 10, "tenth.csv": 10}.items():
        logs.generate_log(
            Path(name), count // size, max(count // size // 100_000, 1), os.cpu_count()
        )


@cache
def write_daily_log() -> None:
    simulate_dataset_log(write_dataset("listened", 2), "days.parquet", settings=LISTENERS)


def write_sessions(name: str, count: int) -> None:
    """Write a log in which half of the tracks are skipped more often, and its two halves."""
    Path(name).mkdir()
    sessions_scale.write_simulated_log(Path(name), count)
    log, is_history = f"'{name}/log.csv'", "session_position <= session_length // 2"
    duckdb.execute(f"""
        SELECT setseed(0);
        CREATE OR REPLACE TABLE log AS
            SELECT * REPLACE (random() < 0.3 + 0.4 * (hash(track_id_clean) % 2) AS skip_2)
            FROM {log};
        COPY log TO {log};
        COPY (FROM log WHERE {is_history}) TO '{name}/history.csv';
        COPY (
            SELECT session_id, track_id_clean, session_position, session_length
            FROM log WHERE NOT {is_history}
        ) TO '{name}/upcoming.csv'""")
