import numpy as np
import pandas as pd

from msaf_skip import Segmentation
from msaf_skip.skips.comparisons import compare_sections, find_clearest_difference, pair_sections
from msaf_skip.skips.losses import count_sections
from msaf_skip.skips.simulate import sample_plays


def test_pair_sections_uses_number_only_if_both_sides_have_one():
    album = ["Verse 1", "Pre-Chorus", "Verse 2"]
    assert pair_sections(["prechorus", "verse2"], album) == [(None, 0), (0, 1), (1, 2)]
    assert pair_sections(["verse", "verse"], album) == [(0, 0), (None, 1), (1, 2)]


def test_find_clearest_difference_finds_planted_difference_and_few_false_ones():
    rng, hazard = np.random.default_rng(0), np.full(1200, 3e-4)
    sections = Segmentation.from_boundaries(np.arange(10.0, 120, 10), 120.0)
    raised_hazard = hazard + (np.arange(1200) // 100 == 5) * 6e-4

    def run_trial(group_hazard):
        profiles = (sample_plays(group_hazard, 2000, rng), sample_plays(hazard, 20_000, rng))
        counts = (count_sections(profile, sections, "a group") for profile in profiles)
        return find_clearest_difference(pd.DataFrame(compare_sections(*counts)))

    assert [run_trial(hazard) for _ in range(200)].count(None) >= 190
    assert [run_trial(raised_hazard) for _ in range(10)] == [5] * 10
