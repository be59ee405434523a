"""The package's exception, and the builders of messages that several modules share."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class MsafSkipError(Exception):
    """A problem that the user can fix. The message names the file and the cause, in one line."""


def format_truncated_list(items: Iterable[object], limit: int = 3, separator: str = ", ") -> str:
    """Return "a, b, c and 4 more"."""
    texts = list(map(str, items))
    suffix = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return separator.join(texts[:limit]) + suffix


def make_invalid_choice_error(kind: str, value: object, choices: Collection[str]) -> MsafSkipError:
    """Return the error for a name that is none of `choices`, with the closest match."""
    matches = get_close_matches(str(value).lower(), choices, n=1)
    suggestion = f" (did you mean {matches[0]!r}?)" if matches else ""
    return MsafSkipError(f"unknown {kind} {value!r}{suggestion}; choose from {', '.join(choices)}")


def require_known_version(path: object, kind: str, version: object, latest: int) -> None:
    """Reject a stored file whose format version is invalid or later than `latest`."""
    if not isinstance(version, int | float) or version < 1:
        raise MsafSkipError(f"{path}: {version!r} is not the number of a {kind} format")
    if version not in range(1, latest + 1):
        raise MsafSkipError(f"{path}: {kind} format {version} needs a newer msaf_skip")
