import numpy as np
import pytest
from scipy.signal import resample_poly

from msaf_skip import MsafSkipError
from msaf_skip.audio.decode import SAMPLE_RATE, convert_array_blocks
from msaf_skip.audio.spectra import MEL_RATE, compute_spectra, read_chroma


def make_tone(seconds, rate, frequency):
    return np.sin(2 * np.pi * frequency * np.arange(seconds * rate) / rate).astype(np.float32)


def test_compute_spectra_blocks_gain_and_rate_have_no_effect(song_samples):
    whole = compute_spectra([song_samples])
    pieces = compute_spectra(np.split(song_samples / 50, [1, 700, 5000, 300_001]))
    np.testing.assert_allclose(pieces.mel, whole.mel, atol=1e-3)
    np.testing.assert_allclose(pieces.chroma, whole.chroma, atol=1e-2)
    faster = compute_spectra(
        convert_array_blocks(resample_poly(song_samples, 2, 1), 2 * SAMPLE_RATE)
    )
    assert np.abs(faster.mel - whole.mel).mean() < 0.005


def test_compute_spectra_frames_are_centered_and_chroma_starts_at_a():
    click = np.zeros(4 * SAMPLE_RATE, np.float32)
    click[round(30 / MEL_RATE * SAMPLE_RATE)] = 1
    assert compute_spectra([click]).mel.sum(axis=1).argmax() == 30
    chroma = compute_spectra(
        [make_tone(2, SAMPLE_RATE, 110) + make_tone(2, SAMPLE_RATE, 523.25)]
    ).chroma
    assert chroma.mean(axis=0).reshape(2, 12).argmax(axis=1).tolist() == [0, 3]


@pytest.mark.parametrize("arrays", [{"other": np.ones((9, 24))}, {"chroma": np.ones((24, 9))}])
def test_read_chroma_invalid_file_raises(tmp_path, arrays):
    np.savez(tmp_path / "song.npz", **arrays)
    with pytest.raises(MsafSkipError, match=r"song\.npz.*chroma"):
        read_chroma(tmp_path / "song.npz")
