from dataclasses import replace

import numpy as np
import pytest
import soundfile

from msaf_skip import MsafSkipError, Segmentation, segment

RESULT = Segmentation(
    [0, 1, 2.5, 4], list("aba"), extended=Segmentation([0, 1, 1.7, 2.5, 4], list("abcd"))
)
RHYTHMIC = replace(
    RESULT, extended=None, beats=np.arange(1, 8) / 2, beat_positions=[3, 1, 2, 3, 1, 2, 3]
)


def detect_clicks(result, **options):
    """Return when each click starts, and its pitch."""
    mix, rate = result.sonify(np.zeros(4 * 44100), 44100, **options)
    nonzero = np.flatnonzero(mix)
    starts = nonzero[np.diff(nonzero, prepend=-rate) > rate / 10]
    frequencies = [
        np.abs(np.fft.rfft(mix[start : start + 2000], rate)).argmax() for start in starts
    ]
    return starts / rate, frequencies


def test_sonify_downbeats_have_higher_pitch():
    whole = replace(RHYTHMIC, times=[0, 4], labels=["verse"])
    times, frequencies = detect_clicks(whole)
    assert times == pytest.approx(whole.beats, abs=1e-3)
    assert frequencies == pytest.approx(np.where(whole.beat_positions == 1, 3520, 2640), abs=20)
    assert detect_clicks(RHYTHMIC, beats=False)[0] == pytest.approx([1, 2.5], abs=1e-3)


def test_sonify_replaces_only_own_output(song_file, tmp_path):
    result, other = segment(song_file, algorithm="baseline"), tmp_path / "other.wav"
    other.write_bytes(b"a recording")
    with pytest.raises(MsafSkipError, match="overwrite=True"):
        result.sonify(path=other)
    result.sonify(path=other, overwrite=True)
    result.sonify(path=other)
    assert soundfile.info(other).duration == pytest.approx(result.duration)


def test_sonify_extended_boundaries_have_lower_pitch():
    times, frequencies = detect_clicks(RESULT)
    assert times == pytest.approx([1, 1.7, 2.5], abs=1e-3)
    assert frequencies == pytest.approx([1760, 880, 1760], abs=5)


def test_sonify_defaults_to_source_and_never_replaces_it(song_file, tmp_path):
    result, before = segment(song_file, algorithm="baseline"), song_file.read_bytes()
    mix, _ = result.sonify(path=tmp_path / "clicks.flac")
    assert np.abs(mix).max() <= 1
    assert np.corrcoef(mix[:200_000], soundfile.read(song_file, 200_000)[0])[0, 1] > 0.999
    np.testing.assert_allclose(soundfile.read(tmp_path / "clicks.flac")[0], mix, atol=1e-4)
    with pytest.raises(MsafSkipError, match="is an input"):
        result.sonify(path=song_file)
    assert song_file.read_bytes() == before


def test_sonify_missing_or_shorter_audio_raises():
    with pytest.raises(MsafSkipError, match="pass audio="):
        RESULT.sonify()
    with pytest.raises(MsafSkipError, match="may be of different recordings"):
        replace(RESULT, times=RESULT.times * 10).sonify(np.zeros(8000), 8000)


def test_sonify_samples_keeps_mix_of_other_samples(tmp_path):
    song, other = np.random.default_rng(0).normal(0, 0.1, (2, 4 * 8000))
    RESULT.sonify(song, 8000, path=tmp_path / "mix.wav")
    RESULT.sonify(song, 8000, path=tmp_path / "mix.wav")
    before = (tmp_path / "mix.wav").read_bytes()
    with pytest.raises(MsafSkipError, match="overwrite=True"):
        RESULT.sonify(other, 8000, path=tmp_path / "mix.wav")
    assert (tmp_path / "mix.wav").read_bytes() == before
