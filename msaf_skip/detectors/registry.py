"""The table of detectors. To add one, write a module with `detect` and give it a row.

A module has ``detect(song, options, weights) -> Segmentation``. One that labels given sections also
has ``label(song, times, options, weights) -> Segmentation``. If `detect` is the composition of
``run_network(song, options, weights)`` and ``decode_sections(outputs, options)``, the network runs
only once when `n_segments` is distributed over the pieces of an album.

Another package adds a row with an entry point in the group `ENTRY_POINTS`, which names a function
from a path to boundary times.
"""

import re
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from msaf_skip.errors import MsafSkipError, make_invalid_choice_error
from msaf_skip.util.cache import hash_code

ENTRY_POINTS = "msaf_skip.detectors"
INPUT_KINDS = ("audio", "skip_profile", "analysis")
"""The attributes of a `Track` that a detector may need."""

_MSAF_IDS = frozenset(
    "cbm cc cnmf cnn example fmc2d foote gt interface levy olda scluster sf siplca vmo".split()
)


@dataclass(frozen=True)
class Detector:
    """A row of the table. `needs` is a subset of `INPUT_KINDS`."""

    id: str
    module_name: str
    needs: tuple[str, ...]
    trained: bool = True
    labels: bool = False
    hierarchical: bool = False
    tracks_beats: bool = False
    entry_point: EntryPoint | None = None

    @property
    def added(self) -> bool:
        """Whether another package added it."""
        return self.entry_point is not None

    @property
    def module(self) -> Any:
        """The code, imported on first use so that listing the ids loads no library."""
        module = import_module(f"msaf_skip.detectors.{self.module_name}")
        return module.AddedDetector(self.entry_point) if self.entry_point else module

    @property
    def code_hash(self) -> str:
        package_hash = hash_code("audio", "detectors", "skips")
        return package_hash + self.module.code_hash if self.added else package_hash


DETECTORS = {
    detector.id: detector
    for detector in (
        Detector("baseline", "baseline", (), trained=False),
        Detector("ten", "echo_nest", ("analysis",), trained=False),
        Detector("skipprofile-nn", "skipprofile_nn", ("skip_profile",)),
        Detector("audio-nn-salami", "audio_nn", ("audio",)),
        Detector("audio-nn-skip-profiles", "audio_nn", ("audio",)),
        Detector("audio-nn-finetune", "audio_nn", ("audio",)),
        Detector(
            "structure-nn",
            "structure.structure_nn",
            ("audio",),
            labels=True,
            hierarchical=True,
            tracks_beats=True,
        ),
        Detector(
            "structure-skip-nn",
            "structure.structure_skip_nn",
            ("audio", "skip_profile"),
            hierarchical=True,
            tracks_beats=True,
        ),
    )
}
DEFAULT_ALGORITHM = "structure-nn"


def find_detector(algorithm: str) -> Detector:
    if algorithm not in DETECTORS:
        raise make_invalid_choice_error("algorithm", algorithm, DETECTORS)
    return DETECTORS[algorithm]


def select_algorithm(given_kinds: Collection[str]) -> str:
    """Return the detector that reads the most of `given_kinds`, and all of them except audio."""
    given = set(given_kinds)
    candidates = [
        detector
        for detector in (DETECTORS[DEFAULT_ALGORITHM], *DETECTORS.values())
        if given - {"audio"} <= set(detector.needs) <= given
    ]
    if not candidates:
        raise MsafSkipError("no algorithm reads both skip_profile= and analysis=; pass only one")
    return max(candidates, key=lambda detector: len(detector.needs)).id


def list_unused_inputs(algorithm: str, given_kinds: Iterable[str]) -> list[str]:
    """Return those of `given_kinds`, except audio, that the detector does not read."""
    return [kind for kind in given_kinds if kind not in ("audio", *find_detector(algorithm).needs)]


def add_installed_detectors() -> None:
    """Give each entry point a row. None is imported here, so a broken one stops no other."""
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        if entry.name in {*DETECTORS, *_MSAF_IDS} or not re.fullmatch(r"[^\W_][\w-]*", entry.name):
            warnings.warn(
                f"the detector {entry.value} is ignored: its id, {entry.name!r}, "
                "is already in use, or is not letters, digits, hyphens and underscores",
                stacklevel=2,
            )
        else:
            row = Detector(entry.name, "external", ("audio",), trained=False, entry_point=entry)
            DETECTORS[entry.name] = row


add_installed_detectors()
