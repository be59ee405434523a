"""Generated listening logs, and compact forms of profiles to assert on."""

import duckdb
import numpy as np
import pandas as pd

from msaf_skip import make_profiles

FIRST_DAY = pd.Timestamp("2024-05-01")


def make_plays(seed, size=600):
    """Return undated plays of five 20 s tracks. A fifth of them finish."""
    rng = np.random.default_rng(seed)
    positions = (rng.random(size) ** 3 * 40_000).astype(int).clip(max=20_000)
    tracks = rng.choice(list("abcde"), size)
    return pd.DataFrame({"track_id": tracks, "ms_played": positions, "duration_ms": 20_000})


def make_days(*days, columns=("date", "region"), size=600, shard=0):
    """Return plays of these days of May 2024. A day and shard always have the same rows."""
    frames = []
    for day in days:
        rng = np.random.default_rng([day, shard])
        seconds = 86_400 * (day - 1) + rng.integers(86_400, size=size)
        times = FIRST_DAY + pd.to_timedelta(np.sort(seconds), unit="s")
        optional = {
            "date": times.strftime("%Y-%m-%d"),
            "region": rng.choice(["SE", "US"], size),
            "ts": times,
            "event_id": [f"{day}-{shard}-{index}" for index in range(size)],
            "user_id": rng.integers(10**6, size=size),
        }
        plays = make_plays([day, shard, 1], size)
        frames.append(plays.assign(**{name: optional[name] for name in columns}))
    return pd.concat(frames, ignore_index=True)


def save_table(frame, path):
    """Write `frame` in the format of the suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    duckdb.from_df(frame).query("plays", f"COPY plays TO '{path}'")
    return path


def save_text(directory, text, name="plays.csv"):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def count_lines(directory, *lines, **options):
    return make_profiles(save_text(directory, "\n".join(lines)), n_jobs=1, **options)


def list_counts(profiles):
    """Return the skips and listeners of each profile."""
    return {
        key: (profile.skips.tolist(), profile.listeners.tolist())
        for key, profile in dict(profiles).items()
    }


def count_events(events, **options):
    return list_counts(make_profiles(events, n_jobs=1, **options))


def get_skips_by_bin(profile):
    return {int(index): profile.skips[index] for index in np.flatnonzero(profile.skips)}


def summarize_profile(profile):
    """Return the stream count, and the skips by time in seconds."""
    skips = {index / 10: count for index, count in get_skips_by_bin(profile).items()}
    return profile.listeners[0], skips
