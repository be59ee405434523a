"""Run `structure-nn` on McGill Billboard's chroma, and score it if the annotations are at hand.

    python benchmarks/billboard.py BILLBOARD/chroma --out DIR --split test

Writes DIR/<id>.lab for each <id>.npz. The scores need ``sections/<id>.tsv`` beside the chroma
directory (start, end, letter, function), and `--split` needs ``splits.csv`` there.
"""

import argparse
from functools import partial
from pathlib import Path

import mir_eval
import numpy as np

from msaf_skip import Segmentation
from msaf_skip.audio.spectra import read_chroma
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.run import detect
from msaf_skip.detectors.song import Song
from msaf_skip.metrics import WINDOWS, compute_inner_f
from msaf_skip.synthesis.sources import SPLITS, read_splits
from msaf_skip.util.parallel import map_batch

METRICS = ("inner F, 0.5 s", "inner F, 3 s", "labels", "letters, pairwise F")
# Korzeniowski and Vogl (2025) score three classes; all that is not named here is "other".
CLASSES = {"verse": 1, "chorus": 2, "refrain": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chroma", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", choices=SPLITS)
    parser.add_argument("--weights", type=Path)
    arguments = parser.parse_args()
    files = sorted(arguments.chroma.glob("*.npz"))
    if arguments.split:
        splits = read_splits(arguments.chroma.parent)
        files = [file for file in files if splits.get(("", file.stem)) == arguments.split]
    if not files:
        parser.error(f"{arguments.chroma}: no <id>.npz files to run on")
    run = partial(segment_file, arguments.out, DetectorOptions(weights=arguments.weights))
    scores = [row for row in map_batch(run, files, title="Billboard") if row]
    print(f"Wrote {len(files)} files to {arguments.out}; {len(scores)} have annotations (real).")
    for name, column in zip(METRICS, np.transpose(scores), strict=False):
        print(f"{name:20} {column.mean():.3f} ± {column.std() / np.sqrt(len(column)):.3f}")


def segment_file(out: Path, options: DetectorOptions, file: Path) -> list[float]:
    estimate = detect(Song.from_spectra(read_chroma(file)), "structure-nn", options)
    estimate.save(out / f"{file.stem}.lab")
    annotation = file.parents[1] / "sections" / f"{file.stem}.tsv"
    return score_estimate(read_sections(annotation), estimate) if annotation.exists() else []


def read_sections(path: Path) -> Segmentation:
    rows = [line.split("\t") for line in path.read_text().splitlines() if line[:1].isdigit()]
    times = np.array([0, *(float(row[1]) for row in rows)])
    return Segmentation(times, [row[3] for row in rows], [row[2].rstrip("'") for row in rows])


def score_estimate(reference: Segmentation, estimate: Segmentation) -> list[float]:
    times = np.arange(0, min(reference.duration, estimate.duration), 0.1)
    classes, letters = [], []
    for sections in (reference, estimate):
        indices = np.searchsorted(sections.times[1:-1], times, side="right")
        classes.append(np.array([CLASSES.get(label, 0) for label in sections.labels])[indices])
        names = np.array(sections.letters)[indices[::5]]
        letters.append(names[:, None] == names)
    both = (letters[0] & letters[1]).sum()
    return [
        *(compute_inner_f(reference.times, estimate.times, window) for window in WINDOWS),
        np.mean(classes[0] == classes[1]),
        mir_eval.util.f_measure(both / letters[1].sum(), both / letters[0].sum()),
    ]


if __name__ == "__main__":
    main()
