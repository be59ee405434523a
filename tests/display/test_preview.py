from dataclasses import replace

import numpy as np
import pytest

from msaf_skip import MsafSkipError, Segmentation, SkipProfile

SONG = Segmentation(
    np.array([0, 10, 40, 60, 90, 110, 140, 160, 200.0]),
    "intro verse chorus verse chorus bridge chorus outro".split(),
    list("ABCBCDCE"),
)


def set_chorus_confidences(*choruses, song=SONG):
    confidences = np.full(len(song.labels), 0.99)
    confidences[[2, 4, 6]] = choruses
    return replace(song, label_confidences=confidences)


def set_downbeats(song, downbeats):
    return replace(song, beats=downbeats, beat_positions=np.ones(len(downbeats), int))


def make_profile(start, end, has_listeners=True):
    """Return a profile with five times the base skip count from `start` to `end`."""
    skips = np.full(2000, 10.0)
    skips[start * 10 : end * 10] *= 5
    return SkipProfile(skips, 100_000 - np.cumsum(skips) if has_listeners else None)


def test_preview_starts_at_most_confident_chorus():
    assert set_chorus_confidences(0.9, 0.7, 0.8).preview(30) == (40, 70)
    assert set_chorus_confidences(0.6, 0.7, 0.8).preview(15) == (140, 155)


def test_preview_without_confidences_selects_repeated_chorus():
    assert SONG.preview() == (90, 120)
    assert replace(SONG, letters=list("ABCBXDCE")).preview()[0] in (40, 140)


def test_preview_consecutive_choruses_starts_at_first():
    song = Segmentation(np.array([0, 30, 45, 60, 120.0]), ["verse", "chorus", "chorus", "verse"])
    assert song.preview() == (30, 60)


def test_preview_prefers_full_chorus_to_short_one():
    song = replace(SONG, times=np.array([0, 10, 40, 43, 90, 110, 140, 160, 200.0]))
    assert set_chorus_confidences(0.95, 0.7, 0.6, song=song).preview()[0] == 90


@pytest.mark.parametrize(("first", "start"), [(0, 90), (1.2, 89.2), (0.02, 90.02)])
def test_preview_snaps_to_preceding_downbeat(first, start):
    song = set_downbeats(SONG, np.arange(first, 200, 2.0))
    assert song.preview(30) == pytest.approx((start, start + 30))


def test_preview_ignores_downbeat_before_pause():
    assert set_downbeats(SONG, np.arange(0, 70, 2.0)).preview() == (90, 120)


def test_preview_near_end_excludes_trailing_silence():
    song = Segmentation(np.array([0, 80, 100, 120.0]), ["verse", "Refrain", "silence"])
    assert song.preview(30) == (70, 100)
    assert set_downbeats(song, np.arange(0.5, 100, 2)).preview(30) == (68.5, 98.5)
    assert song.preview(110) == (0, 110)
    assert song.preview(500) == (0, 120)


def test_preview_without_chorus_selects_most_repeated_section():
    labels = ["silence", "x", "silence", "y", "silence", "x", "z", "silence"]
    assert replace(SONG, labels=labels, letters=None).preview(10)[0] in (10, 110)
    lettered = replace(SONG, labels=["instrumental"] * 8, letters=list("ABCDCDCE"))
    assert lettered.preview(10)[0] in (40, 90, 140)


@pytest.mark.parametrize("labels", [["silence"] * 3, ["section 1", "section 2", "section 3"]])
def test_preview_uninformative_labels_selects_middle(labels):
    assert Segmentation(np.array([0, 40, 80, 120.0]), labels).preview() == (40, 70)


@pytest.mark.parametrize("has_listeners", [True, False])
def test_preview_with_profile_prefers_low_skip_rate(has_listeners):
    song = set_chorus_confidences(0.75, 0.9, 0.6)
    assert song.preview(skip_profile=make_profile(0, 5, has_listeners))[0] == 90
    assert song.preview(skip_profile=make_profile(90, 120, has_listeners))[0] == 40


def test_preview_ignores_profile_with_few_skips():
    skips = np.zeros(2000)
    skips[[950, 1000]] = 1
    assert set_chorus_confidences(0.7, 0.9, 0.6).preview(skip_profile=SkipProfile(skips))[0] == 90


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "30"])
def test_preview_invalid_seconds_raises(seconds):
    with pytest.raises(MsafSkipError, match="positive number of seconds"):
        SONG.preview(seconds)


def test_preview_profile_of_other_duration_raises():
    with pytest.raises(MsafSkipError, match="the same recording"):
        SONG.preview(skip_profile=SkipProfile(np.ones(4000)))


def test_preview_prefers_music_to_speech():
    song = Segmentation([0, 60, 90, 150], ["speech", "instrumental", "speech"])
    assert song.preview() == (60, 90)
