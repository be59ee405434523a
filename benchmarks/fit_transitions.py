"""Fit the weights of `msaf_skip.audio.transitions` on albums made from songs, and print them.

    python benchmarks/fit_transitions.py DIRECTORY [DIRECTORY ...]

The shipped weights were fitted on real instrumental tracks from the model card and about as many
rendered songs. Evaluate with track_splitting.py, on other recordings.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from track_splitting import (
    ALBUMS,
    attenuate_passage,
    count_samples,
    insert_break,
    load_songs,
    make_gap,
)

from msaf_skip.audio import transitions
from msaf_skip.audio.silence import detect_active_frames
from msaf_skip.audio.spectra import HOP, compute_powers
from msaf_skip.audio.transition_features import (
    STEP_FRAMES,
    TransitionFeatures,
    compute_transition_features,
)

Album = tuple[TransitionFeatures, np.ndarray]
Example = tuple[dict[str, float], bool]


def generate_albums(songs: list[np.ndarray], rng: np.random.Generator) -> Iterator[Album]:
    """Yield short albums, with the steps of their ends and transitions. Some songs have breaks."""
    songs = [song for song in songs if len(song) > count_samples(45)]
    for number, (edit, seconds) in enumerate([*ALBUMS.values(), ALBUMS["album, hard cuts"]]):
        # Neighbours by name are often by one artist, and so the hardest to tell apart.
        order = rng.permutation(len(songs)) if number % 2 else np.roll(range(len(songs)), number)
        for chosen in np.array_split(order, len(songs) // 6):
            tracks = []
            for index in chosen:
                song = edit(songs[index], rng) * np.float32(10 ** rng.uniform(-0.2, 0.2))
                inner_edit = rng.choice(
                    [insert_break, attenuate_passage, None], p=[0.15, 0.15, 0.7]
                )
                tracks.append(
                    np.append(
                        inner_edit(song, rng) if inner_edit else song, make_gap(rng, *seconds)
                    )
                )
            powers = compute_powers(tracks)
            active_frames = np.flatnonzero(detect_active_frames(powers))
            ends = (
                np.searchsorted(active_frames, np.cumsum([0, *map(len, tracks)]) / HOP)
                / STEP_FRAMES
            )
            yield compute_transition_features(powers, active_frames), ends


def list_local_examples(features: TransitionFeatures, ends: np.ndarray) -> Iterator[Example]:
    for step in np.flatnonzero(transitions.detect_candidate_steps(features)):
        if not 1.5 <= (distance := np.abs(step - ends).min()) <= 4:
            yield {name: values[step] for name, values in features.local.items()}, distance < 1.5


def list_piece_examples(
    features: TransitionFeatures, ends: np.ndarray, rng: np.random.Generator
) -> Iterator[Example]:
    """Score each proposed transition while none, some and all of the false ones remain."""
    proposed = np.array(transitions.propose_transitions(features), int)
    distances = np.abs(proposed[:, None] - ends).min(axis=1)
    for kept_fraction in (0, 0.3, 1):
        kept = proposed[(distances < 30) | (rng.random(len(proposed)) < kept_fraction)]
        for step, distance in zip(proposed, distances, strict=True):
            if not 6 <= distance <= 30:
                start, end = (
                    max([0, *kept[kept < step]]),
                    min([features.step_count, *kept[kept > step]]),
                )
                yield transitions.compute_piece_features(features, start, step, end), distance < 6


def fit_weights(weights: dict[str, float], rows: list[Example]) -> None:
    names = [name for name in weights if name != "bias"]
    table, is_transition = (
        [[inputs[name] for name in names] for inputs, _ in rows],
        [row[1] for row in rows],
    )
    model = LogisticRegression(alpha=1 / 3, solver="newton-cholesky").fit(table, is_transition)
    values = np.append(model.intercept_, model.coef_).round(2).tolist()
    weights.update(zip(["bias", *names], values, strict=True))
    print(weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directories", type=Path, nargs="+")
    rng = np.random.default_rng(0)
    albums = [
        album
        for directory in parser.parse_args().directories
        for album in generate_albums(load_songs(directory), rng)
    ]
    fit_weights(
        transitions.LOCAL_WEIGHTS, [row for album in albums for row in list_local_examples(*album)]
    )
    fit_weights(
        transitions.PIECE_WEIGHTS,
        [row for album in albums for row in list_piece_examples(*album, rng)],
    )


if __name__ == "__main__":
    main()
