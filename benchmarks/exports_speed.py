"""CPU time of each output format, of a preview and of cutting, over `soundfile.read` of the song.

python benchmarks/exports_speed.py SONG
"""

import argparse
import io
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial

import soundfile

from msaf_skip import cut, segment
from msaf_skip.annotations.writer import FORMATS


def measure_cpu_seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, timer=time.process_time, repeat=3, number=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("song")
    song = parser.parse_args().song
    result, read_seconds = segment(song), measure_cpu_seconds(partial(soundfile.read, song))
    print(
        f"{result.duration:.0f} s, {len(result.beats)} beats; read in {read_seconds * 1000:.0f} ms"
    )
    with tempfile.TemporaryDirectory() as directory:
        cut_song = partial(cut, song, directory, sections=result)
        cases: dict[str, Callable[[], object]] = {
            **{f"save {name}": partial(result.save, io.BytesIO(), name) for name in FORMATS},
            "preview": result.preview,
            "cut every section to WAV": cut_song,
            "cut every section to FLAC": partial(cut_song, format="flac"),
            "cut a 30 s preview to WAV": partial(cut_song, preview=30),
            "cut a 30 s preview to MP3": partial(cut_song, preview=30, format="mp3"),
        }
        for name, call in cases.items():
            seconds = measure_cpu_seconds(call)
            print(f"{name:28} {seconds * 1000:8.1f} ms {seconds / read_seconds:7.3f}")


if __name__ == "__main__":
    main()
