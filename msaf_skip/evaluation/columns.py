"""The table's columns, and the scores published by Montecchio, Roy and Pachet (2020).

Those are from Table 1 of doi:10.1371/journal.pone.0239418.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import pandas as pd

from msaf_skip.errors import make_invalid_choice_error


class ScoreColumn(NamedTuple):
    title: str
    meaning: str


SCORES = {
    "HR.5F": ScoreColumn("HR 0.5 s", "hit-rate F within 0.5 s, trimmed"),
    "HR3F": ScoreColumn("HR 3 s", "hit-rate F within 3 s, trimmed"),
    "HR.5F_untrimmed": ScoreColumn("HR 0.5 s untrimmed", "hit-rate F within 0.5 s, with both ends"),
    "HR3F_untrimmed": ScoreColumn("HR 3 s untrimmed", "hit-rate F within 3 s, with both ends"),
    "HitRate_wt0.5F": ScoreColumn("HitRate 0.5 s", "hit-rate F within 0.5 s, trimmed, beta 0.58"),
    "HitRate_wt3F": ScoreColumn("HitRate 3 s", "hit-rate F within 3 s, trimmed, beta 0.58"),
    "inner_0.5F": ScoreColumn("Inner F 0.5 s", "inner F within 0.5 s, beta 0.58"),
    "inner_3F": ScoreColumn("Inner F 3 s", "inner F within 3 s, beta 0.58"),
    "pairwise_F": ScoreColumn("Pairwise F", "pairwise frame clustering F"),
    "V_measure": ScoreColumn("V-measure", "V-measure of the frames' groups"),
    "NCE_F": ScoreColumn("NCE F", "F of the normalised conditional entropies"),
    "label_accuracy": ScoreColumn(
        "Label accuracy", "fraction of the time with the correct function"
    ),
    "L_measure": ScoreColumn("L-measure", "L-measure over both levels"),
    "beat_F": ScoreColumn("Beat F", "beat F within 70 ms"),
    "downbeat_F": ScoreColumn("Downbeat F", "downbeat F within 70 ms"),
}
PUBLISHED = {
    "paper_wt0.5F": ScoreColumn("Paper 0.5 s", "HitRate within 0.5 s, as published"),
    "paper_wt3F": ScoreColumn("Paper 3 s", "HitRate within 3 s, as published"),
}
COLUMNS = SCORES | PUBLISHED

FOLD_COUNT = 5

# The prefixes of `trained_on` for the systems that were fitted to the scored tracks.
CROSS_VALIDATION_NOTICE = f"the other folds of this data set ({FOLD_COUNT}-fold cross-validation)"
GRID_SEARCH_NOTICE = "these tracks: a grid search"

_DEFAULT_COLUMNS = ("HR.5F", "HR3F", "inner_0.5F", "inner_3F", "pairwise_F", "label_accuracy")
_PAPER_COLUMNS = ("inner_0.5F", "inner_3F", "HitRate_wt0.5F", "HitRate_wt3F", *PUBLISHED)
_BEAT_COLUMNS = ("beat_F", "downbeat_F")

# On their TOP100 set: structural at 0.5 s and 3 s, then extended at 0.5 s and 3 s.
_PUBLISHED_SCORES = {
    "baseline": (0.053, 0.273, 0.079, 0.372),
    "foote": (0.085, 0.415, 0.127, 0.511),
    "olda": (0.158, 0.504, 0.217, 0.609),
    "scluster": (0.126, 0.354, 0.170, 0.474),
    "sf": (0.106, 0.425, 0.165, 0.502),
    "ten": (0.152, 0.536, 0.190, 0.607),
    "skipprofile-nn": (0.245, 0.630, 0.278, 0.636),
    "audio-nn-salami": (0.226, 0.464, 0.287, 0.522),
    "audio-nn-skip-profiles": (0.259, 0.560, 0.307, 0.638),
    "audio-nn-finetune": (0.311, 0.575, 0.373, 0.658),
}
PAPER_ROWS = tuple(_PUBLISHED_SCORES)


def parse_score_names(requested: Sequence[str] | str | None) -> list[str]:
    """Validate names of scores, or "all". Each string may hold several, separated by commas."""
    texts = [requested] if isinstance(requested, str) else requested or ()
    names = [name for text in texts for name in text.replace(",", " ").split()]
    expansions = {name.lower(): [name] for name in COLUMNS} | {"all": list(COLUMNS)}
    for name in names:
        if name.lower() not in expansions:
            raise make_invalid_choice_error("score", name, [*COLUMNS, "all"])
    return list(dict.fromkeys(column for name in names for column in expansions[name.lower()]))


def select_score_columns(available: Collection[str], requested: Collection[str]) -> list[str]:
    """Return the `requested` columns that are `available` or, if there are none, the defaults."""
    if columns := [name for name in requested if name in available]:
        return columns
    # Tables of format 1 have only the paper's columns.
    is_paper_table = "HR3F" not in available or any(name in available for name in PUBLISHED)
    defaults = _PAPER_COLUMNS if is_paper_table else _DEFAULT_COLUMNS
    return [name for name in (*defaults, *_BEAT_COLUMNS) if name in available]


def add_published_scores(summary: pd.DataFrame) -> pd.DataFrame:
    """Add the paper's scores to the rows that are named after its algorithms."""
    published = pd.DataFrame(
        [
            (algorithm, level, *pair)
            for algorithm, scores in _PUBLISHED_SCORES.items()
            for level, pair in (("structural", scores[:2]), ("extended", scores[2:]))
        ],
        columns=["algorithm", "level", *PUBLISHED],
    )
    return summary.merge(published, how="left", on=["algorithm", "level"])
