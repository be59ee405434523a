"""Text conventions that several packages share: name comparison and formula-safe CSV."""

import unicodedata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


def normalize_name(name: str) -> str:
    """Return the key under which file names and ids compare equal: case-folded NFC."""
    return unicodedata.normalize("NFC", name).casefold()


def escape_formula[Value](value: Value) -> Value | str:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def format_csv(frame: pd.DataFrame, **csv_options: Any) -> str:
    """Return `frame` as CSV without its index. Text cells and headers cannot run as formulas."""
    escaped = frame.copy(deep=False)
    for column in frame.select_dtypes(["object", "string", "category"]):
        escaped[column] = frame[column].map(escape_formula)
    escaped = escaped.rename(columns=escape_formula)
    return escaped.to_csv(index=False, lineterminator="\n", **csv_options)
