"""The commands `msaf-skip report` and `msaf-skip demo`."""

from pathlib import Path
from typing import Annotated

import typer

from msaf_skip.cli.options import (
    Catalogue,
    Device,
    Jobs,
    Overwrite,
    Seed,
    SkipProfileFile,
    Weights,
    report_failures,
)
from msaf_skip.cli.research import Estimates, parse_estimate_directories

_DEMO_DIRECTORY = Path("msaf-skip-demo")


def run_report_command(
    inputs: Annotated[
        list[str],
        typer.Argument(
            description="Songs, directories and globs; a data set; or table1's output directory."
        ),
    ],
    out: Annotated[Path, typer.Option("--out", "-o", description="Write index.html here.")],
    algorithms: Annotated[
        list[str] | None,
        typer.Option(
            "--algorithm",
            "-a",
            description="A row, as for table1; repeat it. The first is drawn on the spectrogram.",
        ),
    ] = None,
    estimates: Estimates = None,
    weights: Weights = None,
    reference: Annotated[
        Path | None,
        typer.Option(description="A single song's reference sections: JAMS, .lab, CSV, JSON."),
    ] = None,
    skip_profile: SkipProfileFile = None,
    catalogue: Catalogue = None,
    note: Annotated[str, typer.Option(description="A caption at the top of the page.")] = "",
    overwrite: Overwrite = False,
    device: Device = "cpu",
    jobs: Jobs = -1,
) -> None:
    """Write a page on which to see, hear and correct each song's sections."""
    from msaf_skip.report.build import write_report

    report = write_report(
        inputs,
        out,
        algorithms=algorithms,
        estimates=parse_estimate_directories(estimates),
        weights=weights,
        skip_profile=skip_profile,
        reference=reference,
        catalogue=catalogue,
        note=note,
        overwrite=overwrite,
        device=device,
        n_jobs=jobs,
    )
    typer.echo(report)
    report_failures(report.failures)


def run_demo_command(
    out: Annotated[
        Path, typer.Option("--out", "-o", description="The directory to write to.")
    ] = _DEMO_DIRECTORY,
    songs: Annotated[int, typer.Option(ge=1, description="How many songs to generate.")] = 4,
    algorithms: Annotated[
        list[str] | None,
        typer.Option(
            "--algorithm", "-a", description="A row of the table; repeat it. By default, all."
        ),
    ] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    # Each further process would load and compile librosa again, which is most of the time.
    jobs: Jobs = 1,
) -> None:
    """Generate a few songs and their listeners, score every algorithm, and write the report."""
    typer.echo(f"Generating songs and listeners in {out}. A first run takes about a minute.")
    from msaf_skip.demo import run_demo
    from msaf_skip.evaluation.formatting import format_text

    table, report = run_demo(
        out, songs, seed=seed, algorithms=algorithms, overwrite=overwrite, n_jobs=jobs
    )
    typer.echo(f"\n{format_text(table)}\n\n{report}")
    report_failures(report.failures)
