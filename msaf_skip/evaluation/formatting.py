"""The table and its notes as CSV, Markdown, LaTeX and terminal text."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import pandas as pd

from msaf_skip.errors import format_truncated_list
from msaf_skip.evaluation.columns import (
    COLUMNS,
    CROSS_VALIDATION_NOTICE,
    GRID_SEARCH_NOTICE,
    PAPER_ROWS,
    PUBLISHED,
    SCORES,
    select_score_columns,
)
from msaf_skip.evaluation.result import Table1, find_msaf_version
from msaf_skip.evaluation.significance import (
    DECIMALS,
    HUMAN,
    MIN_SONGS,
    find_best_scores,
    select_eligible_rows,
)
from msaf_skip.evaluation.systems import RETRAINED_NOTICE
from msaf_skip.util.files import lock_file
from msaf_skip.util.overwrite_guard import OverwriteGuard
from msaf_skip.util.text import format_csv

CACHE_DIRECTORY_NAME = "table1_cache"

_INNER_F_NOTE = "Inner F (beta 0.58) ignores boundaries within 2 s of either end of a track."
_EDGE_BOUNDARY_NOTE = (
    "The trimmed hit rates drop only the first and the last boundary, so they count the false "
    "edge boundaries that MSAF adds to its algorithms' estimates."
)
_MAX_ITEMS_SHOWN = 10
_PRINTED_INTERVAL_COUNT = 2  # More would not fit a terminal
# The directories in an error message, which a shared table should not reveal.
_DIRECTORIES = re.compile(r"^.*?[/\\](?=[^/\\]*: )|(?<= )(?:\w:)?\S*[/\\](?=[^\s/\\]+\.\w+)")

_LATEX_SYMBOLS = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\N{MINUS SIGN}": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "→": r"$\to$",
    **{
        unicodedata.lookup(f"GREEK SMALL LETTER {name.replace('lambda', 'lamda')}"): f"$\\{name}$"
        for name in "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi "
        "rho sigma tau upsilon phi chi psi omega".split()
    },
}
# What pdfLaTeX typesets with its default font encoding, besides ASCII.
_LATEX_CHARACTERS = frozenset("ßæÆœŒøØłŁ–—‘’“”…°±×§©")  # noqa: RUF001
_LATEX_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


@dataclass(frozen=True)
class _Cell:
    """One formatted score. `coverage` is "(n=2)" if it covers fewer tracks than its row."""

    mean: str
    interval: str
    coverage: str
    is_best: bool


@dataclass(frozen=True)
class _TableRow:
    """One row of the summary, formatted but not escaped."""

    name: str
    level: str
    track_count: int
    trained_on: str
    has_training_overlap: bool
    cells: list[_Cell]

    @property
    def flagged_name(self) -> str:
        return self.name + " (!)" * self.has_training_overlap


def list_table_paths(directory: Path) -> list[Path]:
    return [directory / name for name in _FORMATTERS]


def write_table1(table: Table1, directory: Path, guard: OverwriteGuard) -> None:
    """Write every format of the table. Of two concurrent runs, one run's files remain."""
    texts = {directory / name: formatter(table) for name, formatter in _FORMATTERS.items()}
    with lock_file(directory / CACHE_DIRECTORY_NAME / "lock", "lock"):
        guard.check_writable(*texts)
        for path, text in texts.items():
            guard.write_text(path, text)


def format_text(table: Table1) -> str:
    """Return the table for a terminal, with the significance of each score's best system."""
    scores = select_score_columns(table.summary.columns, table.scores)
    blocks = [[format_caption(table)]]
    for heading, rows in _group_rows_by_level(table, scores):
        cells = [
            [
                f"{cell.mean}{'*' if cell.is_best else ' '}"
                + f" {cell.interval}" * (index < _PRINTED_INTERVAL_COUNT)
                + f" {cell.coverage}" * bool(cell.coverage)
                for index, cell in enumerate(row.cells)
            ]
            for row in rows
        ]
        names = [row.flagged_name for row in rows]
        frame = pd.DataFrame(cells, index=names, columns=pd.Index(scores, name=heading))
        padded = frame.apply(lambda column: column.str.ljust(column.str.len().max()))
        blocks.append(list(map(str.rstrip, padded.to_string(justify="left").splitlines())))
    blocks += [
        _format_significance(table, scores),
        format_training_notes(table),
        ["* marks the best algorithm.", *format_footnotes(table, scores)],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def format_markdown(table: Table1) -> str:
    """Return the table with the requested scores or, by default, all of them."""
    scores = select_score_columns(table.summary.columns, table.scores or list(COLUMNS))
    header = ["algorithm", "level", "n_tracks", *scores, "trained_on"]
    grid = [header, ["---"] * len(header)]
    for row in _build_rows(table, scores):
        cells = [
            f"{f'**{cell.mean}**' if cell.is_best else cell.mean} {cell.interval} {cell.coverage}"
            for cell in row.cells
        ]
        keys = [_escape_markdown(row.flagged_name), row.level, str(row.track_count)]
        grid.append([*keys, *map(str.strip, cells), _escape_markdown(row.trained_on)])
    lines = [f"| {' | '.join(cells)} |" for cells in grid]
    notes = [f"- {_escape_markdown(note)}" for note in format_footnotes(table, scores)]
    return "\n".join([_escape_markdown(format_caption(table)), "", *lines, "", *notes, ""])


def format_latex(table: Table1) -> str:
    """Return a float that spans both columns of a paper. It requires booktabs and graphicx.

    Its notes omit file names, error messages and licences, which the other formats have.
    """
    scores = select_score_columns(table.summary.columns, table.scores)
    body = []
    for heading, rows in _group_rows_by_level(table, scores):
        body += [r"\midrule", rf"\multicolumn{{{len(scores) + 1}}}{{l}}{{\emph{{{heading}}}}} \\"]
        for row in rows:
            # Without the braces, a leading [ or * would be an argument of the preceding \\.
            name = f"{{{_escape_latex(row.name)}}}" + r"$^\dagger$" * row.has_training_overlap
            body.append(" & ".join([name, *map(_format_latex_cell, row.cells)]) + r" \\")
    notes = _escape_latex(" ".join(_format_publication_notes(table, scores)))
    if table.summary["n_in_training"].any():
        notes += r" $^\dagger$Trained on some of these tracks, so its scores are optimistic."
    lines = [
        r"% \usepackage{booktabs,graphicx}",
        r"\begin{table*}",
        rf"\caption{{{_escape_latex(format_caption(table))}}}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        "% Scaled only if it is wider than the page.",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * len(scores)}}}",
        r"\toprule",
        " & ".join(["Algorithm", *(COLUMNS[name].title for name in scores)]) + r" \\",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\par\smallskip\parbox{{\linewidth}}{{\scriptsize {notes}}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def format_caption(table: Table1) -> str:
    subject = "Music structure" if "inner_3F" in table.summary else "Beat tracking"
    return f"{subject} scores on {table.dataset.resolve().name}. {table.note}".strip()


def format_footnotes(table: Table1, scores: Collection[str] | None = None) -> list[str]:
    """Return the notes that apply to `scores`, by default to all of the table's."""
    scores = list(table.summary.columns) if scores is None else scores
    notes = _format_method_notes(table, scores)
    if _INNER_F_NOTE in notes:
        notes[notes.index(_INNER_F_NOTE)] += f" {_EDGE_BOUNDARY_NOTE}"
    overlap = table.per_track[table.per_track["in_training"]]
    for algorithm, rows in overlap.groupby("algorithm", sort=False):
        track_ids = list(rows["track_id"].unique())
        notes.append(
            f"(!) {algorithm} trained on {len(track_ids)} of these tracks, which inflates its "
            f"scores: {_format_names(track_ids, 'per_track.csv')}."
        )
    return notes + _format_omissions(table)


def format_training_notes(table: Table1) -> list[str]:
    algorithms = table.summary[table.summary["algorithm"] != HUMAN]
    return [
        f"{', '.join(rows['algorithm'].unique())} trained on: {trained_on}"
        for trained_on, rows in algorithms.groupby("trained_on", sort=False)
    ]


def _format_method_notes(table: Table1, scores: Collection[str]) -> list[str]:
    """Define the scores, and say which tracks they cover."""
    definitions = {
        ("HR",): "HR is mir_eval's hit-rate F at beta 1, trimmed unless marked otherwise.",
        ("HitRate",): "HitRate is MSAF's trimmed hit-rate F at beta 0.58.",
        ("inner",): _INNER_F_NOTE,
        ("beat", "downbeat"): "Beat scores are F-measures within 70 ms, without the first 5 s.",
        (
            "paper",
        ): "The paper columns are from Montecchio, Roy and Pachet (2020): their weights, on "
        "their TOP100 set. They compare with the HitRate columns in method only.",
    }
    notes = [
        note
        for prefixes, note in definitions.items()
        if any(name.startswith(prefixes) for name in scores)
    ]
    notes.append("Brackets hold 95% bootstrap intervals over songs.")
    if msaf_version := find_msaf_version(table.estimates):
        notes.append(f"MSAF's algorithms are those of MSAF {msaf_version}.")
    per_track = table.per_track
    if count := per_track["track_id"][per_track["algorithm"] == HUMAN].nunique():
        notes.append(f"{HUMAN} is the other annotator, on the {count} tracks that have two.")
    for level, rows in per_track.groupby("level", sort=False):
        total = rows["track_id"].nunique()
        titles_by_count: dict[int, list[str]] = {}
        for name in (name for name in scores if name in SCORES):
            count = rows["track_id"][rows[name].notna()].nunique()
            if 0 < count < total:
                titles_by_count.setdefault(count, []).append(SCORES[name].title)
        notes += [
            f"{', '.join(titles)}: only {count} of the {total} tracks at the {level} level have "
            "the required annotations."
            for count, titles in titles_by_count.items()
        ]
    return notes


def _format_publication_notes(table: Table1, scores: Collection[str]) -> list[str]:
    notes = _format_method_notes(table, scores)
    summary = table.summary.drop_duplicates("algorithm")
    trained_on = summary["trained_on"].str
    is_retrained = trained_on.startswith(RETRAINED_NOTICE) & summary["algorithm"].isin(PAPER_ROWS)
    for mask, note in (
        (trained_on.startswith(CROSS_VALIDATION_NOTICE), "Cross-validated on these tracks"),
        (trained_on.startswith(GRID_SEARCH_NOTICE), "Tuned on these tracks"),
        (is_retrained, "Reimplemented from Montecchio, Roy and Pachet (2020), and retrained"),
    ):
        if mask.any():
            notes.append(f"{note}: {', '.join(summary['algorithm'][mask])}.")
    if count := sum(entry.kind == "track" for entry in table.left_out):
        notes.append(f"{count} of the data set's tracks {'is' if count == 1 else 'are'} excluded.")
    return notes


def _format_significance(table: Table1, scores: Collection[str]) -> list[str]:
    """Say, for each score at the first level, whether the best system beats the second best."""
    level = table.summary["level"].iloc[0]
    eligible = select_eligible_rows(table.summary[table.summary["level"] == level])
    sentences, has_too_few_songs = [], False
    for score in (name for name in scores if name not in PUBLISHED):
        if len(top := eligible.dropna(subset=score).nlargest(2, score)["algorithm"].tolist()) < 2:
            continue
        rows = table.comparisons.groupby(["level", "score"]).get_group((level, score))
        (pair,) = rows[rows["first"].isin(top) & rows["second"].isin(top)].itertuples()
        if pair.n_songs < MIN_SONGS:
            has_too_few_songs = True
            continue
        mean, low, high = pair.mean_difference, pair.low, pair.high
        if pair.first != top[0]:
            mean, low, high = -mean, -high, -low
        outcome = "beats" if pair.better else "is not clearly better than"
        sentences.append(
            f"{score}: {top[0]} {outcome} {top[1]}: {mean:+z.3f} [{low:+z.3f}, {high:+z.3f}], "
            f"corrected p = {pair.p_corrected:.2g}."
        )
    if has_too_few_songs and not sentences:
        return [f"Too few songs for a significance test, which requires {MIN_SONGS}."]
    return sentences


def _format_omissions(table: Table1) -> list[str]:
    names_by_reason: dict[tuple[str, str], list[str]] = {}
    for entry in table.left_out:
        reason = _DIRECTORIES.sub("", entry.reason)
        names_by_reason.setdefault((entry.kind, reason), []).append(entry.name)
    notes = [
        f"Left out: {kind} {_format_names(names, 'left_out.csv')} ({reason})."
        for (kind, reason), names in names_by_reason.items()
    ]
    warnings = [_DIRECTORIES.sub("", warning) for warning in table.warnings]
    return [*_truncate_notes(notes, "left_out.csv"), *_truncate_notes(warnings, "table1.json")]


def _truncate_notes(notes: list[str], file_name: str) -> list[str]:
    excess = len(notes) - _MAX_ITEMS_SHOWN
    return notes[:_MAX_ITEMS_SHOWN] + [f"And {excess} more in {file_name}."] * (excess > 0)


def _format_names(names: list[str], file_name: str) -> str:
    suffix = f" in {file_name}" if len(names) > _MAX_ITEMS_SHOWN else ""
    return format_truncated_list(names, _MAX_ITEMS_SHOWN) + suffix


def _build_rows(table: Table1, scores: Sequence[str]) -> Iterator[_TableRow]:
    # From `per_track`, since the summary of an older table has no counts.
    counts = table.per_track.groupby(["level", "algorithm"]).count()
    records = table.summary.to_dict("records")
    for record, best_scores in zip(records, find_best_scores(table.summary), strict=True):
        name, level, track_count = record["algorithm"], record["level"], record["n_tracks"]
        cells = []
        for score in scores:
            mean, low, high = (record.get(score + suffix) for suffix in ("", "_low", "_high"))
            count = counts.loc[level, name].get(score, 0)
            cell = _Cell(
                mean="" if pd.isna(mean) else f"{mean:.{DECIMALS}f}",
                interval="" if pd.isna(low) else f"[{low:.2f}, {high:.2f}]",
                coverage=f"(n={count})" if 0 < count < track_count else "",
                is_best=score in best_scores,
            )
            cells.append(cell)
        has_overlap = bool(record["n_in_training"])
        yield _TableRow(name, level, track_count, record["trained_on"], has_overlap, cells)


def _group_rows_by_level(
    table: Table1, scores: Sequence[str]
) -> Iterator[tuple[str, list[_TableRow]]]:
    """Yield each level's heading and rows. A row with fewer tracks has its count in its name."""
    for level, group in groupby(_build_rows(table, scores), key=lambda row: row.level):
        total = table.per_track["track_id"][table.per_track["level"] == level].nunique()
        rows = [
            replace(row, name=f"{row.name} (n={row.track_count})")
            if row.track_count < total
            else row
            for row in group
        ]
        title = level.capitalize() if "inner_3F" in table.summary else "Beats"
        yield f"{title}, {total} track{'s' * (total > 1)}", rows


def _format_latex_cell(cell: _Cell) -> str:
    mean = rf"\textbf{{{cell.mean}}}" if cell.is_best else cell.mean or "--"
    details = f"{cell.interval.replace('0.', '.')} {cell.coverage}".strip()
    return mean + (rf"\,{{\tiny {details}}}" if details else "")


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return "".join(
        map(_escape_latex_character, unicodedata.normalize("NFC", " ".join(text.split())))
    )


def _escape_latex_character(character: str) -> str:
    """Return LaTeX for one character, or its code point if pdfLaTeX has no glyph for it."""
    if character in _LATEX_SYMBOLS:
        return _LATEX_SYMBOLS[character]
    if character in _LATEX_CHARACTERS or (character.isascii() and character.isprintable()):
        return character
    latex, *accents = list(unicodedata.normalize("NFD", character))
    if not (latex.isascii() and latex.isalpha()):
        return f"[U+{ord(character):04X}]"
    for accent in filter(_LATEX_ACCENTS.__contains__, accents):
        latex = f"\\{_LATEX_ACCENTS[accent]}{{{latex}}}"
    return latex


def _format_left_out_csv(table: Table1) -> str:
    rows = [(entry.kind, entry.name, entry.reason) for entry in table.left_out]
    return format_csv(pd.DataFrame(rows, columns=["kind", "name", "reason"]))


def _format_summary_csv(table: Table1) -> str:
    # The notes are columns, since a line below the table would break CSV readers.
    notes = [_INNER_F_NOTE, _EDGE_BOUNDARY_NOTE] if "inner_3F" in table.summary else []
    note = " ".join([table.note, *notes]).strip()
    return format_csv(table.summary.assign(msaf_version=table.versions["msaf"], note=note))


_FORMATTERS: dict[str, Callable[[Table1], str]] = {
    "per_track.csv": lambda table: format_csv(table.per_track),
    "comparisons.csv": lambda table: format_csv(table.comparisons),
    "left_out.csv": _format_left_out_csv,
    "table1.json": Table1.to_json,
    "table1.md": format_markdown,
    "table1.tex": format_latex,
    "table1.csv": _format_summary_csv,
}
