"""Convert a personal Spotify export to a session log."""

from collections.abc import Iterable

import pandas as pd

from msaf_skip.errors import MsafSkipError
from msaf_skip.logs.formats.spotify import FINISH_REASON, SKIP_REASONS
from msaf_skip.logs.inputs import find_logs, read_spotify_history
from msaf_skip.util.files import PathLike

GAP_MINUTES = 20.0
SKIP_SECONDS = 30.0

_MAX_GAP_MINUTES = 1_000_000


def read_export(
    export: PathLike | Iterable[PathLike],
    *,
    gap_minutes: float = GAP_MINUTES,
    skip_seconds: float = SKIP_SECONDS,
) -> pd.DataFrame:
    """Return one person's extended streaming history as a log in the challenge's layout.

    Parameters
    ----------
    export : path or list of paths
        The export's zip, directory or JSON files.
    gap_minutes : float
        A longer gap between two plays starts a new session, whose id is its start time in UTC.
    skip_seconds : float
        The threshold of `skip_2`. That of `skip_1` is a sixth of it, and `skip_3` is any skip.

    Returns
    -------
    DataFrame
        A row for each play of music, in chronological order.

    Examples
    --------
    >>> read_export("my_spotify_data.zip")["skip_2"].mean()  # doctest: +SKIP
    """
    if not 0 <= gap_minutes <= _MAX_GAP_MINUTES:
        raise MsafSkipError(f"gap_minutes={gap_minutes:g} must be from 0 to {_MAX_GAP_MINUTES:,}")
    if not skip_seconds > 0:
        raise MsafSkipError(f"skip_seconds={skip_seconds:g} must be above 0")
    if not (files := find_logs(export)):
        raise MsafSkipError("export=[] names no file")
    plays = read_spotify_history(files)
    for column in ("ts", "ms_played", "reason_end"):
        if plays[column].isna().all():
            raise MsafSkipError(f"{files[0]}: no play of music has a valid {column}")
    # `ts` has a resolution of 1 s. Of two plays that end in the same second, the longer was first.
    plays = plays.dropna(subset=["ts", "ms_played"]).sort_values(
        ["ts", "ms_played"], ascending=[True, False], ignore_index=True
    )
    seconds = plays["ms_played"].astype(float).clip(0, 86_400_000) / 1000
    start = plays["ts"] - pd.to_timedelta(seconds, unit="s")
    is_session_start = ~(start - plays["ts"].shift() <= pd.Timedelta(minutes=gap_minutes))
    session_groups = plays.groupby(is_session_start.cumsum())["ts"]
    is_skip = plays["reason_end"].isin(SKIP_REASONS)
    return pd.DataFrame(
        {
            "session_id": start[is_session_start].dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "session_position": session_groups.cumcount() + 1,
            "session_length": session_groups.transform("size"),
            "track_id_clean": plays["track_id"],
            "skip_1": is_skip & (seconds < skip_seconds / 6),
            "skip_2": is_skip & (seconds < skip_seconds),
            "skip_3": is_skip,
            "not_skipped": plays["reason_end"].isin([FINISH_REASON]),
            "hist_user_behavior_is_shuffle": plays["shuffle"],
            "hour_of_day": start.dt.hour,
            "date": start.dt.strftime("%Y-%m-%d"),
            "hist_user_behavior_reason_start": plays["reason_start"],
            "hist_user_behavior_reason_end": plays["reason_end"],
        }
    ).assign(session_id=lambda log: log["session_id"].ffill())
