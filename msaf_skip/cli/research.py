"""The `import`, `table1` and `reproduce` commands.

Their parameters have the names of the Python functions' parameters, and are forwarded by name.
"""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from msaf_skip.cli.options import (
    Device,
    Jobs,
    Overwrite,
    Scheduler,
    Seed,
    TableNote,
    print_warning,
    report_failures,
)
from msaf_skip.cli.training import Licence, PaperSchedule, Steps
from msaf_skip.errors import MsafSkipError
from msaf_skip.util.files import is_directory

Estimates = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=DIRECTORY", description="A row of saved estimates; repeatable."),
]


def run_import_command(
    kind: Annotated[
        str,
        typer.Argument(description="salami, harmonix, rwc, billboard, or lab (label files, JSON)."),
    ],
    source: Annotated[
        Path, typer.Argument(description="The annotations: a directory, searched recursively.")
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", description="The data set to create or extend.")
    ],
    audio: Annotated[
        Path | None,
        typer.Option(description="The directory of the recordings. By default, SOURCE."),
    ] = None,
    prefix: Annotated[str, typer.Option(description="A prefix for every track id.")] = "",
    overwrite: Overwrite = False,
) -> None:
    """Build an MSAF data set from annotations, and link their audio."""
    from msaf_skip.datasets.importing import import_dataset

    result = import_dataset(kind, source, out, audio=audio, prefix=prefix, overwrite=overwrite)
    audio_count = len(result.tracks) - len(result.without_audio)
    typer.echo(f"Imported {len(result.tracks)} tracks into {out}, {audio_count} with audio")
    if result.without_audio and (audio or audio_count or result.unmatched_audio):
        typer.echo(f"No audio for: {', '.join(result.without_audio)}", err=True)
    for path in result.unmatched_audio:
        typer.echo(f"No annotation for: {path}", err=True)
    for warning in result.warnings:
        print_warning(warning)
    report_failures(result.failures)


def parse_estimate_directories(values: Sequence[str] | None) -> dict[str, Path]:
    """Parse the values of --estimates. Without NAME=, the row is named after its directory."""
    directories: dict[str, Path] = {}
    for value in values or ():
        name, separator, directory = value.partition("=")
        if not separator or is_directory(value):
            name, directory = Path(value).absolute().name, value
        if not (name and directory) or name in directories:
            raise MsafSkipError(f"--estimates {value}: expected NAME=DIRECTORY, with a unique NAME")
        directories[name] = Path(directory)
    return directories


def run_table1_command(
    context: typer.Context,
    dataset: Annotated[Path, typer.Argument(description="A data set in MSAF's layout.")],
    out_dir: Annotated[
        Path, typer.Option("--out", "-o", description="The directory to write to and resume from.")
    ],
    algorithms: Annotated[
        list[str] | None,
        typer.Option(
            "--algorithm",
            "-a",
            description="A row; repeatable. An id, as in olda, sf+fmc2d,feature=mfcc or "
            "structure-nn@mine.safetensors; or package.module:function. NAME= before it names the "
            "row. By default, ours and the paper's.",
        ),
    ] = None,
    estimates: Estimates = None,
    scores: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", description="The scores to print and typeset, or all."),
    ] = None,
    level: Annotated[
        str | None, typer.Option(description="Score only this level: structural or extended.")
    ] = None,
    l_measure: Annotated[
        bool | None,
        typer.Option(
            description="Compute the slow L-measure. By default, if an algorithm has two levels."
        ),
    ] = None,
    human: Annotated[
        bool, typer.Option(description="Add a row for the other annotator, where there is one.")
    ] = True,
    weights: Annotated[
        Path | None,
        typer.Option(description="A directory of <id>.safetensors to replace the shipped ones."),
    ] = None,
    annotator: Annotated[
        int, typer.Option(ge=0, description="The index of the references' annotator, from 0.")
    ] = 0,
    cross_validate: Annotated[
        bool,
        typer.Option(
            "--cross-validate", description="Train the named networks on this data set in 5 folds."
        ),
    ] = False,
    cross_validate_row: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", description="Cross-validate only this row; repeatable."),
    ] = None,
    fine_tune: Annotated[
        bool, typer.Option("--fine-tune", description="Start each fold from the network's weights.")
    ] = False,
    steps: Steps = None,
    search_baseline: Annotated[
        bool, typer.Option("--search-baseline", description="Grid-search the baseline's spacing.")
    ] = False,
    published: Annotated[
        bool, typer.Option("--published", description="Add columns with the paper's scores.")
    ] = False,
    function_cache_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            description="Cache your functions' estimates under this key. Change it when their code "
            "or data changes. By default they run every time.",
        ),
    ] = None,
    note: TableNote = "",
    seed: Seed = 0,
    device: Device = "cpu",
    overwrite: Overwrite = False,
    n_jobs: Jobs = -1,
    scheduler: Scheduler = None,
) -> None:
    """Score any algorithms on a data set, and test their differences for significance."""
    from msaf_skip.cluster import connect
    from msaf_skip.evaluation.formatting import format_text
    from msaf_skip.evaluation.table1 import table1

    arguments: dict[str, Any] = _select_arguments(context, table1) | {
        "estimates": parse_estimate_directories(estimates),
        "cross_validate": cross_validate_row or cross_validate,
        "fold_schedule": {"steps": steps} if steps else None,
    }
    with connect(scheduler):
        table = table1(**arguments)
    typer.echo(format_text(table))
    typer.echo(f"\nWrote {out_dir / 'table1.csv'}, .md and .tex, and comparisons.csv")
    report_failures(entry for entry in table.left_out if entry.failed)


def run_reproduce_command(
    context: typer.Context,
    salami: Annotated[Path, typer.Option(description="The training set: audio and references.")],
    top100: Annotated[
        Path, typer.Option(description="The test set: audio, references and any skip profiles.")
    ],
    out_dir: Annotated[
        Path, typer.Option("--out", "-o", description="The directory for weights/ and the table.")
    ],
    sp20k: Annotated[
        Path | None,
        typer.Option(description="Audio and skip profiles. Without it, two networks are trained."),
    ] = None,
    algorithms: Annotated[
        list[str] | None,
        typer.Option(
            "--algorithm", "-a", description="A row; repeatable. By default, the paper's."
        ),
    ] = None,
    steps: Steps = None,
    paper_schedule: PaperSchedule = False,
    licence: Licence = None,
    note: TableNote = "",
    seed: Seed = 0,
    device: Device = "cpu",
    overwrite: Overwrite = False,
    n_jobs: Jobs = -1,
    scheduler: Scheduler = None,
) -> None:
    """Train the paper's networks and write its Table 1. An interrupted run resumes."""
    from msaf_skip.cluster import connect
    from msaf_skip.evaluation.formatting import format_text
    from msaf_skip.reproduce import reproduce

    with connect(scheduler):
        result = reproduce(**_select_arguments(context, reproduce), on_progress=typer.echo)
    typer.echo(f"\n{format_text(result.table)}\n\nWrote {out_dir / 'table1.csv'}, .md and .tex")
    failed = [entry for entry in result.table.left_out if entry.failed]
    report_failures([*result.failures, *failed])


def _select_arguments(context: typer.Context, function: Callable[..., object]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in context.params.items() if name in parameters}
