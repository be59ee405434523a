"""`structure-nn`'s beat and downbeat F, its timing error, and how often it exports one exact tempo.

    python benchmarks/beat_tracking.py AUDIO_DIRECTORY BEATS_DIRECTORY [--hint] [--inexact 'fof_*']

Each ``<id>.txt`` in the second directory has a time and a position in the bar on each line. The
F-measure is mir_eval's, at 70 ms and without the first 5 s. A song counts as having one exact tempo
if its Rekordbox grid has one entry, its MIDI file has one tempo after the lead-in bar, and that
tempo is within 0.03 bpm of the reference's, or of half or twice that.
"""

import argparse
import io
import logging
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import mido
import mir_eval
import numpy as np

from msaf_skip import Segmentation, segment
from msaf_skip.annotations.beat_files import read_beats
from msaf_skip.util.parallel import map_batch
from msaf_skip.util.types import Array

BPM_TOLERANCE = 0.03


class BeatScores(NamedTuple):
    beat_f: float
    downbeat_f: float
    has_exact_tempo: bool
    errors: Array
    """The error in seconds of each matched beat."""


def has_one_exact_tempo(result: Segmentation, reference_bpm: float) -> bool:
    logging.getLogger("msaf_skip").setLevel(logging.ERROR)  # Rekordbox's limits do not matter here
    entries = ElementTree.fromstring(result.to_text("rekordbox")).findall(".//TEMPO")
    result.save(stream := io.BytesIO(), "midi")
    messages = mido.MidiFile(file=io.BytesIO(stream.getvalue()))
    midi_bpms = [60e6 / message.tempo for message in messages if message.type == "set_tempo"]
    if len(entries) != 1 or len(midi_bpms) > 2:
        return False
    bpms = [float(entries[0].attrib["Bpm"]), midi_bpms[-1]]
    errors = np.abs(np.subtract.outer(bpms, reference_bpm * np.array([0.5, 1, 2])))
    return bool(errors.min(axis=1).max() <= BPM_TOLERANCE)


def score_file(directory: Path, weights: Path | None, use_hint: bool, audio: Path) -> BeatScores:
    reference = read_beats(directory / f"{audio.stem}.txt")
    assert reference.beats is not None and reference.downbeats is not None
    bpm = Segmentation.from_boundaries([], reference.beats[-1], beats=reference.beats).bpm or 0
    result = segment(audio, weights=weights, bpm=round(bpm, -1) if use_hint else None)
    reference_beats, beats, reference_downbeats, downbeats = map(
        mir_eval.beat.trim_beats,
        (reference.beats, result.beats, reference.downbeats, result.downbeats),
    )
    matches = mir_eval.util.match_events(reference_beats, beats, 0.07)
    return BeatScores(
        mir_eval.beat.f_measure(reference_beats, beats),
        mir_eval.beat.f_measure(reference_downbeats, downbeats),
        has_one_exact_tempo(result, bpm),
        np.array([beats[j] - reference_beats[i] for i, j in matches]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio", type=Path)
    parser.add_argument("beats", type=Path)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--hint", action="store_true", help="pass bpm= to the nearest 10")
    parser.add_argument("--inexact", nargs="*", default=[], help="ids excluded from the error")
    parser.add_argument("--jobs", "-j", type=int, default=-1)
    arguments = parser.parse_args()
    annotated_ids = {file.stem for file in arguments.beats.glob("*.txt")}
    files = [file for file in sorted(arguments.audio.iterdir()) if file.stem in annotated_ids]
    score = partial(score_file, arguments.beats, arguments.weights, arguments.hint)
    rows = map_batch(score, files, title="Beats", n_jobs=arguments.jobs)
    errors = []
    for file, row in zip(files, rows, strict=True):
        print(f"{file.stem:48} {row.beat_f:.3f} {row.downbeat_f:.3f} {row.has_exact_tempo}")
        if not any(fnmatch(file.stem, pattern) for pattern in arguments.inexact):
            errors += row.errors.tolist()
    beat_f, downbeat_f = np.mean([(row.beat_f, row.downbeat_f) for row in rows], axis=0)
    print(f"{len(files)} tracks: beat F {beat_f:.3f}, downbeat F {downbeat_f:.3f}")
    print(f"One exact tempo: {sum(row.has_exact_tempo for row in rows)} of {len(rows)}")
    print(f"Median error of matched beats: {1000 * np.median(np.abs(errors)):.1f} ms")


if __name__ == "__main__":
    main()
