import shutil

import numpy as np
import soundfile

from msaf_skip.datasets.layout import Track
from msaf_skip.datasets.leakage import find_training_overlap, fingerprint_audio, match_fingerprint


def test_fingerprint_audio_of_reencoded_copy_matches_only_its_original(shared_dataset, tmp_path):
    original, other = (shared_dataset / "audio" / f"{name}.wav" for name in ("one", "two"))
    samples, sample_rate = soundfile.read(original)
    soundfile.write(tmp_path / "copy.mp3", np.repeat(samples, 2) / 2, 2 * sample_rate)
    fingerprint = fingerprint_audio(tmp_path / "copy.mp3")
    assert len(fingerprint) == 44
    assert match_fingerprint(fingerprint, [fingerprint_audio(original)])
    assert not match_fingerprint(fingerprint, [fingerprint_audio(other)])


def test_fingerprint_audio_of_mostly_silent_files_matches_only_equal_samples(tmp_path):
    for name, seed in (("a.wav", 0), ("a.flac", 0), ("b.wav", 1)):
        noise = np.random.default_rng(seed).integers(-3000, 3000, 22050, dtype=np.int16)
        soundfile.write(tmp_path / name, np.pad(noise, (20 * 22050, 0)), 22050)
    candidates = [fingerprint_audio(tmp_path / "a.wav")]
    assert match_fingerprint(fingerprint_audio(tmp_path / "a.flac"), candidates)
    assert not match_fingerprint(fingerprint_audio(tmp_path / "b.wav"), candidates)


def test_find_training_overlap_matches_by_id_in_any_case_or_by_audio(shared_dataset, tmp_path):
    one, two = (shared_dataset / "audio" / f"{name}.wav" for name in ("one", "two"))
    (tmp_path / "corrupt.wav").write_text("not audio")
    tracks = [
        Track("SONG@take2", tmp_path),
        Track("renamed", tmp_path, shutil.copy(one, tmp_path / "renamed.wav")),
        Track("two", tmp_path, two),
        Track("corrupt", tmp_path, tmp_path / "corrupt.wav"),
    ]
    assert find_training_overlap(["song"], tracks) == tracks[:1]
    assert find_training_overlap(["song"], tracks, [fingerprint_audio(one)]) == tracks[:2]
