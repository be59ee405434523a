"""`msaf-skip profiles`, and the options of every command that reads listening logs."""

from collections.abc import Callable
from dataclasses import fields
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from msaf_skip.cli.options import Scheduler, Threads, translate_parameters
from msaf_skip.logs.options import LogOptions

_LOGS_HELP = "Listening logs or catalogues, as files, directories or globs."

Logs = Annotated[list[str], typer.Argument(description=_LOGS_HELP)]
Memory = Annotated[
    float,
    typer.Option("--memory", description="GB that DuckDB may use before it spills to disk."),
]


def with_log_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's final `**log_options` by a flag for each field of `LogOptions`."""
    *parameters, _ = signature(command).parameters.values()
    for option in fields(LogOptions):
        flag = typer.Option(
            f"--{option.name.replace('_', '-')}", description=option.metadata["help"]
        )
        flag_type = option.metadata["flag_type"]
        annotation = Annotated[flag_type | None, flag]  # type: ignore[valid-type]
        parameters.append(
            Parameter(
                option.name, Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation
            )
        )
    command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


@with_log_options
def run_profiles_command(
    out: Annotated[
        Path,
        typer.Option(
            "--out", "-o", description="A directory for <track_id>.csv, or NAME.parquet to add to."
        ),
    ],
    events: Annotated[list[str] | None, typer.Argument(description=_LOGS_HELP)] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(description="Count by day, region or any other column. Can be repeated."),
    ] = None,
    min_streams: Annotated[
        int | None, typer.Option(ge=0, description="Omit the profiles with fewer streams.")
    ] = None,
    remove: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LOG", description="Take a log's counts out of the catalogue. Can be repeated."
        ),
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite",
            description="Replace the counts of a log's earlier version, or other logs' profiles.",
        ),
    ] = False,
    memory_gb: Memory = 2.5,
    jobs: Threads = -1,
    scheduler: Scheduler = None,
    **log_options: Any,
) -> None:
    """Count listening logs into skip profiles."""
    from msaf_skip.cluster import connect
    from msaf_skip.logs.profiles import write_profiles

    with connect(scheduler):
        tally = write_profiles(
            events or [],
            out,
            by=",".join(by or ()),
            min_streams=min_streams,
            remove=remove or [],
            overwrite=overwrite,
            memory_gb=memory_gb,
            n_jobs=jobs,
            **log_options,
        )
    typer.echo(
        f"{out}: {tally.profiles:,} profiles, of {tally.streams:,} streams "
        f"and {tally.skips:,} skips"
    )
    for note in tally.notes:
        typer.echo(translate_parameters(note))
