"""`msaf-skip sessions`. Each command forwards its parameters to the API, under the API's names."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from msaf_skip.cli.options import Overwrite, Scheduler, Seed, Threads

command = typer.Typer(
    rich_markup_mode=None, description="Predict which of a session's next tracks will be skipped."
)


class SessionMethod(StrEnum):
    DEFAULT = "default"
    PAPER = "paper"


Logs = Annotated[
    list[Path],
    typer.Argument(
        metavar="LOG...",
        description="Session logs or a Spotify export, as files, directories or globs.",
    ),
]
Tracks = Annotated[
    list[Path] | None, typer.Option(description="A file of track features. Can be repeated.")
]
GridSearch = Annotated[
    bool,
    typer.Option(
        "--grid-search", description="Search the paper's hyperparameter grid on 5% of the sessions."
    ),
]
ExponentialBase = Annotated[
    float, typer.Option(description="The base of Solution 12's exponential weights.")
]
IgnoredColumns = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", description="A log column to exclude. Can be repeated."),
]
DateFormat = Annotated[
    str | None, typer.Option(description="A strptime format for ambiguous dates, such as %d/%m/%Y.")
]
GapMinutes = Annotated[
    float, typer.Option(description="In a Spotify export, a longer gap starts a new session.")
]
SkipSeconds = Annotated[
    float, typer.Option(description="In a Spotify export, skip_2 is a skip before this time.")
]

# The parameters that a command converts to a `Paper`, and does not forward.
_METHOD_PARAMETERS = ("method", "solution", "grid_search", "exponential_base")


@command.command("train")
def train_model(
    context: typer.Context,
    logs: Logs,
    out: Annotated[Path, typer.Option("--out", "-o", description="The model file to write.")],
    tracks: Tracks = None,
    method: Annotated[
        SessionMethod, typer.Option(description="The default model, or the paper's.")
    ] = SessionMethod.DEFAULT,
    solution: Annotated[
        int | None, typer.Option(description="The paper's solution, from 1 to 12.  [default: 9]")
    ] = None,
    grid_search: GridSearch = False,
    exponential_base: ExponentialBase = 2.0,
    ignore: IgnoredColumns = None,
    date_format: DateFormat = None,
    gap_minutes: GapMinutes = 20.0,
    skip_seconds: SkipSeconds = 30.0,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    seed: Seed = 0,
    n_jobs: Threads = -1,
) -> None:
    """Train a model. --solution and --grid-search imply --method paper."""
    from msaf_skip.sessions import Paper, train
    from msaf_skip.sessions.solutions import BEST_SOLUTION

    paper = None
    if method is SessionMethod.PAPER or solution is not None or grid_search:
        solution = BEST_SOLUTION if solution is None else solution
        paper = Paper(solution, grid_search, exponential_base)
    model = train(**_get_api_arguments(context), paper=paper)
    typer.echo("\n".join([*model.notes, f"Wrote {out}"]))


@command.command("predict")
def predict_skips(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(description="A file from `sessions train`.")],
    history: Annotated[
        list[Path],
        typer.Option(description="The observed plays, or a Spotify export. Can be repeated."),
    ],
    out: Annotated[
        Path,
        typer.Option(
            "--out", "-o", description="The submission to write: a line of 0s and 1s per session."
        ),
    ],
    upcoming: Annotated[
        list[Path] | None,
        typer.Option(
            description="The plays to predict; by default, the second half of each session."
        ),
    ] = None,
    tracks: Tracks = None,
    probabilities: Annotated[
        Path | None, typer.Option(description="A CSV file for each play's skip probability.")
    ] = None,
    date_format: DateFormat = None,
    overwrite: Overwrite = False,
) -> None:
    """Predict the upcoming skips, in the challenge's submission format."""
    from msaf_skip.sessions import write_submission

    session_count = write_submission(**_get_api_arguments(context))
    typer.echo(f"Sessions: {session_count:,}. Wrote {out}")


@command.command("evaluate")
def evaluate_methods(
    context: typer.Context,
    logs: Logs,
    tracks: Tracks = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", description="A CSV file for the table.")
    ] = None,
    folds: Annotated[int, typer.Option(ge=2, description="The number of folds.")] = 5,
    method: Annotated[
        SessionMethod | None, typer.Option(description="Score only this method and the baselines.")
    ] = None,
    grid_search: GridSearch = False,
    exponential_base: ExponentialBase = 2.0,
    ignore: IgnoredColumns = None,
    date_format: DateFormat = None,
    gap_minutes: GapMinutes = 20.0,
    skip_seconds: SkipSeconds = 30.0,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    seed: Seed = 0,
    n_jobs: Threads = -1,
) -> None:
    """Cross-validate by session, and print the paper's Table 1 with the default model added."""
    from msaf_skip.sessions import Paper, evaluate

    paper = Paper(grid_search=grid_search, exponential_base=exponential_base)
    result = evaluate(
        **_get_api_arguments(context),
        default=method is not SessionMethod.PAPER,
        paper=None if method is SessionMethod.DEFAULT else paper,
    )
    typer.echo(result)


def _get_api_arguments(context: typer.Context) -> dict[str, Any]:
    """Return the parsed parameters, except unset ones, for which the API has its own defaults."""
    return {
        name: value
        for name, value in context.params.items()
        if name not in _METHOD_PARAMETERS and value not in (None, (), [])
    }
