"""`msaf-skip behavior` and `msaf-skip simulate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from msaf_skip.cli.logs import Logs, Memory, with_log_options
from msaf_skip.cli.options import (
    Jobs,
    Overwrite,
    Scheduler,
    Seed,
    Threads,
    translate_parameters,
)


@with_log_options
def run_behavior_command(
    events: Logs,
    out: Annotated[
        Path, typer.Option("--out", "-o", description="A directory for the tables and figures.")
    ],
    dataset: Annotated[
        Path | None,
        typer.Option(description="A data set with references/ or audio/, for section boundaries."),
    ] = None,
    track: Annotated[
        str | None, typer.Option(description="The example's id; by default the most streamed.")
    ] = None,
    songs: Annotated[
        int, typer.Option(ge=1, description="Number of most streamed songs to compare.")
    ] = 100,
    days: Annotated[
        int, typer.Option(ge=1, description="Number of days to compare, from a song's first.")
    ] = 30,
    min_streams: Annotated[
        int,
        typer.Option(ge=0, description="Minimum streams of a song's day or region, to compare it."),
    ] = 500,
    overwrite: Overwrite = False,
    weights: Annotated[Path | None, typer.Option(description="Weights of skipprofile-nn.")] = None,
    seed: Seed = 0,
    memory_gb: Memory = 2.5,
    jobs: Threads = -1,
    scheduler: Scheduler = None,
    **options: Any,
) -> None:
    """Analyse how listeners skip: survival, drift, regions and the response to boundaries."""
    from msaf_skip.behavior.analyse import analyse_behavior
    from msaf_skip.cluster import connect

    with connect(scheduler):
        result = analyse_behavior(
            events,
            out,
            dataset=dataset,
            track=track,
            songs=songs,
            days=days,
            min_streams=min_streams,
            overwrite=overwrite,
            weights=weights,
            seed=seed,
            memory_gb=memory_gb,
            n_jobs=jobs,
            **options,
        )
    typer.echo(translate_parameters(repr(result)))
    typer.echo(f"Wrote the tables and figures to {out}")


def run_simulate_command(
    dataset: Annotated[Path, typer.Argument(description="A data set with references/.")],
    events: Annotated[
        Path | None,
        typer.Option(
            description="Write an event log here, not profiles: .parquet, .csv or .jsonl."
        ),
    ] = None,
    days: Annotated[int, typer.Option(description="Number of days in the log.")] = 30,
    regions: Annotated[
        str, typer.Option(description="The log's regions, separated by commas.")
    ] = "US,GB,MX,DE",
    seed: Seed = 0,
    min_streams: Annotated[
        float | None, typer.Option(description="Minimum plays of a song: 1e3, or 1e4 in a log.")
    ] = None,
    max_streams: Annotated[
        float | None, typer.Option(description="Maximum plays of a song: 1e7, or 1e6 in a log.")
    ] = None,
    min_height: Annotated[
        float, typer.Option(description="Minimum surge height; real listeners have 0.1 to 0.3.")
    ] = 0.1,
    max_height: Annotated[float, typer.Option(description="Maximum surge height.")] = 1.2,
    overwrite: Overwrite = False,
    jobs: Jobs = -1,
) -> None:
    """Write simulated listeners' skips to DATASET/skip_profiles/, or as an event log."""
    from msaf_skip.datasets.layout import list_tracks
    from msaf_skip.datasets.simulated import simulate_dataset, simulate_dataset_log
    from msaf_skip.skips.simulate import DEFAULT_SETTINGS
    from msaf_skip.skips.simulate_log import LOG_SETTINGS, Audience

    settings = (LOG_SETTINGS if events else DEFAULT_SETTINGS).with_streams(min_streams, max_streams)
    settings = replace(settings, height=(min_height, max_height))
    if events:
        audience = Audience(days, [name.strip() for name in regions.split(",")])
        plays = simulate_dataset_log(
            dataset, events, seed, settings=settings, audience=audience, overwrite=overwrite
        )
        typer.echo(f"Wrote {plays:,} simulated plays to {events}")
        return
    written = simulate_dataset(dataset, seed, settings=settings, overwrite=overwrite, n_jobs=jobs)
    typer.echo(f"Wrote {len(written)} simulated profiles to {dataset / 'skip_profiles'}")
    if kept := sum(track.reference is not None for track in list_tracks(dataset)) - len(written):
        typer.echo(
            f"Kept {kept} that are real or edited, or not on record; --overwrite replaces them"
        )
