"""Time Table 1's four MSAF rows against calling MSAF for each, and check that the numbers agree.

    python benchmarks/table1_speed.py DATASET

Both sides are warm and use one process. MSAF runs on a temporary copy of the data set and keeps
its feature cache from one algorithm to the next, which is its best case.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from msaf_skip.datasets.layout import list_tracks
from msaf_skip.evaluation.table1 import table1
from msaf_skip.plugin.host import load_msaf

ALGORITHMS = ["foote", "olda", "scluster", "sf"]


def run_msaf(dataset: Path) -> dict[tuple[str, str], np.ndarray]:
    """Segment and score with MSAF alone, and return the times by track and algorithm."""
    msaf = load_msaf()
    times = {}
    for algorithm in ALGORITHMS:
        for file_struct in msaf.io.get_dataset_files(str(dataset)):
            np.random.seed(123)  # noqa: NPY002, as msaf.process does for a file
            config = msaf.io.get_configuration("pcp", False, False, algorithm, None)
            config["hier"] = False
            estimate, _ = msaf.run.process_track(file_struct, algorithm, None, config)
            del config["features"]
            msaf.eval.process_track(file_struct, algorithm, None, config)
            times[Path(file_struct.audio_file).stem, algorithm] = estimate
    return times


def copy_dataset(source: Path, target: Path, limit: int | None = None) -> Path:
    tracks = [track for track in list_tracks(source) if track.audio and track.reference][:limit]
    for directory in ("audio", "references"):
        (target / directory).mkdir(parents=True)
    for track in tracks:
        shutil.copyfile(track.audio, target / "audio" / track.audio.name)
        shutil.copyfile(track.reference, target / "references" / track.reference.name)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    source = parser.parse_args().dataset
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        warm_up_dataset = copy_dataset(source, root / "first", limit=1)
        table1(warm_up_dataset, root / "warm-up", algorithms=ALGORITHMS, n_jobs=1)
        dataset = copy_dataset(source, root / "dataset")

        start = time.perf_counter()
        estimates = table1(dataset, root / "table", algorithms=ALGORITHMS, n_jobs=1).estimates
        middle = time.perf_counter()
        expected = run_msaf(dataset)
        end = time.perf_counter()

    mismatches = [
        f"{track} ({algorithm})"
        for (track, algorithm), times in expected.items()
        if not np.array_equal(times, estimates[track][algorithm].times)
    ]
    print(f"MSAF {end - middle:.1f} s, table1 {middle - start:.1f} s")
    print(f"{(end - middle) / (middle - start):.1f} times as fast")
    print(f"{len(expected) - len(mismatches)} of {len(expected)} estimates are identical")
    if mismatches:
        sys.exit(f"mismatches: {', '.join(mismatches)}")


if __name__ == "__main__":
    main()
