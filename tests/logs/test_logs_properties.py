"""Any generated log is counted correctly, or rejected with a `MsafSkipError`."""

import csv
import io
from collections import Counter
from datetime import datetime

from hypothesis import given, settings
from hypothesis import strategies as st
from log_data import get_skips_by_bin, save_text

from msaf_skip import MsafSkipError, make_profiles

DURATION_MS = 200_000
TIME_FORMATS = {
    "ms": lambda ms: f"{ms}",
    "float_ms": lambda ms: f"{ms}.0",
    "comma_grouped_ms": lambda ms: f"{ms:,}",
    "point_grouped_ms": lambda ms: f"{ms:,}".replace(",", "."),
    "space_grouped_ms": lambda ms: f"{ms:,}".replace(",", "\xa0"),
    "clock": lambda ms: f"{ms // 60_000}:{ms % 60_000 / 1000:06.3f}",
    "seconds": lambda ms: f"{ms / 1000:g}",
    "comma_seconds": lambda ms: f"{ms / 1000:g}".replace(".", ","),
}
DATE_FORMATS = ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%y", "%b %d, %Y"]

PLAYS = st.lists(
    st.tuples(
        st.sampled_from(["007", "7", "a b", 'say "hi"', "x,y;z", "é"]),
        st.integers(1000, 180_000),
        st.sampled_from(["fwdbtn", "logout", "trackdone"]),
        st.datetimes(datetime(2015, 1, 1), datetime(2030, 1, 1)),
    ),
    min_size=1,
    max_size=6,
)
LAYOUTS = st.fixed_dictionaries(
    {
        "time_format": st.sampled_from(sorted(TIME_FORMATS)),
        "date_format": st.sampled_from(DATE_FORMATS),
        "track_name": st.sampled_from(["track_id", "Track ID", "ISRC"]),
        "reason_name": st.sampled_from(["reason_end", "End Reason", "reason_end", "status", "how"]),
        "date_name": st.sampled_from(["date", "ts"]),
        "order": st.permutations(range(5)),
        "delimiter": st.sampled_from(",;\t|"),
        "newline": st.sampled_from(["\n", "\r\n"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "preamble": st.sampled_from(["", "\ufeff", "Plays, by track\n\n"]),
    }
)


def format_log(plays, layout):
    """Return the text of a log, and the name of its position column."""
    position_name = "seconds" if layout["time_format"].endswith("seconds") else "ms_played"
    names = [layout[f"{role}_name"] for role in ("track", "reason", "date")]
    rows = [[*names, position_name, "duration_ms"]]
    for track, position_ms, reason, time in plays:
        position = TIME_FORMATS[layout["time_format"]](
            DURATION_MS if reason == "trackdone" else position_ms
        )
        rows.append([track, reason, time.strftime(layout["date_format"]), position, DURATION_MS])
    stream = io.StringIO(newline="")
    stream.write(layout["preamble"].replace("\n", layout["newline"]))
    writer = csv.writer(
        stream,
        delimiter=layout["delimiter"],
        lineterminator=layout["newline"],
        quoting=layout["quoting"],
    )
    writer.writerows([row[index] for index in layout["order"]] for row in rows)
    return stream.getvalue(), position_name


def count_expected(plays):
    """Return the stream count and the skips by bin of each track and day."""
    streams = Counter((track, str(time.date())) for track, _, _, time in plays)
    skips = {key: Counter() for key in streams}
    for track, position_ms, reason, time in plays:
        if reason == "fwdbtn":
            skips[track, str(time.date())][position_ms // 100] += 1
    return {key: (streams[key], dict(skips[key])) for key in streams}


def test_make_profiles_generated_log_is_counted_correctly_or_rejected(tmp_path):
    outcomes = Counter()

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(PLAYS, LAYOUTS)
    def check_log(plays, layout):
        text, position_name = format_log(plays, layout)
        try:
            profiles = make_profiles(
                save_text(tmp_path, text), by="day", position_column=position_name, n_jobs=1
            )
        except MsafSkipError:
            outcomes["rejected"] += 1
            return
        outcomes["counted"] += 1
        assert {
            key: (profile.listeners[0], get_skips_by_bin(profile))
            for key, profile in profiles.items()
        } == count_expected(plays)

    check_log()
    assert outcomes["counted"] >= 15  # Rejecting every log must not pass
