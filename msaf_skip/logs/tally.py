"""The summary of a run: what was counted, and what was not."""

from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from msaf_skip.skips.histogram import MIN_SKIPS


@dataclass(frozen=True)
class Tally:
    """What was counted. For a catalogue, the first five cover all that it now holds.

    In a notebook it displays as a table.

    Attributes
    ----------
    profiles, streams, skips : int
        Of the profiles that have `min_streams`.
    too_few_streams : int
        The number of other profiles.
    most_skips : int
        The largest skip count of a profile.
    dropped : dict
        The number of rows that were not counted, by reason.
    unknown_reasons : int
        Plays whose end reason is unknown. They count as streams, but not as skips.
    inputs, repeated : list of path
        The files that were found, and those that were skipped since their content was counted.
    odd_durations : int
        Plays whose duration is over 5 s from their track's median.
    taken_out : int
        The number of earlier logs that were removed or replaced.
    holds_hidden : bool
        Whether the output keeps the counts of the profiles with too few streams.
    unknown_durations : int
        Tracks with no duration and no finished play. Their profiles stop at the last play.
    cutoff_seconds : int or None
        A time before which the logs seem to omit plays.
    deleted : list of path
        Profile files of an earlier run that were deleted for having too few streams.
    """

    profiles: int
    streams: int
    skips: int
    too_few_streams: int
    most_skips: int
    dropped: dict[str, int] = field(default_factory=dict)
    unknown_reasons: int = 0
    inputs: list[Path] = field(default_factory=list)
    repeated: list[Path] = field(default_factory=list)
    odd_durations: int = 0
    taken_out: int = 0
    holds_hidden: bool = False
    unknown_durations: int = 0
    cutoff_seconds: int | None = None
    deleted: list[Path] = field(default_factory=list)

    @property
    def notes(self) -> list[str]:
        """What a user should know about the counts, in sentences."""
        notes = [f"Skipped {path}: its content is already counted" for path in self.repeated]
        if self.taken_out:
            notes.append(f"Took out the counts of {self.taken_out:,} earlier logs")
        notes += [f"Dropped {count:,} rows: {reason}" for reason, count in self.dropped.items()]
        if self.unknown_reasons:
            notes.append(
                f"{self.unknown_reasons:,} plays have an unknown end reason, and count as streams "
                "but not as skips; for your own table, see skip_values="
            )
        if self.odd_durations:
            notes.append(
                f"{self.odd_durations:,} plays state another duration than their track's median, "
                "which its profile has"
            )
        if self.unknown_durations:
            notes.append(
                f"{self.unknown_durations:,} tracks have no duration and no finished play, so "
                "their profiles stop at the last play and may be shorter than the track"
            )
        if self.cutoff_seconds:
            notes.append(
                f"No skip is in the first {self.cutoff_seconds} s. If the logs omit short plays, "
                "the stream counts are too low and the openings show no losses"
            )
        if self.too_few_streams:
            notes.append(f"Left out {self.too_few_streams:,} profiles with too few streams")
        if self.deleted:
            notes.append(f"Deleted {len(self.deleted):,} earlier profiles with too few streams")
        if self.holds_hidden:
            notes.append(
                "This catalogue keeps their counts for later logs. To share it, make a copy "
                "without them: give it as the input, with a new output"
            )
        if self.profiles and self.most_skips < MIN_SKIPS:
            notes.append(
                f"Too few skips to find boundaries: the most in any profile is {self.most_skips}, "
                f"and one needs at least {MIN_SKIPS}. That takes many listeners' logs"
            )
        return notes

    def _repr_html_(self) -> str:
        counts = {"profiles": self.profiles, "streams": self.streams, "skips": self.skips}
        header = "".join(f"<th>{name}</th>" for name in counts)
        cells = "".join(f"<td>{count:,}</td>" for count in counts.values())
        notes = "".join(f"<li>{escape(note)}</li>" for note in self.notes)
        return f"<table><tr>{header}</tr><tr>{cells}</tr></table><ul>{notes}</ul>"
