"""Training any detector on any data set."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msaf_skip.datasets.layout import Track, list_tracks, parse_song_id
from msaf_skip.datasets.leakage import fingerprint_tracks
from msaf_skip.detectors.migration import get_stage_name
from msaf_skip.detectors.registry import find_detector
from msaf_skip.detectors.weights import (
    ModelCard,
    Weights,
    is_weights_file,
    open_weights,
    save_weights,
)
from msaf_skip.errors import MsafSkipError
from msaf_skip.training.examples import StoredExamples
from msaf_skip.training.inputs import hash_inputs, prepare_examples
from msaf_skip.training.methods import Stage, TrainingMethod, find_method, hash_training_code
from msaf_skip.training.weak_labels import get_weak_label_path, read_weak_labels
from msaf_skip.util.cache import (
    get_cache_directory,
    get_cache_path,
)
from msaf_skip.util.files import PathLike, is_file
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.parallel import map_batch

if TYPE_CHECKING:
    import torch

UNSTATED_LICENCE = "that of the training data"


@dataclass(frozen=True)
class _StageJob:
    """All that a worker process needs to train one stage."""

    algorithm: str
    parent: Weights | None
    stage: Stage
    example_paths: list[Path]
    seed: int
    stage_index: int
    device: str


def train(
    tracks: PathLike | Sequence[Track],
    algorithm: str,
    out_path: PathLike,
    *,
    seed: int = 0,
    level: str = "structural",
    start: PathLike | None = None,
    steps: int | None = None,
    paper_schedule: bool = False,
    device: str = "cpu",
    trained_on: str | None = None,
    licence: str | None = None,
    n_jobs: int = -1,
) -> ModelCard:
    """Train a detector and write its weights. A killed run resumes. Needs the `train` extra.

    Parameters
    ----------
    tracks : path, or sequence of Track
        A data set's directory, or a list of tracks. Each needs the detector's training inputs.
    algorithm : str
        The detector's id.
    out_path : path
        The .safetensors file to write. It may replace earlier weights, other than `start`.
    seed : int
        The seed of the initialization, the sampling and the augmentation.
    level : str
        The references' level to learn: "structural" or "extended".
    start : path, optional
        Weights to fine-tune, with fewer steps and a lower learning rate. `audio-nn-finetune` and
        `structure-skip-nn` start from another network, by default the shipped one.
    steps : int, optional
        The number of steps for each stage of the network, in place of the default.
    paper_schedule : bool
        Train one of the paper's networks with the paper's schedule.
    device : str
        A torch device, such as "cpu" or "cuda".
    trained_on, licence : str, optional
        Text for the model card, which also keeps the licence of the starting weights.
    n_jobs : int
        Processes that read the songs and train independent stages; -1 uses every core.

    Returns
    -------
    ModelCard
        How the weights were made, as their file records it.

    Examples
    --------
    >>> msaf_skip.train("dataset", "structure-nn", "mine.safetensors")  # doctest: +SKIP
    >>> msaf_skip.segment("song.mp3", weights="mine.safetensors")  # doctest: +SKIP
    """
    from msaf_skip.networks.devices import find_device
    from msaf_skip.training.loop import initialize_network

    method = find_method(algorithm)
    find_device(device)
    is_fine_tuning = bool(start and not method.starts_from)
    stages = _select_stages(method, steps, paper_schedule, is_fine_tuning)
    parent = load_initial_weights(algorithm, start)
    songs = list_tracks(tracks) if isinstance(tracks, str | os.PathLike) else list(tracks)
    if not songs:
        raise MsafSkipError(f"{out_path}: there are no tracks to train {algorithm} on")
    _check_output_path(Path(out_path), parent)
    map_songs = partial(map_batch, title="Reading songs", n_jobs=n_jobs)
    hashes = map_songs(partial(hash_inputs, algorithm, level), songs)

    network = initialize_network(find_detector(algorithm), parent, seed)
    settings: dict[str, Any] = {"seed": seed, "level": level, "start": parent and parent.sha256}
    # A stage without examples is left out of the file, and the shipped one is used in its place.
    untrained = set(dict(network.named_children())) - (parent.stages if parent else set())
    for follows, group in groupby(stages, lambda stage: stage.follows):
        independent_stages = list(group)
        with tempfile.TemporaryDirectory(prefix="msaf_skip-") as directory:
            earlier_weights = Path(directory, "earlier.safetensors") if follows else None
            if earlier_weights:
                save_weights(earlier_weights, network, ModelCard(algorithm, "", "", []), untrained)
            prepare = partial(prepare_examples, independent_stages, level, earlier_weights)
            paths_by_song = map_songs(prepare, list(zip(songs, hashes, strict=True)))
        jobs = [
            _StageJob(algorithm, parent, stage, paths, seed, stages.index(stage), device)
            for stage, column in zip(
                independent_stages, zip(*paths_by_song, strict=True), strict=True
            )
            if (paths := _oversample_real_voices(column, songs, stage.real_voice_fraction))
        ]
        states = map_batch(_fit_stage, jobs, title=f"Training {algorithm}", n_jobs=n_jobs)
        for job, state in zip(jobs, states, strict=True):
            tuned = job.stage.tuned
            network.get_submodule(tuned).load_state_dict(state)
            untrained = untrained - {get_stage_name(tuned)} if tuned else set()
            settings[tuned or "network"] = asdict(job.stage.schedule)

    card = ModelCard(
        algorithm,
        trained_on or _describe_training_data(songs, parent),
        _combine_licences(licence, parent),
        _collect_song_ids(songs, method, parent),
        settings | {"tracks": len(songs)},
        collect_fingerprints(songs, parent, n_jobs),
    )
    save_weights(out_path, network, card, untrained)
    return card


def load_initial_weights(algorithm: str, start: PathLike | None) -> Weights | None:
    """Return the weights that training `algorithm` starts from, or None if it is from scratch."""
    starts_from = find_method(algorithm).starts_from
    if not (start or starts_from):
        return None
    return open_weights(find_detector(starts_from or algorithm), start)


def _check_output_path(path: Path, parent: Weights | None) -> None:
    """Raise if `path` is the initial weights, or an existing file that does not hold weights."""
    OverwriteGuard([], also_read=[parent.path] if parent else []).check_not_input(path)
    is_other_file = is_file(path) and path.stat().st_size and path.suffix != ".safetensors"
    if is_other_file and not is_weights_file(path):
        raise MsafSkipError(
            f"out_path={path} exists and is not a weights file; choose another path"
        )


def _select_stages(
    method: TrainingMethod, steps: int | None, paper_schedule: bool, is_fine_tuning: bool
) -> list[Stage]:
    if steps is not None and steps < 1:
        raise MsafSkipError(f"steps={steps} must be at least 1")
    stages = []
    for stage in [method.paper_stage] if paper_schedule and method.paper_stage else method.stages:
        schedule = stage.schedule
        if is_fine_tuning and not schedule.plain:  # The full schedule would cause forgetting
            rate = schedule.learning_rate / 5
            schedule = replace(schedule, steps=schedule.steps // 10, learning_rate=rate)
        stages.append(replace(stage, schedule=replace(schedule, steps=steps or schedule.steps)))
    return stages


def _oversample_real_voices(
    paths: Sequence[Path | None], tracks: Sequence[Track], fraction: float
) -> list[Path]:
    """Return the examples, repeating those with word timings until they are about `fraction`."""
    examples = [path for path in paths if path]
    real = [path for path, track in zip(paths, tracks, strict=True) if path and track.words]
    target_count = (len(examples) - len(real)) * fraction / (1 - fraction)
    return examples + real * (round(target_count / max(len(real), 1)) - 1)


def _fit_stage(job: _StageJob) -> dict[str, torch.Tensor]:
    """Train one stage from its initial weights, and return its state on the CPU."""
    from msaf_skip.training.loop import fit_network, initialize_network

    stage = job.stage
    network = initialize_network(find_detector(job.algorithm), job.parent, job.seed).to(job.device)
    tuned = network.requires_grad_(False).get_submodule(stage.tuned).requires_grad_(True)
    cache_key = (
        (job.algorithm, job.parent and job.parent.sha256, job.seed, asdict(stage)),
        [path.name for path in job.example_paths],
    )
    fit_network(
        network,
        partial(
            stage.module.compute_batch_loss,
            network,
            StoredExamples(job.example_paths),
            stage.schedule,
        ),
        stage.schedule,
        seed=job.seed + (job.stage_index << 32),  # Or the members would see the same batches
        title=f"{job.algorithm} {stage.tuned}".strip(),
        checkpoint=get_cache_path(
            get_cache_directory() / "checkpoints", [hash_training_code(), cache_key], ".pt"
        ),
    )
    return tuned.cpu().state_dict()


def _describe_training_data(tracks: Sequence[Track], parent: Weights | None) -> str:
    datasets = ", ".join(sorted({track.root.resolve().name for track in tracks}))
    earlier = f", after: {parent.card.trained_on}" if parent else ""
    return f"{len(tracks)} tracks of {datasets}{earlier}"


def _combine_licences(stated: str | None, parent: Weights | None) -> str:
    inherited = parent.card.licence if parent else UNSTATED_LICENCE
    if stated and parent and stated != inherited:
        return f"{stated}; made from weights under {inherited}"
    return stated or inherited


def _collect_song_ids(
    tracks: Sequence[Track], method: TrainingMethod, parent: Weights | None
) -> list[str]:
    ids = {parse_song_id(track.id) for track in tracks}
    ids.update(parent.card.song_ids if parent else ())
    if "weak_labels" in method.inputs:
        ids.update(*(read_weak_labels(get_weak_label_path(track)).song_ids for track in tracks))
    return sorted(ids)


def collect_fingerprints(tracks: Sequence[Track], parent: Weights | None, n_jobs: int) -> list[str]:
    """Return the audio fingerprints of `tracks` and of the songs that `parent` trained on."""
    fingerprints = fingerprint_tracks(tracks, get_cache_directory() / "fingerprints", n_jobs)
    inherited = parent.card.audio_fingerprints if parent else ()
    return sorted({*filter(None, fingerprints), *inherited})
