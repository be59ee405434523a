import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from msaf_skip import MsafSkipError, Segmentation, SkipProfile, cut, segment
from msaf_skip.skips.profile import write_profile

SECTIONS = Segmentation(
    np.array([0, 1.23456, 6.5, 7, 12]), ["intro", "Chorus 2", "a/../b:", "hook"]
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_noise(path, rate=48000, channels=2, subtype="PCM_16", extra=0):
    samples = np.random.default_rng(0).uniform(-0.9, 0.9, (12 * rate + extra, channels))
    soundfile.write(path, samples, rate, subtype)
    return path


def read_samples(path):
    return soundfile.read(path, dtype="float32", always_2d=True)[0]


def list_names(paths):
    return sorted(path.name for path in paths)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype", "format"),
    [
        ("a.wav", 48000, 2, "PCM_16", "wav"),
        ("a.flac", 44100, 1, "PCM_24", "flac"),
        ("a.wav", 32000, 6, "FLOAT", "wav"),
    ],
)
def test_cut_lossless_source_gives_identical_samples(
    name, rate, channels, subtype, format, tmp_path
):
    song = write_noise(tmp_path / name, rate, channels, subtype, extra=1)
    paths, source = cut(song, "clips", sections=SECTIONS, format=format), read_samples(song)
    edges = [*(round(time * rate) for time in SECTIONS.times[:-1]), len(source)]
    fade = round(0.005 * rate)
    for path, start, end in zip(paths, edges[:-1], edges[1:], strict=True):
        info, samples = soundfile.info(path), read_samples(path)
        assert (info.samplerate, info.subtype) == (rate, subtype)
        assert samples.shape == (end - start, channels)
        np.testing.assert_array_equal(samples[fade:-fade], source[start + fade : end - fade])


def test_cut_mp3_uses_player_times(tmp_path):
    song = write_noise(tmp_path / "a.mp3", 44100, subtype=None)
    (path,) = cut(song, "clips", sections=SECTIONS, label="chorus 2")
    expected = read_samples(song)[round(1.23456 * 44100) : round(6.5 * 44100)]
    np.testing.assert_allclose(read_samples(path)[300:-300], expected[300:-300], atol=1e-3)


def test_cut_clip_ends_are_faded(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(12 * 44100, 0.9), 44100)
    for path in cut(tmp_path / "a.wav", "clips", sections=SECTIONS):
        assert np.abs(np.diff(read_samples(path)[:, 0], prepend=0, append=0)).max() < 0.01


def test_cut_label_selects_sections_and_is_sanitized(tmp_path):
    song = write_noise(tmp_path / "a.wav", 8000)
    assert cut(song, "all", sections=SECTIONS)[2] == Path("all/a_03_a-b.wav")
    choruses = cut(song, "some", sections=SECTIONS, label="Chorus")
    assert list_names(choruses) == ["a_02_Chorus-2.wav", "a_04_hook.wav"]
    with pytest.raises(
        MsafSkipError, match="no section matches label='bridge'; it has intro, Chorus 2"
    ):
        cut(song, "none", sections=SECTIONS, label="bridge")


def test_cut_preview_uses_sidecar_profile(tmp_path):
    song = write_noise(tmp_path / "a.wav", 8000)
    for skip_time, start in ((8, 1.23456), (2, 7)):
        skips = np.ones(120)
        skips[skip_time * 10] = 1000
        write_profile(tmp_path / "a.skips.csv", SkipProfile(skips))
        (path,) = cut(song, "clips", sections=SECTIONS, preview=4)
        expected = read_samples(song)[round(start * 8000) :][:32000]
        np.testing.assert_array_equal(read_samples(path)[40:-40], expected[40:-40])


def test_cut_invalid_request_raises_with_cause(tmp_path):
    song = write_noise(tmp_path / "a.wav", 8000, 6)
    with pytest.raises(MsafSkipError, match="cannot be written with 6 channels"):
        cut(song, "clips", sections=SECTIONS, format="mp3")
    with pytest.raises(MsafSkipError, match=r"ends before the section at 13\.0 s"):
        cut(song, "clips", sections=Segmentation(np.array([0, 13, 15]), ["a", "b"]), label="b")
    with pytest.raises(MsafSkipError, match="differ by more than"):
        cut(song, "clips", sections=Segmentation(np.array([0, 200]), ["a"]))
    assert not list(Path("clips").glob("[!.]*"))


def test_cut_command_bad_file_does_not_stop_batch(cli, song_file, tmp_path):
    (tmp_path / "bad.mp3").write_text("no audio")
    status, out, err = cli("cut", tmp_path, "-o", "clips", "--preview", 10, "-f", "mp3")
    assert (status, out.split()) == (1, [str(Path("clips/song_preview.mp3"))])
    assert "bad.mp3" in err
    start, _ = segment(song_file).preview(10, skip_profile=song_file.with_suffix(".skips.csv"))
    expected = read_samples(song_file)[round(start * 22050) :][: 10 * 22050, 0]
    assert np.corrcoef(read_samples(out.strip())[:, 0], expected)[0, 1] > 0.9


@pytest.fixture
def album(tmp_path):
    (directory := tmp_path / "album").mkdir()
    for name in "ab":
        write_noise(directory / f"{name}.wav", 8000)
        SECTIONS.save(tmp_path / "sections" / f"{name}.lab")
    return directory


def test_cut_command_earlier_clips_are_not_inputs(cli, album):
    argv = ("cut", album, "-o", album, "--sections", "sections", "--label", "intro")
    assert cli(*argv)[0] == cli(*argv)[0] == 0
    assert list_names(album.glob("*.wav")) == ["a.wav", "a_01_intro.wav", "b.wav", "b_01_intro.wav"]


def test_cut_command_foreign_clip_requires_overwrite_and_input_is_kept(cli, album):
    options = ("-o", album, "--sections", "sections", "--preview", 2)
    other = shutil.copy(album / "b.wav", album / "a_preview.wav")
    assert "--overwrite" in cli("cut", album / "a.wav", *options)[2]
    assert "is an input" in cli("cut", album, *options, "--overwrite")[2]
    assert other.read_bytes() == (album / "b.wav").read_bytes()
    assert cli("cut", album / "a.wav", *options, "--overwrite")[0] == 0
    assert soundfile.info(other).duration == 2


def test_cut_command_one_sections_file_for_many_songs_fails(cli, album):
    assert "belongs to one song" in cli("cut", album, "-o", "x", "--sections", "sections/a.lab")[2]


def test_cut_again_removes_only_stale_unedited_clips_of_same_selection(tmp_path):
    song, other_song = (
        write_noise(tmp_path / "a.wav", 8000),
        write_noise(tmp_path / "a_09.wav", 9000),
    )
    edited = cut(song, "clips", sections=SECTIONS)[2]
    edited.write_bytes(edited.read_bytes()[:-2])
    kept = [
        edited,
        *cut(song, "clips", sections=SECTIONS, preview=2),
        *cut(song, "clips", sections=SECTIONS, format="flac"),
        *cut(other_song, "clips", sections=SECTIONS),
    ]
    corrected = Segmentation(np.array([0, 4, 12]), ["chorus", "verse"])
    choruses = cut(song, "clips", sections=corrected, label="chorus")
    expected = [*kept, *choruses, Path("a_01_intro.wav")]
    assert list_names(Path("clips").glob("[!.]*")) == list_names(expected)
    clips = cut(song, "clips", sections=corrected, overwrite=True)
    assert list_names(Path("clips").glob("[!.]*")) == list_names([*kept, *clips])


def test_cut_bytes_and_open_file_equal_path(tmp_path):
    song = write_noise(tmp_path / "a.wav", 8000)
    options = {"sections": SECTIONS, "label": "intro", "preview": 2}
    expected = [path.read_bytes() for path in cut(song, "path", **options)]
    with song.open("rb") as file:
        for audio, name, stem in ((song.read_bytes(), "upload.wav", "upload"), (file, None, "a")):
            paths = cut(audio, "clips", name=name, **options)
            assert list_names(paths) == [f"{stem}_01_intro.wav", f"{stem}_preview.wav"]
            assert [path.read_bytes() for path in paths] == expected
        assert not file.closed


def test_cut_other_bytes_under_same_name_raises(song_file, tmp_path):
    assert cut(song_file.read_bytes(), "clips", preview=2) == [Path("clips/audio_preview.wav")]
    other_song = write_noise(tmp_path / "a.wav", 8000).read_bytes()
    with pytest.raises(MsafSkipError, match="another input"):
        cut(other_song, "clips", sections=SECTIONS, preview=2)


@pytest.mark.parametrize("name", ["", "../a", "a/b", "a\\b", "..", "a\0"])
def test_cut_name_with_directory_raises(song_file, name):
    with pytest.raises(MsafSkipError, match="must be a file name"):
        cut(song_file, "clips", name=name)
