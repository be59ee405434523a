"""The `msaf-skip` command.

Each command imports its libraries inside its body, so that `--help` loads none of them.
"""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from msaf_skip.cli import listeners, logs, losses, report, research, sessions, songs, training
from msaf_skip.cli.options import print_error, use_command_flags
from msaf_skip.errors import MsafSkipError
from msaf_skip.version import __version__

_COMMANDS: dict[str, Callable[..., None]] = {
    "segment": songs.run_segment_command,
    "cut": songs.run_cut_command,
    "report": report.run_report_command,
    "demo": report.run_demo_command,
    "import": research.run_import_command,
    "table1": research.run_table1_command,
    "reproduce": research.run_reproduce_command,
    "train": training.run_train_command,
    "build-weights": training.run_build_weights_command,
    "weak-label": training.run_weak_label_command,
    "profiles": logs.run_profiles_command,
    "losses": losses.run_losses_command,
    "behavior": listeners.run_behavior_command,
    "simulate": listeners.run_simulate_command,
}


def build_app() -> typer.Typer:
    """Return the Typer application with all commands."""
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        # Plain help: Rich's would double the time that --help takes.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_handle_root_options)
    for name, command in _COMMANDS.items():
        app.command(name)(command)
    app.add_typer(sessions.command, name="sessions")
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit, with status 0 only if every input succeeded."""
    if arguments is None:  # Otherwise another program called us, and owns the process
        _reduce_garbage_collection()
        # Our matrices are small, and BLAS's idle threads would spin on the decoder's core.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    argv = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The output's encoding, such as cp1252 on Windows, may lack characters of a song's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    command = typer.main.get_command(build_app())
    with use_command_flags(command, argv):
        try:
            status = command(args=argv, prog_name="msaf-skip", standalone_mode=False)
        except typer.TyperException as error:
            print_error(f"{error.format_message()} (see --help)")
            status = 2
        except (MsafSkipError, OSError) as error:
            print_error(error)
            status = 1
    sys.exit(status or 0)


def _reduce_garbage_collection() -> None:
    """Skip the collections during imports and at exit, which take about 0.1 s."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"msaf-skip {__version__}")
        raise typer.Exit


def _handle_root_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, description="Show the version."
        ),
    ] = False,
) -> None:
    """Find a song's sections from its audio or from its listeners' skips."""
