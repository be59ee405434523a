"""Time five rows of saved estimates against a plain loop over mir_eval, and compare the numbers.

    python benchmarks/saved_rows_speed.py DATASET [--every 10]

DATASET needs only references, such as imported SALAMI. The estimates are simulated: each is a
reference with boundaries moved or dropped and labels changed. The loop goes row by row in one
process, reads the files with jams and mir_eval, and calls only the functions behind the flat
scores, at each level. `table1` starts its own workers, and also computes MSAF's columns, the
intervals and the comparisons, and writes its files.
"""

import argparse
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jams
import mir_eval
import numpy as np
import pandas as pd

from msaf_skip import table1
from msaf_skip.annotations.reader import read_levels

ROW_COUNT = 5
KEYS = ["track_id", "level", "algorithm"]


def simulate_row(references: list[Path], directory: Path, seed: int) -> Path:
    directory.mkdir()
    rng = np.random.default_rng(seed)
    for path in references:
        reference = read_levels(path)["structural"]
        jittered = reference.times[1:-1] + rng.normal(0, 0.3 * (1 + seed), len(reference.times) - 2)
        boundaries = jittered[
            (rng.random(len(jittered)) < 0.8) & (jittered > 1) & (jittered < reference.duration - 1)
        ]
        times = np.unique([0, *boundaries.round(1), reference.duration])
        indices = np.searchsorted(reference.times, (times[:-1] + times[1:]) / 2) - 1
        labels = [reference.labels[index] if rng.random() < 0.7 else "verse" for index in indices]
        rows = zip(times[:-1], times[1:], labels, strict=True)
        (directory / f"{path.stem}.lab").write_text(
            "".join(f"{start}\t{end}\t{label}\n" for start, end, label in rows)
        )
    return directory


def compute_flat_scores(reference, reference_labels, estimate, estimate_labels) -> dict[str, float]:
    scores = {
        name + suffix: mir_eval.segment.detection(reference, estimate, window, trim=trim)[2]
        for name, window in (("HR.5F", 0.5), ("HR3F", 3))
        for suffix, trim in (("", True), ("_untrimmed", False))
    }
    reference, reference_labels = mir_eval.util.adjust_intervals(
        reference, list(reference_labels), 0.0
    )
    estimate, estimate_labels = mir_eval.util.adjust_intervals(
        estimate, list(estimate_labels), 0.0, reference.max()
    )
    arguments = reference, reference_labels, estimate, estimate_labels
    return scores | {
        "pairwise_F": mir_eval.segment.pairwise(*arguments)[2],
        "V_measure": mir_eval.segment.vmeasure(*arguments)[2],
        "NCE_F": mir_eval.segment.nce(*arguments)[2],
    }


def score_with_mir_eval(references: list[Path], rows: dict[str, Path]) -> pd.DataFrame:
    records = []
    for name, directory in rows.items():
        for path in references:
            estimate = mir_eval.io.load_labeled_intervals(str(directory / f"{path.stem}.lab"), "\t")
            for annotation in jams.load(str(path), validate=False).annotations:
                if getattr(annotation.sandbox, "annotator_index", None) == 0:
                    keys = {"track_id": path.stem, "level": annotation.sandbox.level}
                    scores = compute_flat_scores(*annotation.to_interval_values(), *estimate)
                    records.append({**keys, "algorithm": name, **scores})
    return pd.DataFrame(records).set_index(KEYS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path, help="from msaf-skip import")
    parser.add_argument("--every", type=int, default=1, help="take every n-th song")
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        (directory := root / "dataset" / "references").mkdir(parents=True)
        sources = sorted(arguments.dataset.glob("references/*.jams"))[:: arguments.every]
        references = [Path(shutil.copy(path, directory)) for path in sources]
        rows = {f"row{n}": simulate_row(references, root / f"row{n}", n) for n in range(ROW_COUNT)}

        start = time.perf_counter(), time.process_time()
        table = table1(
            directory.parent, root / "out", estimates=rows, human=False, n_jobs=arguments.jobs
        )
        middle = time.perf_counter(), time.process_time()
        expected = score_with_mir_eval(references, rows)
        end = time.perf_counter(), time.process_time()

    (table_wall, table_cpu), (loop_wall, loop_cpu) = np.diff([start, middle, end], axis=0)
    print(f"{len(references)} songs, {ROW_COUNT} rows")
    print(f"plain loop {loop_wall:.1f} s, table1 {table_wall:.1f} s")
    print(f"CPU time of this process alone: plain loop {loop_cpu:.1f} s, table1 {table_cpu:.1f} s")
    print(f"{loop_wall / table_wall:.2f} times as fast")
    differences = (table.per_track.set_index(KEYS)[expected.columns] - expected).abs()
    mismatch_count = int((~(differences < 1e-9)).any(axis=1).sum())
    print(f"{len(differences) - mismatch_count} of {len(differences)} rows have identical scores")
    if mismatch_count:
        sys.exit(f"largest differences:\n{differences.max().to_string()}")


if __name__ == "__main__":
    main()
