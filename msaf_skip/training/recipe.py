"""The order in which the networks are made from one another."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from msaf_skip.datasets.layout import Track, list_tracks
from msaf_skip.datasets.leakage import check_roles_disjoint
from msaf_skip.datasets.simulated import simulate_dataset
from msaf_skip.skips.simulate import MEASURED_HEIGHT, STRONG_HEIGHT, Settings
from msaf_skip.training.train import train
from msaf_skip.training.weak_labels import write_weak_labels

_SP20K_STREAMS = (1e5, 1e7)  # The paper keeps songs with at least 100,000 streams
_WEAK = "Rendered songs, model-labelled from simulated skips"
_PAPER_CARDS = {
    "skipprofile-nn": "Simulated skips of an annotated set of rendered songs",
    "audio-nn-salami": "An annotated set of rendered songs, in place of SALAMI",
    "audio-nn-skip-profiles": f"{_WEAK}, in place of SP20k",
    "audio-nn-finetune": f"{_WEAK}, then an annotated set",
}
# The corpus's data sets that only `structure-nn` trains on, and how its card describes each.
_STRUCTURE_SETS = {
    "songs": "real sung songs",
    "clips": "excerpts of these",
    "chroma-train": "the chroma of real McGill Billboard songs",
    "unstructured": "audio without sections",
}


def train_paper_networks(
    annotated: Sequence[Track],
    listened: Path,
    labeller_tracks: Sequence[Track],
    out: Path,
    *,
    trained_on: Mapping[str, str] | None = None,
    n_jobs: int = -1,
    **settings: Any,
) -> Iterator[Path]:
    """Train the paper's four networks into the directory `out`, yielding each file when it is done.

    `annotated` has SALAMI's role and the data set `listened` SP20k's: its references are never
    read. `skipprofile-nn` learns from `labeller_tracks`. `settings` go to `train`.
    """
    check_roles_disjoint(
        {"listened": list_tracks(listened), "annotated": [*annotated, *labeller_tracks]}
    )

    def train_network(algorithm: str, tracks: Sequence[Track], start: Path | None = None) -> Path:
        path = out / f"{algorithm}.safetensors"
        card = (trained_on or {}).get(algorithm)
        train(tracks, algorithm, path, start=start, trained_on=card, n_jobs=n_jobs, **settings)
        return path

    yield (labeller := train_network("skipprofile-nn", labeller_tracks))
    write_weak_labels(listened, labeller, n_jobs)
    weakly_labelled = [
        track for track in list_tracks(listened) if track.audio and track.skip_profile
    ]
    yield (parent := train_network("audio-nn-skip-profiles", weakly_labelled))
    yield train_network("audio-nn-finetune", annotated, parent)
    yield train_network("audio-nn-salami", annotated)


def train_on_corpus(
    corpus: Path, out: Path, *, seed: int = 0, n_jobs: int = -1, **settings: Any
) -> Iterator[Path]:
    """Give a rendered corpus simulated listeners, and train every network on it."""
    # Half of the songs get the measured surge height, on which the calibration depends.
    mixture = [Settings(height=MEASURED_HEIGHT), Settings(height=STRONG_HEIGHT)]
    simulate_dataset(corpus / "annotated", seed, settings=mixture, n_jobs=n_jobs)
    for role in ("listened", "valid", "test"):
        if (corpus / role).exists():
            simulate_dataset(
                corpus / role, seed, settings=Settings(streams=_SP20K_STREAMS), n_jobs=n_jobs
            )
    yield from train_structure_networks(corpus, out, seed=seed, n_jobs=n_jobs, **settings)
    annotated = list_tracks(corpus / "annotated")
    cards = {name: f"Not the authors' weights. {text}" for name, text in _PAPER_CARDS.items()}
    yield from train_paper_networks(
        annotated,
        corpus / "listened",
        annotated,
        out,
        trained_on=cards,
        seed=seed,
        n_jobs=n_jobs,
        **settings,
    )


def train_structure_networks(corpus: Path, out: Path, **settings: Any) -> Iterator[Path]:
    """Train `structure-nn` and `structure-skip-nn`, which may read every training reference."""
    rendered = list_tracks(corpus / "annotated") + list_tracks(corpus / "listened")
    extra = {
        name: list_tracks(corpus / name) for name in _STRUCTURE_SETS if (corpus / name).exists()
    }
    tracks = rendered + list(chain(*extra.values()))
    description = ", ".join(["Rendered songs", *(_STRUCTURE_SETS[name] for name in extra)])
    audio, fused = out / "structure-nn.safetensors", out / "structure-skip-nn.safetensors"
    description = f"Not the authors' weights. {description}"
    train(tracks, "structure-nn", audio, trained_on=description, **settings)
    yield audio
    description += "; simulated skips"
    train(rendered, "structure-skip-nn", fused, start=audio, trained_on=description, **settings)
    yield fused
