"""`msaf-skip losses`."""

from pathlib import Path
from typing import Annotated

import typer

from msaf_skip.cli.options import (
    Catalogue,
    Jobs,
    Overwrite,
    SkipProfileFile,
    Weights,
    report_failures,
    translate_parameters,
)


def run_losses_command(
    context: typer.Context,
    inputs: Annotated[
        list[str],
        typer.Argument(
            description="Songs, profiles, directories, globs, a catalogue or a data set."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", description="Write this CSV file instead of printing."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(description="Draw the table in this PNG, SVG or PDF file.")
    ] = None,
    retention: Annotated[
        Path | None, typer.Option(description="Draw retention curves in this PNG, SVG or PDF file.")
    ] = None,
    titles: Annotated[
        Path | None, typer.Option(description="A table with the columns track_id and title.")
    ] = None,
    algorithm: Annotated[
        str | None,
        typer.Option(
            "--algorithm",
            "-a",
            description="The source of the sections: a detector's id, or `reference`.",
        ),
    ] = None,
    sections: Annotated[
        Path | None, typer.Option(description="A single song's sections: JAMS, JSON, .lab, CSV.")
    ] = None,
    skip_profile: SkipProfileFile = None,
    catalogue: Catalogue = None,
    by: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            description="Compare groups of plays: region, day, or another column of the catalogue.",
        ),
    ] = None,
    groups: Annotated[
        list[str] | None,
        typer.Option(
            "--group",
            description="With --by, a group to compare: SE, SE,NO or 2024-05-01..2024-05-07.",
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="OTHER",
            description="Another mix's audio or profile. With --by, the group to compare with.",
        ),
    ] = None,
    against_sections: Annotated[
        Path | None, typer.Option(description="The other mix's sections.")
    ] = None,
    rank: Annotated[
        str | None,
        typer.Option(
            metavar="intro|chorus|drops|level",
            description="Rank the songs' openings, their worst drops or their overall levels.",
        ),
    ] = None,
    overwrite: Overwrite = False,
    weights: Weights = None,
    n_jobs: Jobs = -1,
) -> None:
    """Show which sections lose listeners, compared with the catalogue, a group or a mix."""
    from msaf_skip.report.losses import find_losses

    losses = find_losses(**context.params)
    if out is None:
        typer.echo(losses.format_tables())
    for note in losses.notes:
        typer.echo(translate_parameters(note))
    for path in filter(None, (out, plot, retention)):
        typer.echo(f"Wrote {path}")
    report_failures(losses.failures)
