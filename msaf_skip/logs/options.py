"""The options that say how to read a log. The command line builds its flags from these fields."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from msaf_skip.errors import MsafSkipError

MS_PER_UNIT = {"ms": 1, "s": 1000}

_CHOICES = {"unit": (*MS_PER_UNIT,), "duration_unit": (*MS_PER_UNIT,), "decimal_mark": (".", ",")}
_RANGES = {
    "finish_within": (0, 60),
    "resolution": (0.1, 60),
    "video_duration": (1, 86_400),
    "views": (1, 10**12),
}


def _define_option(help_text: str, flag_type: type = str) -> Any:
    default = False if flag_type is bool else None
    return field(default=default, metadata={"help": help_text, "flag_type": flag_type})


@dataclass(frozen=True)
class LogOptions:
    """How to read logs. Catalogues store the field names, so those must not change."""

    track_column: str | None = _define_option("Your table's name for track_id.")
    position_column: str | None = _define_option("Your table's name for ms_played.")
    reason_column: str | None = _define_option(
        "Your table's name for reason_end, or a flag column that marks skips."
    )
    duration_column: str | None = _define_option("Your table's name for duration_ms.")
    start_column: str | None = _define_option(
        "Your table's name for start_ms, the position at which a play began."
    )
    plays_column: str | None = _define_option(
        "Your table's name for plays, the number of plays that a row stands for."
    )
    date_column: str | None = _define_option("Your table's name for date, or its timestamp.")
    region_column: str | None = _define_option("Your table's name for region.")
    id_column: str | None = _define_option(
        "Your table's name for event_id, which is unique to each play."
    )
    ignore_columns: Sequence[str] | None = _define_option(
        "Comma-separated columns that do not mean what their names suggest."
    )
    unit: str | None = _define_option("ms or s, if the position column's name does not say.")
    duration_unit: str | None = _define_option("ms or s, if it differs from the position's unit.")
    skip_values: Sequence[str] | None = _define_option(
        "Comma-separated end reasons that are skips."
    )
    all_skips: bool = _define_option("Every row of your table is a skip.", bool)
    finish_within: float | None = _define_option(
        "Without end reasons: a play that ends this many seconds early still finished.", float
    )
    resolution: float | None = _define_option(
        "Seconds between the positions that your table can hold, if over 0.1.", float
    )
    date_format: str | None = _define_option("As for strptime, such as %d/%m/%Y.")
    decimal_mark: str | None = _define_option(". or , for a file that does not show which.")
    video_id: str | None = _define_option("A YouTube video's track id; by default its file name.")
    video_duration: float | None = _define_option("A YouTube video's duration in seconds.", float)
    views: int | None = _define_option("A YouTube video's views; by default 10,000.", int)
    as_is: bool = _define_option("Count a log even if it looks misread or incomplete.", bool)
    as_new: bool = _define_option(
        "Add a log although its path, or its day and region, is already counted.", bool
    )

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Select the options from the `locals()` of a function that has all as parameters."""
        return cls(**{option.name: arguments[option.name] for option in fields(cls)})

    def __post_init__(self) -> None:
        for name in ("skip_values", "ignore_columns"):
            if (values := getattr(self, name)) is not None:
                values = values.split(",") if isinstance(values, str) else values
                normalized = sorted({str(value).strip().lower() for value in values})
                object.__setattr__(self, name, normalized)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise MsafSkipError(f"{name}={value!r} must be {' or '.join(map(repr, choices))}")
        for name, (minimum, maximum) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not minimum <= value <= maximum:
                raise MsafSkipError(f"{name}={value:g} must be from {minimum:g} to {maximum:g}")

    def to_dict(self) -> dict[str, Any]:
        """Return the options that were set and that affect the counts."""
        options = asdict(replace(self, id_column=None, as_is=False, as_new=False))
        return {
            name: value
            for name, value in options.items()
            if value is not None and value is not False
        }
