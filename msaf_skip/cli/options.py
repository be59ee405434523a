"""What the commands share: options, and the printing of errors and warnings.

The library's messages name parameters as Python spells them (``n_jobs=0``, ``hier=True``).
`translate_parameters` respells them as the running command's flags (``--jobs 0``, ``--hier``).
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from msaf_skip.errors import MsafSkipError


def _validate_job_count(n_jobs: int) -> int:
    if n_jobs == 0:
        raise MsafSkipError("n_jobs=0 is invalid; pass a positive number, or -1 for every core")
    return n_jobs


Jobs = Annotated[
    int,
    typer.Option(
        "--jobs", "-j", callback=_validate_job_count, description="Processes; -1 uses every core."
    ),
]
Threads = Annotated[
    int,
    typer.Option(
        "--jobs", "-j", callback=_validate_job_count, description="Threads; -1 uses every core."
    ),
]
Overwrite = Annotated[
    bool,
    typer.Option(
        "--overwrite",
        description="Also replace edited files, other programs' files and other inputs' results.",
    ),
]
Seed = Annotated[int, typer.Option(ge=0, description="Seed of the random number generators.")]
Device = Annotated[str, typer.Option(description="cpu, or a torch device such as cuda or mps.")]
Weights = Annotated[Path | None, typer.Option(description="Weights from `msaf-skip train`.")]
TableNote = Annotated[str, typer.Option(description="A caption for every exported table.")]
Profiles = Annotated[
    Path | None,
    typer.Option(description="A catalogue or directory that replaces the data set's profiles."),
]
Scheduler = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS", description="Run on this Dask scheduler's workers, on a shared disk."
    ),
]
SkipProfileFile = Annotated[
    Path | None, typer.Option(description="A single song's skip profile, or a Parquet catalogue.")
]
Catalogue = Annotated[
    Path | None,
    typer.Option(description="Profiles to compare losses with. By default, those of the inputs."),
]

# The Python API's names for an option, where they are neither its flag nor its parameter's name.
_API_NAMES = {
    "--jobs": ("n_jobs",),
    "--out": ("out_dir", "out_path", "output_directory", "output_path"),
    "--memory": ("memory_gb",),
}
_TOKEN = re.compile(
    r"""(?<!\w)(?:'[^']*'|"[^"]*")(?!\w)"""  # A quoted value, which is never translated
    r"|(?<![^\s(])(?P<name>[a-z]\w*)"
    r"(?:(?P<equals>=)(?P<boolean>(?:True|False)\b)?(?=(?P<value>[^\s,;:.)]|\.\S)?)"
    r"|(?=[,;.)]?(?:\s|$)))"
)


class _Invocation(NamedTuple):
    """The running command's parameters, by each of their Python names, and its arguments."""

    parameters: dict[str, Any]
    arguments: Sequence[str]


_invocation: ContextVar[_Invocation | None] = ContextVar("invocation", default=None)


@contextmanager
def use_command_flags(root_command: Any, arguments: Sequence[str]) -> Iterator[None]:
    """Make `translate_parameters` use the flags of the subcommand that `arguments` select."""
    command = root_command
    for argument in arguments:
        command = getattr(command, "commands", {}).get(argument, command)
    parameters = {}
    for parameter in command.params:
        flag = parameter.opts[0]
        for name in (parameter.name, flag.lstrip("-").replace("-", "_"), *_API_NAMES.get(flag, ())):
            parameters[name] = parameter
    token = _invocation.set(_Invocation(parameters, arguments))
    try:
        yield
    finally:
        _invocation.reset(token)


def translate_parameters(message: str) -> str:
    """Respell ``name=value``, ``name=`` and a bare ``snake_case_name`` as the command's flags.

    Quoted text, paths and the command's own arguments stay as they are.
    """
    if (invocation := _invocation.get()) is None:
        return message

    def translate_token(match: re.Match[str]) -> str:
        parameter = invocation.parameters.get(match["name"])
        if parameter is None or not (match["equals"] or "_" in match["name"]):
            return match[0]
        if _is_user_text(match, invocation.arguments):
            return match[0]
        flag = str(parameter.opts[0])
        if match["boolean"] == "False":
            return str(next(iter(parameter.secondary_opts), f"no {flag}"))
        return f"{flag} " if match["value"] and not match["boolean"] else flag

    return _TOKEN.sub(translate_token, message)


def _is_user_text(match: re.Match[str], arguments: Sequence[str]) -> bool:
    """Return whether `match` lies within an argument or a path, which may contain spaces."""
    message = match.string
    subject = message.partition(": ")[0]  # The file that the message is about may not exist yet
    directory = message[: match.start()].rpartition(os.sep)[0]
    if match.end() <= len(subject) < len(message) and os.path.isdir(directory):  # noqa: PTH112
        return True
    starts = [word.start() for word in re.finditer(r"(?<![^\s(=])\S", message[: match.start() + 1])]
    ends = [
        separator.start()
        for separator in re.compile(r"[,;:.)]?(?:\s|$)|\s").finditer(message, match.end())
    ]
    spans = (message[start:end] for start, end in product(starts, ends))
    return any(
        span in arguments or os.path.lexists(span) for span in spans if span != match["name"]
    )


def print_error(error: object) -> None:
    """Print an error as one line on standard error, with the running command's flags."""
    _print_diagnostic("error", error)


def print_warning(warning: object) -> None:
    """Print a warning as one line on standard error, with the running command's flags."""
    _print_diagnostic("warning", warning)


def _print_diagnostic(severity: str, message: object) -> None:
    line = " ".join(str(message).splitlines())
    typer.echo(f"{severity}: {translate_parameters(line)}", err=True)


def report_failures(failures: Iterable[object]) -> None:
    """Print each failure as it occurs, then exit with status 1 if there was any."""
    has_failed = False
    for failure in failures:
        print_error(failure)
        has_failed = True
    if has_failed:
        raise typer.Exit(1)
