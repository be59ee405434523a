import pytest

from msaf_skip import MsafSkipError
from msaf_skip.errors import format_truncated_list, make_invalid_choice_error, require_known_version


def test_message_builders_format_their_values():
    assert format_truncated_list("abcde") == "a, b, c and 2 more"
    assert "did you mean 'json'?" in str(
        make_invalid_choice_error("format", "JSNO", ["lab", "json"])
    )
    with pytest.raises(MsafSkipError, match="x: table format 3 needs a newer"):
        require_known_version("x", "table", 3, 2)
    with pytest.raises(MsafSkipError, match="x: '1' is not the number of a table format"):
        require_known_version("x", "table", "1", 2)
