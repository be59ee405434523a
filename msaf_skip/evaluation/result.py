"""The result of `table1`, and its stored form, `table1.json`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from msaf_skip.errors import MsafSkipError, require_known_version
from msaf_skip.evaluation.estimates import deserialize_estimate, serialize_estimate
from msaf_skip.evaluation.significance import compare_systems
from msaf_skip.segmentation import Segmentation
from msaf_skip.util.files import PathLike, require_file

FORMAT_VERSION = 2


@dataclass(frozen=True)
class LeftOut:
    """A track or row that the table omits. `failed` is False if it only lacked an input."""

    kind: str
    name: str
    reason: str
    failed: bool = False

    def __str__(self) -> str:
        return f"{self.kind} {self.name} is left out: {self.reason}"


@dataclass(frozen=True, eq=False)
class Table1:
    """The scores of several systems on one data set.

    Attributes
    ----------
    dataset : Path
        The data set's directory.
    summary : DataFrame
        The rows of `table1.csv`: one for each level and system.
    per_track : DataFrame
        The rows of `per_track.csv`: one for each track, level and system.
    estimates : dict
        A `Segmentation` by track id and then by system name. `table1.json` omits the curves.
    left_out : list of LeftOut
        The tracks and rows that were omitted, with the reasons.
    warnings : list of str
        Possible problems with the tracks that were scored.
    note : str
        The caller's caption, such as where the songs came from.
    annotator : int
        The index of the annotator whose references were used.
    versions : dict
        The version of each library that the scores depend on, including MSAF.
    scores : list of str
        The columns that the printed and typeset tables show; empty for the defaults.
    seed : int
        The seed of the intervals and p-values.
    """

    dataset: Path
    summary: pd.DataFrame
    per_track: pd.DataFrame
    estimates: dict[str, dict[str, Segmentation]]
    left_out: list[LeftOut]
    warnings: list[str]
    note: str
    annotator: int
    versions: dict[str, str]
    scores: list[str] = field(default_factory=list)
    seed: int = 0

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        """The rows of `comparisons.csv`: one for each level, score and pair of systems.

        `mean_difference` is `first` minus `second` over the `n_tracks` that both have, with its 95%
        interval from `low` to `high`. `p_raw` is from a paired permutation test, and `p_corrected`
        is Holm-corrected over the pairs of that level and score. `better` is the significantly
        better system, or "".
        """
        return compare_systems(self.per_track, self.seed)

    def to_json(self) -> str:
        """Return the content of `table1.json`."""
        document = {spec.name: getattr(self, spec.name) for spec in fields(self)} | {
            "format_version": FORMAT_VERSION,
            "dataset": str(self.dataset),
            "summary": _serialize_frame(self.summary),
            "per_track": _serialize_frame(self.per_track),
            "estimates": {
                track_id: {
                    algorithm: serialize_estimate(estimate)
                    for algorithm, estimate in estimates.items()
                }
                for track_id, estimates in self.estimates.items()
            },
            "left_out": list(map(asdict, self.left_out)),
        }
        return json.dumps(document)


def read_table1(folder: PathLike) -> Table1:
    """Open the result that `table1` wrote to its output directory.

    Parameters
    ----------
    folder : path
        The directory that contains `table1.json`.

    Returns
    -------
    Table1

    Examples
    --------
    >>> read_table1("results").comparisons.query("score == 'HR3F'")  # doctest: +SKIP
    """
    path = require_file(Path(folder) / "table1.json")
    try:
        stored = json.loads(path.read_bytes())
        require_known_version(path, "table", stored.pop("format_version"), FORMAT_VERSION)
        parsed = {
            "dataset": Path(stored["dataset"]),
            "summary": pd.DataFrame(stored["summary"]),
            "per_track": pd.DataFrame(stored["per_track"]),
            "estimates": {
                track_id: {
                    algorithm: deserialize_estimate(estimate)
                    for algorithm, estimate in estimates.items()
                }
                for track_id, estimates in stored["estimates"].items()
            },
            "left_out": [LeftOut(**entry) for entry in stored["left_out"]],
        }
        return Table1(**stored | parsed)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise MsafSkipError(f"{path}: not a result of msaf-skip table1") from error


def find_msaf_version(estimates: Mapping[str, Mapping[str, Segmentation]]) -> str | None:
    """Return the version of MSAF that computed any of `Table1.estimates`, or None."""
    versions = (
        estimate.provenance.get("msaf_version")
        for by_system in estimates.values()
        for estimate in by_system.values()
    )
    return next(filter(None, versions), None)


def _serialize_frame(frame: pd.DataFrame) -> dict[str, list[Any]]:
    """Return the columns as lists. JSON has no NaN, so missing values become None."""
    return frame.astype(object).where(frame.notna(), None).to_dict("list")
