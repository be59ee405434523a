"""A catalogue's header: JSON in the Parquet metadata, with a record of each counted log."""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from msaf_skip.errors import MsafSkipError, require_known_version
from msaf_skip.util.types import Array

FORMAT_VERSION = 3

type RegionsByDay = dict[str, list[str]]
"""The regions of each ISO date. An empty list means that the log has no region column."""


@dataclass(frozen=True, eq=False)
class RowSample:
    """A bottom-k sketch of a log's row hashes, as `logs.signatures` computes them.

    Attributes
    ----------
    key : str
        What identifies a row besides its track and position: "timestamp", "id" or "row_id".
    discriminator : str or None
        The kind of id in the low bits of each hash, which tells simultaneous plays apart.
    limit : int
        The sample has every hash of the log that is under this value.
    hashes : array of int64
        Sorted and unique.
    period : tuple of int, or None
        The first and last Unix time of the sampled rows.
    times : array or None
        The Unix time of each hash. It is never stored.
    """

    key: str
    discriminator: str | None
    limit: int
    hashes: Array
    period: tuple[int, int] | None = None
    times: Array | None = None

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "times"}
        return fields | {"hashes": base64.b64encode(self.hashes.astype("<i8").tobytes()).decode()}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        hashes = np.frombuffer(base64.b64decode(fields["hashes"]), "<i8")
        return replace(cls(**fields), hashes=hashes)


@dataclass(frozen=True)
class LogSignature:
    """What later logs are compared with, to detect plays that would be counted twice."""

    days: RegionsByDay = field(default_factory=dict)
    sample: RowSample | None = None


@dataclass(frozen=True)
class CountedLog:
    """A catalogue's record of one log.

    Attributes
    ----------
    partition : int
        The rows with this `part` hold its counts, perhaps with those of other logs.
    path_hashes : list of str
        Hashes of the log's path.
    options : dict
        The `LogOptions` with which it was read.
    signatures : list of LogSignature
        Those of all the logs that entered its partition with it. Only the first log has them.
    history_hashes : list of int
        Hashes of some plays of a personal export, which a later export would repeat.
    is_unverifiable : bool
        Whether its row hashes were omitted in a copy, and it has no days to compare instead.
    """

    partition: int
    path_hashes: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    signatures: list[LogSignature] = field(default_factory=list)
    history_hashes: list[int] = field(default_factory=list)
    is_unverifiable: bool = False

    def omit_row_hashes(self) -> CountedLog:
        """Return the record for a copy: a hash lets its reader confirm a guess at one play."""
        is_unverifiable = bool(self.history_hashes) or any(
            signature.sample and not signature.days for signature in self.signatures
        )
        return replace(
            self,
            signatures=[LogSignature(signature.days) for signature in self.signatures],
            history_hashes=[],
            is_unverifiable=self.is_unverifiable or is_unverifiable,
        )

    def to_dict(self) -> dict[str, Any]:
        signatures = [
            {"days": signature.days, "sample": signature.sample and signature.sample.to_dict()}
            for signature in self.signatures
        ]
        return vars(self) | {"signatures": signatures}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        signatures = [
            LogSignature(
                dict(stored["days"]), stored["sample"] and RowSample.from_dict(stored["sample"])
            )
            for stored in fields["signatures"]
        ]
        return replace(cls(**fields), partition=int(fields["partition"]), signatures=signatures)


@dataclass(frozen=True)
class CatalogueHeader:
    """A catalogue's metadata.

    Attributes
    ----------
    by : list of str
        The columns that it is counted by: "date", "region", and any others of the logs.
    min_streams : int
        Readers skip profiles with fewer streams. Their counts stay, for later logs to add to.
    sources : dict
        The counted logs by the hash of their content, oldest first.
    is_copy : bool
        Whether it was made for sharing, without the counts that `min_streams` suppresses.
    """

    by: list[str] = field(default_factory=list)
    min_streams: int = 0
    sources: dict[str, CountedLog] = field(default_factory=dict)
    is_copy: bool = False

    def to_json(self) -> str:
        """Return the header as JSON. That of a copy has no log's path, days or row hashes."""
        sources = self.sources
        if self.is_copy:
            partition = get_partition_id(sources)
            sources = {
                content_hash: CountedLog(partition, options=log.options)
                for content_hash, log in sources.items()
            }
        stored = {content_hash: log.to_dict() for content_hash, log in sources.items()}
        return json.dumps({"format_version": FORMAT_VERSION, **vars(self), "sources": stored})


def parse_header(document: bytes, file: Path) -> tuple[CatalogueHeader, int]:
    """Return a stored header of any format, and the version of that format."""
    try:
        fields = json.loads(document)
        version = fields.pop("format_version")
        require_known_version(file, "catalogue", version, FORMAT_VERSION)
        stored = fields.pop("sources")
        if version == 1:
            sources = _migrate_format_1(stored, fields.pop("marks"))
        else:
            parse_log = _migrate_format_2 if version == 2 else CountedLog.from_dict
            sources = {content_hash: parse_log(log) for content_hash, log in stored.items()}
        by = [str(name) for name in fields.pop("by")]
        return CatalogueHeader(by, int(fields.pop("min_streams")), sources, **fields), version
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise MsafSkipError(f"{file}: the catalogue's header is damaged") from error


def get_partition_id(content_hashes: Iterable[str]) -> int:
    """Number a partition after its first log, so that catalogues merge without renumbering."""
    return int(next(iter(content_hashes), "")[:15] or "0", 16)


def _migrate_format_1(
    stored: dict[str, dict[str, Any]], history_hashes: list[int]
) -> dict[str, CountedLog]:
    """Format 1 has all its logs in one partition, and a hash of each file name for its path."""
    sources: dict[str, CountedLog] = {}
    for content_hash, log in stored.items():
        options = {name: value for name, value in log.items() if name not in ("name", "size")}
        sources[content_hash] = CountedLog(
            get_partition_id(stored),
            [log["name"]],
            options,
            history_hashes=[] if sources else history_hashes,
        )
    return sources


def _migrate_format_2(log: dict[str, Any]) -> CountedLog:
    """Format 2 has the date and region of only one of a log's rows."""
    group, signatures = log["group"], []
    if "date" in group:
        signatures = [LogSignature({group["date"]: [group["region"]] if "region" in group else []})]
    return CountedLog(int(log["part"]), log["places"], log["options"], signatures, log["marks"])
