"""The options of a detector, and their validation."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from msaf_skip.errors import MsafSkipError
from msaf_skip.util.files import PathLike

MAX_SECTION_SECONDS = 86_400

# Each numeric option's type, minimum and maximum.
_RANGES: dict[str, tuple[Any, float, float]] = {
    "n_segments": (Integral, 1, 100_000),
    "min_duration": (Real, 0, MAX_SECTION_SECONDS),
    "sensitivity": (Real, 0, 1),
    "spacing": (Real, 0.1, MAX_SECTION_SECONDS),
    "bpm": (Real, 30, 300),
    "beats_per_bar": (Integral, 2, 7),
}


@dataclass(frozen=True)
class DetectorOptions:
    """Settings of one run.

    Attributes
    ----------
    weights : path or None
        A file from `msaf-skip train`, or a directory that contains ``<id>.safetensors``.
        None selects the shipped weights.
    n_segments : int or None
        Return this many sections, or as many as fit in the song.
    min_duration : float or None
        The shortest section, in seconds. None selects the detector's own.
    sensitivity : float
        From 0 (few boundaries) to 1 (many).
    hier : bool
        Also find the extended level.
    spacing : float
        Seconds between the boundaries of `baseline`.
    device : str
        "cpu", or a torch device such as "cuda", which needs the `train` extra.
    include_activations, include_embeddings : bool
        Keep the network's outputs, or its last layer, for every frame.
    bpm : float or None
        The approximate tempo, from 30 to 300, which resolves half and double time.
    beats_per_bar : int or None
        The metre, from 2 to 7. None estimates it.
    """

    weights: PathLike | None = None
    n_segments: int | None = None
    min_duration: float | None = None
    sensitivity: float = 0.5
    hier: bool = False
    spacing: float = 12.0
    device: str = "cpu"
    include_activations: bool = False
    include_embeddings: bool = False
    bpm: float | None = None
    beats_per_bar: int | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> DetectorOptions:
        """Select the options from the arguments of a function whose parameters have their names."""
        names = {field.name for field in fields(cls)} & arguments.keys()
        return cls(**{name: arguments[name] for name in names})

    def __post_init__(self) -> None:
        for name, (number_type, minimum, maximum) in _RANGES.items():
            value = getattr(self, name)
            if value is None and getattr(DetectorOptions, name) is None:
                continue
            if not (isinstance(value, number_type) and minimum <= value <= maximum):
                description = "an integer" if number_type is Integral else "a number"
                raise MsafSkipError(
                    f"{name}={value!r} must be {description} from {minimum} to {maximum}"
                )
