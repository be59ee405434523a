"""The commands `train`, `build-weights` and `weak-label`."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from msaf_skip.cli.options import Device, Jobs, Overwrite, Profiles, Scheduler, Seed
from msaf_skip.errors import format_truncated_list

if TYPE_CHECKING:
    import pandas as pd

    from msaf_skip.datasets.layout import Track
    from msaf_skip.detectors.weights import Weights


Steps = Annotated[
    int | None, typer.Option(ge=1, description="Training steps, in place of the default.")
]
PaperSchedule = Annotated[
    bool,
    typer.Option("--paper-schedule", description="10,000 steps of 8 windows, as in the paper."),
]
Licence = Annotated[
    str | None, typer.Option(description="The licence that the weights' card states.")
]


def _print_validation(tracks: Sequence[Track], weights: Path, n_jobs: int) -> None:
    from msaf_skip.training.validation import validate

    narrow, wide, track_count = validate(tracks, weights.stem, weights, n_jobs=n_jobs)
    score = f"inner F {narrow:.3f} at 0.5 s and {wide:.3f} at 3 s, on {track_count} tracks"
    typer.echo(f"Wrote {weights}. Validation: {score if track_count else 'no tracks held out'}")


_MAX_LISTED_TRACKS = 5


def run_train_command(
    datasets: Annotated[list[Path], typer.Argument(description="Data sets in MSAF's layout.")],
    algorithm: Annotated[str, typer.Option("--algorithm", "-a", description="The detector's id.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", description="A .safetensors file, or a directory.")
    ],
    valid: Annotated[
        Path | None,
        typer.Option(description="The data set to score on. By default, held-out songs."),
    ] = None,
    valid_share: Annotated[
        float,
        typer.Option(ge=0, le=0.9, description="The fraction held out when there is no --valid."),
    ] = 0.1,
    start: Annotated[
        Path | None,
        typer.Option(description="Weights to fine-tune: a file, or a directory of them."),
    ] = None,
    fine_tune: Annotated[
        bool, typer.Option("--fine-tune", description="Fine-tune the shipped weights.")
    ] = False,
    level: Annotated[str, typer.Option(description="structural or extended.")] = "structural",
    profiles: Profiles = None,
    steps: Steps = None,
    paper_schedule: PaperSchedule = False,
    trained_on: Annotated[
        str | None, typer.Option(description="What the weights' card says of the data.")
    ] = None,
    licence: Licence = None,
    seed: Seed = 0,
    device: Device = "cpu",
    overwrite: Overwrite = False,
    jobs: Jobs = -1,
) -> None:
    """Train a detector on your data, and score it before and after. A stopped run resumes."""
    from msaf_skip.datasets.layout import list_tracks, parse_song_id
    from msaf_skip.detectors.registry import find_detector
    from msaf_skip.detectors.weights import SHIPPED, open_weights
    from msaf_skip.networks.devices import find_device
    from msaf_skip.training import validation
    from msaf_skip.training.train import load_initial_weights, train
    from msaf_skip.util.overwrite_guard import OverwriteGuard
    from msaf_skip.util.parallel import map_batch

    find_device(device)  # Before any song is read. Without torch, the import says what to install
    start = start or (SHIPPED if fine_tune else None)
    parent = load_initial_weights(algorithm, start)
    baseline = parent or open_weights(find_detector(algorithm))
    path = out if out.suffix == ".safetensors" else out / f"{algorithm}.safetensors"
    guard = OverwriteGuard(datasets, overwrite=overwrite, also_read=[parent.path] if parent else [])
    guard.check_writable(path)

    tracks = [track for dataset in datasets for track in list_tracks(dataset, profiles)]
    tracks = _select_trainable(tracks, algorithm)
    if valid:
        held_out = validation.select_scorable(list_tracks(valid), algorithm)
        validation.check_validation_set(valid, held_out, tracks, parent, jobs)
    else:
        seen = [parse_song_id(track.id) for track in validation.find_seen_tracks(parent, tracks)]
        tracks, held_out = validation.hold_out(tracks, valid_share, seen=seen, algorithm=algorithm)
        copies = validation.find_copies(held_out, tracks, jobs)
        held_out = [track for track in held_out if track not in copies]
        held_out = validation.select_scorable(held_out, algorithm)
    check_song = partial(validation.check_song, algorithm=algorithm)
    map_batch(check_song, held_out, title="Reading songs", n_jobs=jobs)
    score_weights = partial(validation.score_weights, held_out, level=level, n_jobs=jobs)
    before = score_weights(baseline.card.algorithm, baseline.path)

    with tempfile.TemporaryDirectory(prefix="msaf_skip-") as directory:
        trained = Path(directory, path.name)
        train(
            tracks,
            algorithm,
            trained,
            seed=seed,
            level=level,
            start=start,
            steps=steps,
            paper_schedule=paper_schedule,
            device=device,
            trained_on=trained_on,
            licence=licence,
            n_jobs=jobs,
        )
        guard.write_bytes(path, trained.read_bytes())
    typer.echo(f"Wrote {path}")
    if held_out:
        _print_comparison(held_out, before, score_weights(algorithm, path), baseline, bool(parent))
    else:
        typer.echo(
            "Validation: no annotated track that is new to the network was held out. "
            "To score every song, run msaf-skip table1 with --cross-validate."
        )


def _select_trainable(tracks: list[Track], algorithm: str) -> list[Track]:
    """Exclude and list the tracks that lack an input. If all do, `train` reports the cause."""
    from msaf_skip.training.inputs import list_missing_inputs

    by_missing_input = defaultdict(list)
    for track in tracks:
        by_missing_input[" or ".join(list_missing_inputs(track, algorithm))].append(track)
    if not (trainable := by_missing_input.pop("", [])):
        return tracks
    for missing_input, excluded in by_missing_input.items():
        names = format_truncated_list((track.id for track in excluded), _MAX_LISTED_TRACKS)
        typer.echo(f"Excluded, with no {missing_input}: {names}", err=True)
    return trainable


def _print_comparison(
    held_out: Sequence[Track],
    before: pd.DataFrame,
    after: pd.DataFrame,
    baseline: Weights,
    is_initial: bool,
) -> None:
    """Print each score before and after training, and the change with its bootstrap interval."""
    import pandas as pd

    from msaf_skip.evaluation.columns import SCORES
    from msaf_skip.evaluation.significance import MIN_SONGS, compute_bootstrap_interval
    from msaf_skip.training.validation import find_seen_tracks

    names = [name for name in SCORES if name in before or name in after]
    before, after = before.reindex(columns=names), after.reindex(columns=names)
    changes = after - before
    table = pd.DataFrame({"before": before.mean(), "after": after.mean(), "change": changes.mean()})
    for name, change in changes.items():
        if len(paired := change.dropna()) >= MIN_SONGS:
            interval = compute_bootstrap_interval(paired.to_numpy(), paired.index)
            table.loc[name, "95% interval"] = "{:+z.3f} to {:+z.3f}".format(*interval)
    kind = "starting" if is_initial else "shipped"
    typer.echo(
        f"Validation on {len(held_out)} tracks. `before` scores the {kind} {baseline.path.name}."
    )
    typer.echo(table.to_string(float_format="{:z.3f}".format, na_rep="-"))
    if seen := find_seen_tracks(baseline, held_out):
        typer.echo(
            f"(!) Those weights trained on {len(seen)} of the tracks, which inflates `before`."
        )
    if len(held_out) < MIN_SONGS:
        typer.echo(
            f"{len(held_out)} tracks are too few to judge a change. To score every song, run "
            f"msaf-skip table1 with --cross-validate{' --fine-tune' * is_initial}."
        )


def run_build_weights_command(
    midi: Annotated[
        Path, typer.Argument(description="A directory of <id>.mid and <id>.lab pairs.")
    ],
    out: Annotated[Path, typer.Option("--out", "-o", description="Gets the corpus, and weights/.")],
    soundfonts: Annotated[
        list[Path],
        typer.Option(
            "--soundfont",
            description="A General MIDI .sf2 or .sf3; repeat it. The first plays the test set.",
        ),
    ],
    billboard: Annotated[
        Path | None, typer.Option(description="McGill Billboard: salami_chords/ and chroma/.")
    ] = None,
    voices: Annotated[
        list[Path] | None,
        typer.Option(
            "--voice", description="A directory of one person's speech, to sing with; repeat it."
        ),
    ] = None,
    recordings: Annotated[
        Path | None,
        typer.Option(description="A directory of real instrumental music, to sing over."),
    ] = None,
    songs: Annotated[
        Path | None,
        typer.Option(description="A data set of real sung songs, with words/ and references/."),
    ] = None,
    forms: Annotated[
        Path | None, typer.Option(description="A data set whose forms the composed songs follow.")
    ] = None,
    held_out: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", description="MIDI songs never to train on, such as 'rwc*'."
        ),
    ] = None,
    composed: Annotated[int, typer.Option(ge=0, description="How many songs to compose.")] = 1200,
    steps: Steps = None,
    licence: Licence = None,
    seed: Seed = 0,
    device: Device = "cpu",
    overwrite: Overwrite = False,
    jobs: Jobs = -1,
) -> None:
    """Render a corpus from MIDI files and train every network on it. Needs fluidsynth."""
    from msaf_skip.datasets.layout import list_tracks
    from msaf_skip.networks.devices import find_device
    from msaf_skip.synthesis.compose import read_forms
    from msaf_skip.synthesis.corpus import build_corpus
    from msaf_skip.synthesis.sources import (
        list_chart_sources,
        list_composed_sources,
        list_midi_sources,
        list_recording_sources,
        list_song_sources,
    )
    from msaf_skip.training.methods import METHODS
    from msaf_skip.training.recipe import train_on_corpus
    from msaf_skip.util.overwrite_guard import OverwriteGuard

    find_device(device)
    guard = OverwriteGuard([midi], overwrite=overwrite)
    guard.check_writable(*(out / "weights" / f"{algorithm}.safetensors" for algorithm in METHODS))
    sources = list_midi_sources(midi, held_out or ())
    sources += list_composed_sources(composed, read_forms(forms) if forms else ())
    sources += list_recording_sources(recordings) if recordings else []
    sources += list_song_sources(songs) if songs else []
    sources += list_chart_sources(billboard) if billboard else []
    build_corpus(sources, out, soundfonts, voices or (), seed=seed, n_jobs=jobs)
    with tempfile.TemporaryDirectory(prefix="msaf_skip-") as directory:
        for trained in train_on_corpus(
            out,
            Path(directory),
            steps=steps,
            licence=licence,
            seed=seed,
            device=device,
            n_jobs=jobs,
        ):
            guard.write_bytes(path := out / "weights" / trained.name, trained.read_bytes())
            # Listed late, once the validation songs have their listeners.
            validation_tracks = list_tracks(out / "valid") if (out / "valid").exists() else []
            _print_validation(validation_tracks, path, jobs)


def run_weak_label_command(
    dataset: Annotated[
        Path, typer.Argument(description="A data set with skip profiles, or a catalogue.")
    ],
    weights: Annotated[
        Path | None,
        typer.Option(description="Weights of skipprofile-nn, instead of the shipped ones."),
    ] = None,
    profiles: Profiles = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
    jobs: Jobs = -1,
    scheduler: Scheduler = None,
) -> None:
    """Write the confident predictions of skipprofile-nn to DATASET/weak_labels/."""
    from msaf_skip.cluster import connect
    from msaf_skip.training.weak_labels import read_weak_labels, write_weak_labels

    with connect(scheduler):
        written = write_weak_labels(
            dataset, weights, jobs, profiles=profiles, device=device, overwrite=overwrite
        )
    boundaries = sum(len(read_weak_labels(path).boundaries) for path in written)
    typer.echo(f"Wrote {boundaries} boundaries of {len(written)} songs to {written[0].parent}")
