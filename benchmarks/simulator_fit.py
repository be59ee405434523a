"""The simulator's hazard and boundary response beside those of real listeners.

    python benchmarks/simulator_fit.py DATASET SHAPE_CSV

DATASET has the references to simulate, such as the Harmonix Set's. SHAPE_CSV has a `figure` column,
with rows such as "% stopped by 5 s" or "hazard %/s at 10-20 s", and columns that start with "real".
"""

import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd

from msaf_skip.annotations.jams_files import read_references
from msaf_skip.behavior.boundaries import compute_boundary_response
from msaf_skip.datasets.layout import list_tracks
from msaf_skip.skips.histogram import BIN_RATE, SkipProfile
from msaf_skip.skips.simulate import MEASURED_HEIGHT, STRONG_HEIGHT, Settings, simulate_profile

FITTED_COLUMN = "real, all tracks of known length"
STREAMS = (1e5, 1e5)


def compute_statistic(name: str, profile: SkipProfile) -> tuple[float, float]:
    """Return the numerator and the denominator of one row's percentage."""
    skips, listeners = profile.skips, profile.listeners
    assert listeners is not None
    bins = [round(int(number) * BIN_RATE) for number in re.findall(r"\d+", name)]
    if name.startswith("% stopped"):
        return skips[: bins[0]].sum(), listeners[0]
    if name.startswith("% complete"):
        return listeners[-bins[0]], listeners[0]
    if "tenth" in name:
        tenth = int(name.split()[-1])
        # A stop in the last second counts as a complete play in the real figures.
        end = min(len(skips) * tenth // 10, len(skips) - round(BIN_RATE))
        interval = slice(len(skips) * (tenth - 1) // 10, end)
    else:
        interval = slice(-bins[0], -bins[1]) if "before the end" in name else slice(*bins)
    return skips[interval].sum(), listeners[interval].sum() / BIN_RATE


def print_shape(profiles: list[SkipProfile], shape_path: Path) -> None:
    real = pd.read_csv(shape_path, index_col="figure").filter(regex="^real")
    real = real.map(lambda cell: float(cell.split()[0]))
    rows = {}
    for name, values in real.iterrows():
        counts, totals = np.transpose([compute_statistic(name, profile) for profile in profiles])
        low, high = np.quantile(100 * counts[totals > 0] / totals[totals > 0], [0.05, 0.95])
        rows[name] = {
            "real": values[FITTED_COLUMN],
            "simulated": 100 * counts.sum() / totals.sum(),
            "real min": values.min(),
            "real max": values.max(),
            "songs 5%": low,
            "songs 95%": high,
        }
    table = pd.DataFrame(rows).T
    print(table.to_string(float_format="{:.3g}".format))
    errors = (table.simulated / table.real - 1).abs()
    print(f"\nRelative error: median {errors.median():.1%}, largest {errors.max():.1%}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path, help="a data set with references")
    parser.add_argument("shape", type=Path, help="the real listeners' figures")
    arguments = parser.parse_args()
    tracks = list_tracks(arguments.dataset)
    songs = [read_references(track.reference) for track in tracks if track.reference]
    rng = np.random.default_rng(0)
    print_shape([simulate_profile(song, rng, Settings(STREAMS)) for song in songs], arguments.shape)
    for height in (MEASURED_HEIGHT, STRONG_HEIGHT):
        settings = Settings(STREAMS, height=height)
        pairs = ((simulate_profile(song, rng, settings), song["structural"]) for song in songs)
        response = compute_boundary_response(pairs, rng)
        assert response is not None
        peak = response.by_lag.loc[response.by_lag.ratio.idxmax()]
        print(
            f"height={height}: ratio {response.ratio:.3f} from 1.5 to 5.5 s; "
            f"peak {peak.ratio:.2f} from {peak.lag:g} to {peak.lag + 1:g} s"
        )


if __name__ == "__main__":
    main()
