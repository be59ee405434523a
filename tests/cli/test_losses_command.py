import numpy as np
import pandas as pd
import pytest

from msaf_skip.cli import main
from msaf_skip.skips.histogram import SkipProfile
from msaf_skip.skips.profile import write_profile


def write_steady_profile(path, per_bin, extra_in_third_section=0):
    """40 s in which 10,000 listeners leave at a steady rate."""
    skips = np.full(400, float(per_bin))
    skips[200:300] += extra_in_third_section
    write_profile(path, SkipProfile(skips, 10_000 - np.cumsum(skips) + skips))


@pytest.fixture
def catalogue(dataset):
    """`one` loses 2,500 of 9,000 in its second verse, where the three others lose about 500."""
    write_steady_profile(dataset / "skip_profiles" / "one.csv", 5, 20)
    for name, per_bin in (("two", 4.9), ("three", 5), ("four", 5.1)):
        write_steady_profile(dataset / "skip_profiles" / f"{name}.csv", per_bin)
    return dataset


def test_losses_command_song_in_dataset_is_compared_with_other_songs(cli, catalogue):
    status, out, _ = cli("losses", catalogue / "audio" / "one.wav", "-a", "reference")
    assert status == 0
    assert out.splitlines()[4].split()[:8] == "0:20.0 verse 9,000 27.8% 26.9 to 28.7 5.6%".split()
    assert "times the rate of 3 similar songs" in out
    assert "The clearest drop is in “verse” at 0:20.0: 27.8% of those who reach it leave" in out


def test_losses_command_corrupt_profile_does_not_stop_batch(cli, catalogue, tmp_path):
    (catalogue / "skip_profiles" / "four.csv").write_text("nonsense\n")
    status, _, errors = cli("losses", catalogue, "-a", "baseline", "-o", tmp_path / "losses.csv")
    assert status == 1
    assert ["four.csv" in line for line in errors.splitlines()] == [True]
    table = pd.read_csv(tmp_path / "losses.csv")
    assert list(table["track_id"].unique()) == ["one", "three", "two"]
    assert table[table["track_id"] == "one"]["left"].tolist() == [600, 1400, 1800, 200]


def test_losses_command_formula_label_is_escaped_in_csv(cli, catalogue, tmp_path):
    write_steady_profile(tmp_path / "mine.csv", 6)
    (tmp_path / "mine.lab").write_text("0\t10\t=1+1\n10\t40\tthe rest\n")
    arguments = [tmp_path / "mine.csv", "--sections", tmp_path / "mine.lab"]
    assert "No comparison" in cli("losses", *arguments)[1]
    for _ in range(2):
        assert cli("losses", *arguments, "--catalogue", catalogue, "-o", tmp_path / "a.csv")[0] == 0
    first = pd.read_csv(tmp_path / "a.csv").iloc[0]
    assert (first["label"], first["share"], first["n_peers"]) == ("'=1+1", 0.06, 4)
    assert first["excess"] == pytest.approx(0.01, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["song.wav", "-a", "baseline"], "song.skips.csv: no listeners column"),
        (["song.wav", "-a", "reference"], "song.wav: has no reference"),
        (["song.wav", "-o", "song.skips.csv"], "song.skips.csv: is an input"),
        (["song.wav", "--plot", "song.gif"], "song.gif: a plot's name must end in .png"),
        (["song.wav", "--by", "day,region"], "--by 'day,region' must name one column"),
        (["song.wav", "--by", "region"], "song.skips.csv: a single profile has no groups"),
        (["song.wav", "--by", "day", "--group", "1.5.24"], "'1.5.24' is not a day or a period"),
        (["song.wav", "--by", "day", "--rank", "intro"], "--by and --rank select different tables"),
        (["song.wav", "--group", "SE"], "--group SE requires --by"),
        (["song.wav", "--rank", "verse"], "choose from intro, chorus"),
        (["song.skips.csv", "--rank", "intro"], "skipprofile-nn does not label sections"),
        (["song.wav", "--catalogue", "nowhere"], "nowhere: no such file"),
        (["song.wav", "--rank", "intro", "--retention", "a.png"], "--retention requires"),
        (["song.wav", "--plot", "a.png", "--retention", "./a.png"], "must be different files"),
        (["song.wav", "--titles", "song.skips.csv"], "track_id"),
        (["gone.wav"], "gone.wav: no such file"),
    ],
)
def test_losses_command_invalid_arguments_print_one_error(
    cli, song_file, monkeypatch, arguments, cause
):
    monkeypatch.chdir(song_file.parent)
    status, _, errors = cli("losses", *arguments)
    assert (status, len(errors.splitlines())) == (1, 1)
    assert cause in errors


def test_losses_command_parquet_catalogue_provides_profile_and_trend(cli, song_file, tmp_path):
    rows = ["track_id,ms_played,duration_ms"]
    for track, left in (("song", 60), ("b", 20), ("c", 24), ("d", 22)):
        rows += [f"{track},{15_000 if play < left else 40_000},40000" for play in range(200)]
    (tmp_path / "plays.csv").write_text("\n".join(rows))
    with pytest.raises(SystemExit):
        main(["profiles", str(tmp_path / "plays.csv"), "-o", str(tmp_path / "all.parquet")])
    for source in ([song_file, "--skip-profile"], []):
        status, out, _ = cli("losses", *source, tmp_path / "all.parquet", "-a", "baseline")
        assert status == 0
        assert "0:12.0 section 2 200 30.0% 24.1 to 36.7 11.0%" in " ".join(out.split())


def test_losses_command_edited_output_requires_overwrite(cli, catalogue, tmp_path):
    arguments = ["losses", catalogue / "audio" / "one.wav", "-a", "reference", "-o", tmp_path / "a"]
    assert cli(*arguments)[0] == 0
    (tmp_path / "a").write_text(edited := (tmp_path / "a").read_text() + "my note\n")
    assert "--overwrite" in cli(*arguments)[2] and (tmp_path / "a").read_text() == edited
    assert cli(*arguments, "--overwrite")[0] == 0 and "my note" not in (tmp_path / "a").read_text()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "Skipped 2 tracks with no audio and too few skips to find sections (four, three)."),
        (["-a", "structure-nn"], "Skipped 2 tracks with no audio (four, three)."),
    ],
)
def test_losses_command_tracks_without_data_are_listed_in_one_line(
    cli, catalogue, options, expected
):
    for name in ("three", "four"):
        write_steady_profile(catalogue / "skip_profiles" / f"{name}.csv", 0.1)
    status, out, errors = cli("losses", catalogue, *options, "-j", 1)
    assert (status, errors, out.splitlines()[-1]) == (0, "", expected)


@pytest.mark.parametrize(
    "arguments",
    [
        ["logs/plays.csv"],
        ["logs"],
        ["logs/plays.csv", "--by", "region"],
        ["song.wav", "--skip-profile", "logs/plays.csv"],
        ["song.wav", "--catalogue", "logs/plays.csv"],
    ],
)
def test_losses_command_raw_log_points_to_profiles(cli, song_file, monkeypatch, arguments):
    monkeypatch.chdir(song_file.parent)
    (song_file.parent / "logs").mkdir()
    (song_file.parent / "logs/plays.csv").write_text("track_id,ms_played\nsong,1000\n")
    status, _, errors = cli("losses", *arguments)
    assert (status, len(errors.splitlines())) == (1, 1)
    assert "is a log of plays" in errors and "`msaf-skip profiles logs" in errors


def test_losses_command_writes_titled_drops_and_retention(cli, catalogue, tmp_path):
    titles, table, figure = (tmp_path / name for name in ("titles.csv", "drops.csv", "curve.svg"))
    titles.write_text("track_id,title\none,First Song\n")
    options = ["--titles", titles, "--rank", "drops", "-o", table, "--retention", figure]
    assert cli("losses", catalogue, "-a", "reference", *options, "-j", 1)[0] == 0
    assert pd.read_csv(table)[["title", "start"]].to_numpy().tolist() == [["First Song", 20]]
    assert "First Song" in figure.read_text()
