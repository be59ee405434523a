"""Time MSAF's own ids with and without our patches, and check that the results are equal.

    python benchmarks/msaf_speed.py SONG [ID[:FEATURE]...]

The song is looped or cut to 4 minutes. Each variant runs in its own warm process, and each call
starts with no cached features. Times are CPU seconds.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import librosa
import numpy as np
import scipy.signal
import soundfile

SECONDS, WARM_UP_SECONDS, RATE = 240, 40, 44100


def measure_runs(variant: str, runs: list[str]) -> None:
    """Print each run's time and result. The working directory holds the audio."""
    if variant == "patched":
        import msaf_skip  # noqa: F401
    else:  # The minimum that lets MSAF 0.1.80 run on current libraries
        scipy.inf, scipy.signal.gaussian = math.inf, scipy.signal.windows.gaussian
        matrix = librosa.segment.recurrence_matrix
        librosa.segment.recurrence_matrix = lambda x, k=None, **rest: matrix(
            x, k=k and int(k), **rest
        )
    import msaf

    results = {}
    for run in runs:
        algorithm, _, feature = run.partition(":")
        for audio in ("warm_up.mp3", "song.mp3"):
            Path(".features_msaf_tmp.json").unlink(missing_ok=True)
            start = time.process_time()
            result = msaf.process(audio, boundaries_id=algorithm, feature=feature or "pcp")
            results[run] = (
                time.process_time() - start,
                [list(map(float, array)) for array in result],
            )
    print(json.dumps(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("song", type=Path)
    parser.add_argument("runs", nargs="*", default=["sf", "foote:mfcc", "scluster"])
    parser.add_argument("--variant", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.variant:
        measure_runs(arguments.variant, arguments.runs)
        return
    samples, _ = librosa.load(arguments.song, sr=RATE)
    variants = {}
    with tempfile.TemporaryDirectory() as directory:
        for name, seconds in (("song.mp3", SECONDS), ("warm_up.mp3", WARM_UP_SECONDS)):
            soundfile.write(Path(directory, name), np.resize(samples, seconds * RATE), RATE)
        for variant in ("patched", "unpatched"):
            command = [sys.executable, Path(__file__).absolute(), "-", *arguments.runs]
            output = subprocess.check_output(
                [*command, "--variant", variant],
                cwd=directory,
                env=os.environ | {"MSAF_SKIP_HOOK": "0"},
            )
            variants[variant] = json.loads(output.splitlines()[-1])
    for run in arguments.runs:
        (patched_seconds, result), (unpatched_seconds, expected) = (
            results[run] for results in variants.values()
        )
        print(
            f"{run:12} unpatched {unpatched_seconds:5.1f} s, patched {patched_seconds:4.1f} s, "
            f"speed-up {unpatched_seconds / patched_seconds:.1f}, equal: {result == expected}"
        )


if __name__ == "__main__":
    main()
