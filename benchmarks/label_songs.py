"""Prepare real songs for `build-weights --songs`, and model-label those that have no labels.

    python benchmarks/label_songs.py SONGS OUT

SONGS has audio/, index.csv (`id`, `split`), and words/<id>.csv and sections/<id>.lab for the
splits "train" and "valid". OUT becomes a data set of the splits "train" and "unlabelled":

- Voice activity of the unlabelled songs comes from a linear probe on the last encoder layer of
  openai/whisper-tiny (MIT), fitted to the word timings of "train". It needs `transformers`.
- Their sections come from `structure-nn`. A section with little voice gets no sung label.
- Boundaries from lyrics are vocal onsets, so each moves to the nearest tracked downbeat. They
  miss changes inside instrumental passages, which `structure-nn` adds.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage, signal
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import msaf_skip
from msaf_skip import Segmentation
from msaf_skip.annotations.jams_files import write_reference
from msaf_skip.audio.decode import SAMPLE_RATE, load_samples
from msaf_skip.segmentation import SUNG
from msaf_skip.synthesis.corpus import format_word_timings
from msaf_skip.util.cache import get_cache_directory, load_or_compute
from msaf_skip.util.files import hash_file, write_text
from msaf_skip.util.types import Array

TEACHER = "openai/whisper-tiny"
TEACHER_SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 30 * TEACHER_SAMPLE_RATE
FRAME_RATE = 10  # Of the pooled embeddings; the encoder's is 50
MAX_SNAP_SECONDS = 2.0
MIN_ADDED_GAP_SECONDS = 6.0
MIN_VOICED_FRACTION = 0.25
MIN_CONFIDENCE = 0.6


def compute_embeddings(audio: Path) -> Array:
    """Return the teacher's last encoder layer at `FRAME_RATE`."""
    import torch
    from transformers import WhisperFeatureExtractor, WhisperModel

    encoder = WhisperModel.from_pretrained(TEACHER).encoder.eval()
    samples = signal.resample_poly(load_samples(audio), TEACHER_SAMPLE_RATE, SAMPLE_RATE)
    windows = np.split(samples, range(WINDOW_SAMPLES, len(samples), WINDOW_SAMPLES))
    mel = WhisperFeatureExtractor()(windows, sampling_rate=TEACHER_SAMPLE_RATE, return_tensors="pt")
    with torch.inference_mode():
        states = encoder(mel.input_features).last_hidden_state.numpy()
    pooled = states.reshape(-1, 50 // FRAME_RATE, states.shape[-1]).mean(axis=1)
    return pooled[: len(samples) * FRAME_RATE // TEACHER_SAMPLE_RATE]


def load_embeddings(audio: Path) -> Array:
    directory = get_cache_directory() / "teacher"
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{hash_file(audio)}.npy"
    return load_or_compute(path, lambda: compute_embeddings(audio), np.load, np.save)


def read_voice_activity(words: Path, frame_count: int) -> Array:
    intervals = pd.read_csv(words).to_numpy()
    times = (np.arange(frame_count)[:, None] + 0.5) / FRAME_RATE
    is_voiced = ((times >= intervals[:, 0]) & (times < intervals[:, 1])).any(axis=1)
    return ndimage.binary_closing(is_voiced, np.ones(4))


def align_reference(reference: Segmentation, estimate: Segmentation) -> Segmentation:
    """Move boundaries to downbeats, and add the estimate's inside sections that are not sung."""
    times = reference.times.copy()
    if len(downbeats := estimate.downbeats):
        nearest = downbeats[np.abs(times[1:-1, None] - downbeats).argmin(axis=1)]
        times[1:-1] = np.where(abs(nearest - times[1:-1]) < MAX_SNAP_SECONDS, nearest, times[1:-1])
    times[-1] = estimate.duration
    added = [
        time
        for time in estimate.times[1:-1]
        if np.abs(times - time).min() > MIN_ADDED_GAP_SECONDS
        and reference.labels[np.searchsorted(times, time) - 1] not in SUNG
    ]
    merged = np.unique([*times, *added])
    parents = np.searchsorted(times, merged[:-1], side="right") - 1
    return Segmentation(merged, [reference.labels[parent] for parent in parents])


def correct_labels(estimate: Segmentation, is_voiced: Array) -> Segmentation:
    """Label unvoiced sections by position. Voiced ones keep only a confident sung label."""
    frames = np.rint(estimate.intervals * FRAME_RATE).astype(int).clip(max=len(is_voiced) - 1)
    is_sung = [is_voiced[start : end + 1].mean() >= MIN_VOICED_FRACTION for start, end in frames]
    labels = []
    for index, label in enumerate(estimate.labels):
        if is_sung[index]:
            is_confident = label in SUNG and estimate.label_confidences[index] >= MIN_CONFIDENCE
            labels.append(label if is_confident else "unknown")
        elif not any(is_sung[:index]):
            labels.append("intro")
        else:
            labels.append("instrumental" if any(is_sung[index:]) else "outro")
    return Segmentation(estimate.times, labels, estimate.letters)


def format_intervals(is_voiced: Array) -> str:
    edges = np.flatnonzero(np.diff(is_voiced, prepend=False, append=False)) / FRAME_RATE
    return format_word_timings(edges.reshape(-1, 2).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("songs", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    songs, out = arguments.songs, arguments.out
    ids = pd.read_csv(songs / "index.csv").groupby("split")["id"].agg(list)
    audio_files = {path.stem: path for path in (songs / "audio").iterdir()}

    def load_labelled_frames(song_id: str) -> tuple[Array, Array]:
        embeddings = load_embeddings(audio_files[song_id])
        return embeddings, read_voice_activity(songs / "words" / f"{song_id}.csv", len(embeddings))

    def predict_voice(embeddings: Array) -> Array:
        return ndimage.uniform_filter1d(probe.predict_proba(embeddings)[:, 1], 5)

    probe = make_pipeline(StandardScaler(), LogisticRegression(alpha=100, max_iter=500))
    probe.fit(*map(np.concatenate, zip(*map(load_labelled_frames, ids["train"]), strict=True)))
    (out / "audio").mkdir(parents=True, exist_ok=True)
    for song_id in ids["train"] + ids["unlabelled"]:
        audio = audio_files[song_id]
        shutil.copyfile(audio, out / "audio" / audio.name)
        estimate = msaf_skip.segment(audio)
        if song_id in ids["train"]:
            words = (songs / "words" / f"{song_id}.csv").read_text()
            reference = msaf_skip.load(songs / "sections" / f"{song_id}.lab")
            sections = align_reference(reference, estimate)
        else:
            is_voiced = predict_voice(load_embeddings(audio)) > 0.5
            words, sections = format_intervals(is_voiced), correct_labels(estimate, is_voiced)
        write_text(out / "words" / f"{song_id}.csv", words)
        reference_path = out / "references" / f"{song_id}.jams"
        write_reference(reference_path, {"structural": sections}, data_source="model-labelled")
    scores = [
        roc_auc_score(is_voiced, predict_voice(embeddings))
        for embeddings, is_voiced in map(load_labelled_frames, ids["valid"])
    ]
    print(f"The teacher's voice AUC on {len(scores)} real validation songs: {np.mean(scores):.3f}")


if __name__ == "__main__":
    main()
