import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile

from msaf_skip import Segmentation, SkipProfile, write_report
from msaf_skip.datasets.layout import Track
from msaf_skip.datasets.names import assign_saved_names
from msaf_skip.evaluation import systems
from msaf_skip.evaluation.table1 import table1
from msaf_skip.report.rendering import format_curve_polygon
from msaf_skip.segmentation import Curve
from msaf_skip.skips.profile import write_profile


def read_song_pages(report):
    """Return each song's HTML."""
    scripts = sorted((report / "report_files").glob("*.js"))
    texts = (
        script.read_text().removeprefix("showSong(").removesuffix(");\n") for script in scripts
    )
    return [json.loads(f"[{text}]")[1] for text in texts]


def test_report_by_default_runs_networks_with_available_inputs(cli, song_file, tmp_path):
    assert cli("report", song_file, "-o", tmp_path / "out")[0] == 0
    (song,) = read_song_pages(tmp_path / "out")
    assert "by structure-nn" in song
    for part in ("plot likelihood", "plot skips", "skipprofile-nn", "no listeners column"):
        assert part in song


def test_report_with_bad_song_continues_and_hides_directories(cli, song_file, tmp_path):
    (song_file.parent / "broken.mp3").write_text("not audio")
    (song_file.parent / "live").mkdir()
    shutil.copy(song_file, song_file.parent / "live")
    status, out, errors = cli("report", song_file.parent, "-a", "baseline", "-o", tmp_path / "out")
    assert (status, len(errors.splitlines())) == (1, 1)
    assert "broken.mp3: cannot be decoded" in errors
    assert "2 songs" in out
    page = (tmp_path / "out" / "index.html").read_text()
    assert "Could not be shown: broken" in page
    assert "<span>live_song</span>" in page
    assert tmp_path.name not in page + "".join(read_song_pages(tmp_path / "out"))


def test_report_rerun_neither_reads_nor_keeps_previous_audio(cli, song_file):
    out, other = song_file.parent / "out", shutil.copy(song_file, song_file.parent / "other.wav")
    for _ in range(2):
        assert "2 songs" in cli("report", song_file.parent, "-a", "baseline", "-o", out)[1]
    (out / "report_files" / "notes.txt").write_text("mine")
    options = ["-a", "baseline", "-o", out]
    assert "is the result of another input" in cli("report", other, *options)[2]
    assert cli("report", other, *options, "--overwrite")[0] == 0
    suffixes = sorted(file.suffix for file in (out / "report_files").iterdir())
    assert suffixes == [".jpg", ".js", ".txt", ".wav"]
    assert song_file.read_bytes() == other.read_bytes()


def test_report_after_source_is_rewritten_keeps_its_audio_copy(cli, song_file, tmp_path):
    before = song_file.read_bytes()
    assert cli("report", song_file, "-a", "baseline", "-o", tmp_path / "out")[0] == 0
    soundfile.write(song_file, np.zeros(40 * 8000), 8000)  # in place, as editors do
    (copy,) = tmp_path.glob("out/report_files/*.wav")
    assert copy.read_bytes() == before
    assert cli("report", song_file, "-a", "baseline", "-o", tmp_path / "out")[0] == 0
    (copy,) = tmp_path.glob("out/report_files/*.wav")
    assert copy.read_bytes() == song_file.read_bytes()


def test_report_with_edited_page_requires_overwrite(cli, song_file, tmp_path):
    command = ["report", song_file, "-a", "baseline", "-o", tmp_path]
    assert cli(*command)[0] == 0
    page = tmp_path / "index.html"
    page.write_text(edited := page.read_text() + "<p>my remarks")
    assert "--overwrite" in cli(*command)[2]
    assert page.read_text() == edited
    assert cli(*command, "--overwrite")[0] == 0
    assert "my remarks" not in page.read_text()


def test_report_reference_in_any_format_must_match_duration(cli, song_file, tmp_path):
    segments = [
        {"start": 0, "end": 15, "label": "verse"},
        {"start": 15, "end": 40, "label": "solo"},
    ]
    (tmp_path / "allin1.json").write_text(json.dumps({"segments": segments}))
    (tmp_path / "ms.lab").write_text("0 15000 first\n15000 40000 second\n")
    command = ["report", song_file, "-a", "baseline", "-o", tmp_path / "out", "--reference"]
    assert cli(*command, tmp_path / "allin1.json")[0] == 0
    assert "solo, 0:15.0 to 0:40.0" in read_song_pages(tmp_path / "out")[0]
    status, _, errors = cli(*command, tmp_path / "ms.lab")
    assert (status, "ms.lab" in errors and "seconds" in errors) == (1, True)


def test_assign_saved_names_for_duplicates_adds_only_distinguishing_directories():
    files = ["x/a/one.mp3", "x/a/two.wav", "x/b/Two.wav", "x/a/three.wav", "x/a/three.mp3"]
    tracks = [Track(f"id{index}", Path(), Path(file)) for index, file in enumerate(files)]
    assert list(assign_saved_names(tracks).values()) == ["one", "a/two", "b/Two", "id3", "id4"]


def test_report_scores_dataset_and_shows_saved_table_unchanged(cli, dataset, tmp_path):
    (dataset / "references" / "two.jams").unlink()
    saved = tmp_path / "saved"
    table1(dataset, saved, algorithms=["baseline"], search_baseline=True, n_jobs=1)
    before = (saved / "table1.csv").read_bytes()
    # The searched spacing is 10 s, which is exact; the default of 12 s is not.
    for source, score in ((saved, "F 1.00"), (dataset, "F 0.33")):
        status, out, _ = cli("report", source, "-a", "baseline", "-o", saved)
        assert (status, "2 songs" in out) == (0, True)
        assert f"<small>{score}</small>" in (saved / "index.html").read_text()
    assert (saved / "table1.csv").read_bytes() == before
    assert "has no row olda" in cli("report", saved, "-a", "olda", "-o", saved)[2]


def split_in_half(_path):
    return [0, 21.5, 40], ["first half", "second half"]


@pytest.mark.parametrize("scored", [True, False])
def test_write_report_with_functions_and_weights_adds_lanes(
    dataset, untrained_weights, tmp_path, scored
):
    rows = [split_in_half, "skipprofile-nn", f"mine=skipprofile-nn@{untrained_weights}"]
    source = dataset if scored else dataset / "audio" / "one.wav"
    assert not write_report(source, tmp_path / "out", algorithms=rows, n_jobs=1).failures
    song = read_song_pages(tmp_path / "out")[0]
    assert re.findall(r'data-name="(.*?)"', song) == [
        "split_in_half",
        "reference",
        "skipprofile-nn",
        "mine",
    ]
    assert "second half, 0:21.5 to 0:40.0" in song


def test_report_with_saved_predictions_adds_lane(cli, dataset, song_file, tmp_path):
    options = ["-a", "baseline", "--estimates", f"rival={dataset / 'references'}", "-o", tmp_path]
    assert "requires a data set with references" in cli("report", song_file, *options)[2]
    assert cli("report", dataset, *options)[0] == 0
    lanes = re.findall(r'data-name="(.*?)"', read_song_pages(tmp_path)[0])
    assert lanes == ["baseline", "reference", "rival"]


def test_report_with_inconsistent_profile_explains_missing_losses(cli, song_file, tmp_path):
    write_profile(song_file.with_name("song.skips.csv"), SkipProfile(np.ones(400), np.ones(400)))
    assert cli("report", song_file, "-a", "baseline", "-o", tmp_path / "out")[0] == 0
    (song,) = read_song_pages(tmp_path / "out")
    assert "which only 1 listeners reached" in song
    assert "plot skips" in song
    assert tmp_path.name not in song


def test_report_of_profile_without_audio_has_no_player(cli, song_file, tmp_path):
    (tmp_path / "true.lab").write_text("0 15 first\n15 40 second\n")
    options = ["-a", "baseline", "--reference", tmp_path / "true.lab", "-o", tmp_path / "out"]
    assert cli("report", song_file.with_name("song.skips.csv"), *options)[0] == 0
    (song,) = read_song_pages(tmp_path / "out")
    assert "<audio" not in song
    assert "second, 0:15.0 to 0:40.0" in song


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["song.wav", "-o", "site"], "index.html: is there already"),
        (["song.wav", "-o", "song.wav", "-a", "baseline"], "cannot be written"),
        (["gone.wav", "-o", "out"], "gone.wav: no such file"),
        (["song.wav", "-o", "out", "-a", "nope"], "unknown algorithm"),
        (["song.skips.csv", "-o", "out", "-a", "olda"], "needs the audio"),
    ],
)
def test_report_with_bad_argument_prints_one_line(cli, song_file, monkeypatch, arguments, cause):
    monkeypatch.chdir(song_file.parent)
    page = song_file.parent / "site" / "index.html"
    page.parent.mkdir()
    page.write_text("my home page")
    status, _, errors = cli("report", *arguments)
    assert (status, len(errors.splitlines()), page.read_text()) == (1, 1, "my home page")
    assert cause in errors


def test_format_curve_polygon_downsampled_keeps_peak_time():
    values = np.zeros(500_000)
    values[123_457] = 1
    points = format_curve_polygon(Curve(values, 20)).split()
    assert len(points) < 10_000
    assert "6172.85,0" in points


def get_visible_text(html):
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())


@pytest.mark.parametrize(
    ("stream_count", "expected"),
    [
        (30, "too few listeners to say which section loses the most"),
        (300, "100 listeners reach, the largest fraction of listeners leaves in “section 2”"),
    ],
)
def test_report_with_few_listeners_has_no_headline_from_one(
    song_file, tmp_path, stream_count, expected
):
    skips = np.zeros(400)
    skips[[150, 395]] = stream_count - 1, 1  # The last listener leaves the last section: 100%
    profile = SkipProfile(skips, stream_count - np.cumsum(skips) + skips)
    write_profile(song_file.with_name("song.skips.csv"), profile)
    write_report(song_file, tmp_path / "out", algorithms=["ten"], n_jobs=1)
    text = get_visible_text(*read_song_pages(tmp_path / "out"))
    assert expected in text
    assert "leaves in “section 4”" not in text


def test_report_with_tempo_and_metre_changes_shows_each_section_tempo(dataset, tmp_path):
    beats = np.concatenate([np.arange(0, 20, 0.5), np.arange(20, 30, 0.4)])
    positions = np.concatenate([np.arange(40) % 5, np.arange(25) % 7]) + 1
    result = Segmentation(
        np.array([0, 20.0, 30, 40]),
        ["verse", "chorus", "speech"],
        beats=beats,
        beat_positions=positions,
    )
    for name in ("one", "two"):
        result.save(tmp_path / "saved" / f"{name}.json")
    write_report(dataset, tmp_path / "out", estimates={"saved": tmp_path / "saved"}, n_jobs=1)
    text = get_visible_text(read_song_pages(tmp_path / "out")[0])
    assert "120 to 150 BPM, mostly 5 beats per bar" in text
    assert "Bars BPM verse 0:00.0 8 120 chorus 0:20.0 4 150 speech 0:30.0" in text
    assert "speech Talk with no music under it" in text


def test_write_report_of_dataset_runs_network_once_per_song(dataset, tmp_path, monkeypatch):
    detect = Mock(wraps=systems.detect)
    monkeypatch.setattr(systems, "detect", detect)
    write_report(dataset, tmp_path / "out", algorithms=["structure-nn"], n_jobs=1)
    assert detect.call_count == 2
    assert ["plot likelihood" in song for song in read_song_pages(tmp_path / "out")] == [True] * 2


def test_write_report_of_saved_table_recomputes_likelihood(dataset, tmp_path):
    table1(dataset, tmp_path / "out", algorithms=["skipprofile-nn"], n_jobs=1)
    write_report(tmp_path / "out", tmp_path / "out", n_jobs=1)
    assert "plot likelihood" in read_song_pages(tmp_path / "out")[0]


def test_write_report_of_table_with_only_beats_ranks_by_beat_score(dataset, tmp_path):
    for directory in ("references", "skip_profiles", "analyses"):
        shutil.rmtree(dataset / directory)
    for directory in (dataset / "beats", tmp_path / "tracker"):
        directory.mkdir()
    beats = "".join(f"{index / 2}\t{index % 4 + 1}\n" for index in range(80))
    for name in ("one", "two"):
        (dataset / "beats" / f"{name}.txt").write_text(beats)
        (tmp_path / "tracker" / f"{name}.beats").write_text(beats)
    estimates = {"tracker": tmp_path / "tracker"}
    table = table1(
        dataset, tmp_path / "out", algorithms=["structure-nn"], estimates=estimates, n_jobs=1
    )
    report = write_report(table, tmp_path / "out", n_jobs=1)
    assert (report.n_songs, report.failures) == (2, [])
    text = get_visible_text(report.page.read_text())
    assert "Beats, 2 tracks" in text
    assert "Worst tracks, by Beat F" in text


def test_write_report_with_beats_only_track_features_row_that_tracks_beats(dataset, tmp_path):
    (dataset / "references" / "one.jams").unlink()
    (dataset / "beats").mkdir()
    (dataset / "beats" / "one.txt").write_text("".join(f"{index / 2}\n" for index in range(80)))
    rows = ["baseline", "structure-nn"]
    report = write_report(dataset, tmp_path / "out", algorithms=rows, n_jobs=1)
    assert (report.n_songs, report.failures) == (2, [])
    assert "the score of baseline" in report.page.read_text()
