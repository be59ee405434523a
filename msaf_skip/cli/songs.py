"""`msaf-skip segment` and `msaf-skip cut`."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from msaf_skip.cli.options import Device, Jobs, Overwrite, Scheduler, Weights, report_failures
from msaf_skip.detectors.registry import DEFAULT_ALGORITHM, DETECTORS
from msaf_skip.errors import MsafSkipError

if TYPE_CHECKING:
    from msaf_skip.detectors.batch import TaskResult
    from msaf_skip.segmentation import Segmentation
    from msaf_skip.util.overwrite_guard import OverwriteGuard

_STANDARD_STREAM = "-"
_ALGORITHM_HELP = f"One of {', '.join(DETECTORS)}. For audio alone, {DEFAULT_ALGORITHM} by default."
_FORMAT_HELP = (
    "jams (the default with -o), lab, csv, json, jsonl, beats, audacity, chapters, cue, vtt, midi "
    "or rekordbox. Without -o, it is printed."
)


def run_segment_command(
    inputs: Annotated[
        list[str],
        typer.Argument(
            description="Audio files, skip profiles, catalogues or saved analyses; directories; "
            "globs. - reads audio from standard input."
        ),
    ],
    algorithm: Annotated[
        str | None, typer.Option("--algorithm", "-a", description=_ALGORITHM_HELP)
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", description="Write a file for each song to this directory."),
    ] = None,
    format: Annotated[str | None, typer.Option("--format", "-f", description=_FORMAT_HELP)] = None,
    skip_existing: Annotated[
        bool, typer.Option("--skip-existing", description="Skip songs whose output is up to date.")
    ] = False,
    overwrite: Overwrite = False,
    skip_profile: Annotated[
        Path | None, typer.Option(description="A single song's skip profile, or a catalogue.")
    ] = None,
    analysis: Annotated[
        Path | None, typer.Option(description="A single song's saved analysis.")
    ] = None,
    weights: Weights = None,
    n_segments: Annotated[
        int | None, typer.Option(description="Return this many sections.")
    ] = None,
    min_duration: Annotated[
        float | None, typer.Option(description="The shortest section, in seconds.")
    ] = None,
    sensitivity: Annotated[
        float, typer.Option(description="From 0 (few boundaries) to 1 (many).")
    ] = 0.5,
    hier: Annotated[
        bool, typer.Option("--hier", description="Also find the extended level.")
    ] = False,
    bpm: Annotated[
        float | None,
        typer.Option(description="The approximate tempo, which resolves half and double time."),
    ] = None,
    beats_per_bar: Annotated[
        int | None, typer.Option(description="The metre, from 2 to 7. By default, estimated.")
    ] = None,
    spacing: Annotated[
        float, typer.Option(description="Seconds between baseline's boundaries.")
    ] = 12.0,
    device: Device = "cpu",
    jobs: Jobs = -1,
    scheduler: Scheduler = None,
) -> None:
    """Find the sections of songs."""
    from msaf_skip.annotations.writer import get_file_suffix
    from msaf_skip.cluster import connect
    from msaf_skip.detectors.batch import list_input_files, plan_outputs, plan_tasks, run_tasks
    from msaf_skip.detectors.options import DetectorOptions
    from msaf_skip.util.overwrite_guard import OverwriteGuard

    format = format.lower() if format else "jams" if out else ""
    out = None if out == Path(_STANDARD_STREAM) else out
    if format:
        get_file_suffix(format)  # Rejects an unknown format before any work
    if skip_existing and (out is None or format == "rekordbox"):
        raise MsafSkipError("--skip-existing needs a file for each song: -o DIR, and not rekordbox")
    options = DetectorOptions.from_arguments(locals())
    songs = _read_standard_input(inputs) if _STANDARD_STREAM in inputs else inputs
    tasks, failures = plan_tasks(
        songs,
        options,
        algorithm=algorithm,
        skip_profile=skip_profile,
        analysis=analysis,
        format=format,
    )
    if out and format != "rekordbox":
        tasks, conflicts = plan_outputs(tasks, out, format, overwrite)
        failures += conflicts
    outcomes = chain(failures, run_tasks(tasks, skip_existing=skip_existing, n_jobs=jobs))
    with connect(scheduler):
        if format == "rekordbox":
            file = out if out is None or out.suffix.lower() == ".xml" else out / "rekordbox.xml"
            guard = OverwriteGuard(inputs, overwrite=overwrite, also_read=list_input_files(tasks))
            report_failures(_write_rekordbox_xml(outcomes, file, guard))
        elif format and out is None:
            _validate_printed_format(format, len(tasks))
            report_failures(_handle_results(outcomes, partial(_print_formatted, format)))
        else:
            report_failures(_handle_results(outcomes, _print_summary))


def _read_standard_input(inputs: list[str]) -> bytes:
    if len(inputs) > 1:
        raise MsafSkipError("- (standard input) must be the only input")
    if sys.stdin is None or sys.stdin.isatty():
        raise MsafSkipError("- reads audio from standard input, but nothing is piped in")
    return sys.stdin.buffer.read()


def _handle_results[Result](
    outcomes: Iterable[Result | MsafSkipError], on_result: Callable[[Result], None]
) -> Iterator[MsafSkipError]:
    """Call `on_result` for each result, and yield each error, including those that it raises."""
    for outcome in outcomes:
        if isinstance(outcome, MsafSkipError):
            yield outcome
            continue
        try:
            on_result(outcome)
        except MsafSkipError as error:
            yield error


def _print_summary(finished: TaskResult) -> None:
    """Print a song's sections as a table, or the file that they were saved to."""
    if finished.result is None:
        print(f"{finished.source}: skipped, since {finished.output} exists")
    elif finished.output:
        print(f"{finished.source} -> {finished.output}")
    else:
        _print_sections(str(finished.source), finished.result)
        if finished.result.extended:
            _print_sections(f"{finished.source} (extended)", finished.result.extended)


def _print_sections(title: str, result: Segmentation) -> None:
    print(title)
    letters = result.letters or [""] * len(result.labels)
    for (start, end), label, letter in zip(result.intervals, result.labels, letters, strict=True):
        print(f"{start:9.2f} {end:9.2f}  {letter and f'{letter:<3}'}{label}")


def _validate_printed_format(format: str, song_count: int) -> None:
    # JSON documents can be concatenated, as jq reads them, and each one names its song.
    if song_count > 1 and format not in ("json", "jsonl"):
        raise MsafSkipError(
            f"format={format} holds one song, but there are {song_count}: add -o DIR, or use jsonl"
        )
    if format == "midi" and sys.stdout.isatty():
        raise MsafSkipError("midi is not text: add -o DIR, or redirect the output to a file")


def _print_formatted(format: str, finished: TaskResult) -> None:
    from msaf_skip.annotations.writer import to_bytes

    if finished.result:
        _print_bytes(to_bytes(finished.result, format, source_name=finished.source_name))


def _write_rekordbox_xml(
    outcomes: Iterable[TaskResult | MsafSkipError], file: Path | None, guard: OverwriteGuard
) -> Iterator[MsafSkipError]:
    """Write all songs to `file`, or print them if it is None. Yields the failures."""
    from msaf_skip.annotations.daw_exports import format_rekordbox_xml, get_audio_location

    if file:
        guard.check_writable(file)
    results = []

    def collect_result(finished: TaskResult) -> None:
        if finished.result:
            get_audio_location(finished.result)  # Raises for a song without an audio file
            results.append(finished.result)

    yield from _handle_results(outcomes, collect_result)
    if results and file:
        guard.write_text(file, format_rekordbox_xml(results))
        print(f"{len(results)} song{'s' * (len(results) > 1)} -> {file}")
    elif results:
        _print_bytes(format_rekordbox_xml(results).encode())


def _print_bytes(content: bytes) -> None:
    """Bypass the text layer, whose encoding and line endings depend on the platform."""
    sys.stdout.buffer.write(content)
    sys.stdout.buffer.flush()


def run_cut_command(
    inputs: Annotated[list[str], typer.Argument(description="Audio files, directories or globs.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", description="Write <stem>_<number>_<label>.wav here.")
    ],
    label: Annotated[
        list[str] | None,
        typer.Option(description="Only the sections with this label. Repeat it for more."),
    ] = None,
    preview: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", description="Write <stem>_preview.wav, from the chorus."),
    ] = None,
    sections: Annotated[
        Path | None,
        typer.Option(
            description="Cut at these sections: a file, or a directory with one per song."
        ),
    ] = None,
    skip_profile: Annotated[
        Path | None, typer.Option(description="A single song's skip profile, for its preview.")
    ] = None,
    format: Annotated[str, typer.Option("--format", "-f", description="wav, flac or mp3.")] = "wav",
    overwrite: Overwrite = False,
    jobs: Jobs = -1,
) -> None:
    """Write songs' sections or previews as audio."""
    from msaf_skip.cutting import CutOptions, cut_files

    options = CutOptions(out, label or (), preview, sections, skip_profile, format, overwrite)
    outcomes = cut_files(inputs, options, jobs)
    report_failures(_handle_results(outcomes, lambda paths: print(*paths, sep="\n")))
