"""Column names as words, and the time units that they state. Shared by every table reader."""

import re

UNIT_PATTERNS = {"ms": "ms|msecs?|millis|milliseconds", "s": "s|secs?|seconds"}
"""For each time unit, a regular expression of the words that name it."""

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# As in "durationms" or "startinseconds". The "s" of a plural is no unit.
_TIME_WORD = "duration|length|start|position|offset"


def split_column_name(name: str) -> list[str]:
    """Return the words of a column name in lower case, without digits or punctuation.

    >>> split_column_name("startTime (ms)")
    ['start', 'time', 'ms']
    """
    return [word.lower() for word in _WORD.findall(name)]


def parse_time_unit(name: str) -> str | None:
    """Return the key of `UNIT_PATTERNS` that a column name states, if any.

    >>> parse_time_unit("track_duration_ms"), parse_time_unit("position")
    ('ms', None)
    """
    words = split_column_name(name)
    for unit, spellings in UNIT_PATTERNS.items():
        pattern = f"{spellings}|.*({_TIME_WORD})(in)?(?!s$)({spellings})"
        if any(re.fullmatch(pattern, word) for word in words):
            return unit
    return None
