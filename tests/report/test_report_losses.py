"""`find_losses`, mostly on counts whose results can be computed by hand."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from conftest import write_reference
from PIL import Image

from msaf_skip import MsafSkipError, Segmentation, find_losses, make_profiles, write_profiles
from msaf_skip.skips.histogram import SkipProfile
from msaf_skip.skips.profile import write_profile

# Of 1000 plays a day in each region, 100 leave in the intro and these many in the verse.
VERSE_SKIPS = {
    ("2024-05-01", "SE"): 180,
    ("2024-05-02", "SE"): 270,
    ("2024-05-01", "US"): 90,
    ("2024-05-02", "US"): 90,
    ("2024-05-01", "NO"): 45,
    ("2024-05-03", "NO"): 45,
}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def group_options(tmp_path_factory):
    """The options of a song whose catalogue is by day and region. VA is under its minimum."""
    directory = tmp_path_factory.mktemp("groups")
    rows = [("2024-05-01", "VA", 15_000)]
    for (day, region), left in VERSE_SKIPS.items():
        ends = [2000] * 100 + [15_000] * left + [40_000] * (900 - left)
        rows += [(day, region, end) for end in ends]
    plays = pd.DataFrame(rows, columns=["date", "region", "ms_played"])
    plays = plays.assign(track_id="song", duration_ms=40_000)
    write_profiles(plays, directory / "all.parquet", by=["day", "region"], min_streams=5, n_jobs=1)
    (directory / "song.lab").write_text("0 10 intro\n10 25 verse\n25 40 chorus\n")
    return {"inputs": directory / "all.parquet", "sections": directory / "song.lab", "n_jobs": 1}


def write_song(name, sections, streams=1000):
    """Write a profile and a label file from each section's label, seconds and skips."""
    labels, seconds, left = zip(*sections, strict=True)
    times = np.cumsum([0, *seconds])
    skips = np.zeros(times[-1] * 10)
    skips[times[:-1] * 10 + 5] = left
    write_profile(f"{name}.csv", SkipProfile(skips, streams - skips.cumsum() + skips))
    rows = zip(times[:-1], times[1:], labels, strict=True)
    Path(f"{name}.lab").write_text(
        "".join(f"{start}\t{end}\t{label}\n" for start, end, label in rows)
    )
    return times.tolist(), list(labels)


@pytest.mark.parametrize(
    ("options", "verses"),
    [
        ({"groups": "se", "against": "US"}, {("se", "US"): (0.25, 0.1)}),
        ({"groups": ["SE", "US"]}, {("SE", "US"): (0.25, 0.1)}),
        ({"groups": "SE, NO"}, {("SE, NO", "the rest"): (0.15, 0.1)}),
        ({"against": "US"}, {("NO", "US"): (0.05, 0.1), ("SE", "US"): (0.25, 0.1)}),
        (
            {},
            {
                ("NO", "the rest"): (0.05, 0.175),
                ("SE", "the rest"): (0.25, 0.075),
                ("US", "the rest"): (0.1, 0.15),
            },
        ),
        (
            {"by": "day", "groups": "2024-05-03..", "against": "2024-05-02..2024-05-02"},
            {("2024-05-03..", "2024-05-02..2024-05-02"): (0.05, 0.2)},
        ),
    ],
)
def test_find_losses_by_group_sums_and_compares_values(group_options, options, verses):
    table = find_losses(**group_options, **{"by": "region", **options}).table
    rows = table[table["label"] == "verse"].set_index(["group", "against"])
    assert list(rows.index) == list(verses)
    shares = np.array(list(verses.values()))
    assert rows[["share", "other_share"]].to_numpy() == pytest.approx(shares)
    assert rows["difference"].to_numpy() == pytest.approx(shares[:, 0] - shares[:, 1])
    is_clear = (table["difference_low"] > 0) | (table["difference_high"] < 0)
    assert is_clear.tolist() == (table["label"] == "verse").tolist()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"by": "region", "groups": "VA"},
            "no plays in VA, or fewer than the catalogue's minimum; it has NO, SE, US$",
        ),
        ({"by": "region", "groups": "SE,US", "against": "US"}, "US is in two groups"),
        ({"by": "day", "groups": "2024-05-01.."}, "no other date to compare with"),
        ({"by": "day", "groups": "2024-05-03..2024-05-01"}, "not a day or a period"),
    ],
)
def test_find_losses_invalid_groups_raise(group_options, options, cause):
    with pytest.raises(MsafSkipError, match=cause):
        find_losses(**group_options, **options)


def test_losses_command_two_regions_prints_and_plots(cli, group_options):
    song = [group_options["inputs"], "--sections", group_options["sections"]]
    groups = ["--by", "region", "--group", "SE", "--against", "US"]
    status, out, _ = cli("losses", *song, *groups, "--plot", "regions.png")
    assert status == 0 and Image.open("regions.png").width > 1000
    assert "0:10.0 verse 1,800 25.0% 1,800 10.0% +15.0 +1" in " ".join(out.split())
    assert "“verse” at 0:10.0: 25.0% of those who reach it leave in SE, and 10.0% in US" in out


def test_find_losses_two_mixes_pairs_sections_by_label_and_order(cli):
    write_song(
        "radio", [("Verse", 20, 100), ("Chorus", 20, 90), ("=$x$", 5, 0), ("Chorus", 15, 81)]
    )
    write_song(
        "album", [("intro", 30, 200), ("verse 1", 20, 80), ("chorus", 20, 72), ("chorus", 30, 324)]
    )
    files = {"sections": "radio.lab", "against": "album.csv", "against_sections": "album.lab"}
    losses = find_losses("radio.csv", **files, out="mixes.csv", plot="mixes.svg", n_jobs=1)
    table = pd.read_csv("mixes.csv")
    assert table["label"].tolist() == ["intro", "Verse", "Chorus", "'=$x$", "Chorus"]
    np.testing.assert_allclose(table["other_start"], [0, 30, 50, np.nan, 70])
    np.testing.assert_allclose(table["difference"], [np.nan, 0, 0, np.nan, -0.4], atol=1e-6)
    assert "“Chorus” at 0:45.0: 10.0% of those who reach it leave in radio, and 50.0%" in str(
        losses
    )
    assert "from 0:45.0 to 1:00.0 in one and from 1:10.0 to 1:40.0 in the other" in str(losses)
    shares, _ = losses.plot().axes
    widths = [bar.get_width() for bar in shares.patches]
    np.testing.assert_allclose(widths, [np.nan, 10, 10, 0, 10, 20, 10, 10, np.nan, 50])
    status, _, errors = cli("losses", "radio.csv", "--sections=radio.lab", "--against=album.csv")
    assert status == 1 and "has no labelled sections (--against-sections)" in errors


def test_find_losses_two_profiles_of_one_recording_use_same_sections():
    for region, left in (("SE", 180), ("US", 90)):
        Path(region).mkdir()
        write_song(f"{region}/song", [("intro", 10, 100), ("verse", 30, left)])
    table = find_losses("SE/song.csv", sections="SE/song.lab", against="US/song.csv").table
    assert table["difference"].tolist() == pytest.approx([0, 0.1])
    assert (table["group"][0], table["against"][0]) == ("SE/song.csv", "US/song.csv")


def test_find_losses_mixes_without_common_label_raise():
    write_song("a", [("A", 10, 1), ("B", 30, 1)])
    write_song("b", [("intro", 10, 1), ("verse", 30, 1)])
    with pytest.raises(MsafSkipError, match=r"none of its section labels \(A, B\)"):
        find_losses("a.csv", sections="a.lab", against="b.csv", against_sections="b.lab")


@pytest.fixture
def songs():
    plans = {
        "slow": (
            [("silence", 1, 10), ("Intro", 29, 290), ("verse", 30, 0), ("Refrain", 9, 0)],
            1000,
        ),
        "late": ([("intro", 5, 100), ("pre-chorus", 75, 400), ("chorus", 20, 7)], 1000),
        "hook": ([("chorus", 20, 300), ("intro", 5, 10), ("verse", 30, 50)], 1000),
        "rare": ([("intro", 10, 3), ("chorus", 30, 0)], 4),
        "tune": ([("intro", 10, 200), ("solo", 30, 0)], 1000),
    }
    for directory in ("references", "skip_profiles"):
        Path("songs", directory).mkdir(parents=True)
    for name, (sections, streams) in plans.items():
        times, labels = write_song(f"songs/skip_profiles/{name}", sections, streams)
        write_reference(Path(f"songs/references/{name}.jams"), times, labels)
    return "songs"


def test_find_losses_rank_intro_sorts_by_intro_loss(songs):
    table = find_losses(songs, rank="intro", n_jobs=1).table
    assert table["track_id"].tolist() == ["slow", "tune", "late", "rare", "hook"]
    np.testing.assert_allclose(table["intro_end"], [30, 10, 5, 10, np.nan])
    np.testing.assert_allclose(table["left_in_intro"], [0.3, 0.2, 0.1, 0.75, np.nan])


def test_find_losses_rank_chorus_sorts_by_fraction_reached(songs, cli):
    losses = find_losses(songs, rank="chorus", n_jobs=1)
    assert losses.table["track_id"].tolist() == ["late", "slow", "hook", "rare", "tune"]
    np.testing.assert_allclose(losses.table["chorus_start"], [80, 60, 0, 10, np.nan])
    np.testing.assert_allclose(losses.table["reached_chorus"], [0.5, 0.7, 1, 0.25, np.nan])
    points = losses.plot().axes[1].collections[1].get_offsets()
    assert points.tolist() == [[80, 50], [60, 70], [0, 100]]
    out = cli("losses", songs, "--rank", "chorus", "-j", 1)[1]
    line = "late 1,000 0:05.0 10.0% 8.3 to 12.0 1:20.0 50.0% 46.9 to 53.1"
    assert out.splitlines()[1].split() == line.split()


def test_plot_many_songs_shows_four_with_caption(songs):
    figure = find_losses(songs, algorithm="reference", n_jobs=1).plot()
    assert len(figure.axes) == 8 and figure.get_suptitle() == "The 4 clearest of 5 songs"


FORM = Segmentation(np.array([0, 10, 20, 30, 40.0]), ["intro", "verse", "bridge", "outro"])
TRACK_IDS = [f"spotify:track:{number}" for number in range(8)]
FORMS = dict.fromkeys(TRACK_IDS, FORM)


def make_plays(track_id, skip_counts, streams, **columns):
    """Return a log of a 40 s song, with `skip_counts` in the middle of each 10 s."""
    positions = np.repeat([5000, 15_000, 25_000, 35_000], skip_counts)
    positions = np.pad(positions, (0, streams - len(positions)), constant_values=40_000)
    return pd.DataFrame(
        {"track_id": track_id, "ms_played": positions, "duration_ms": 40_000, **columns}
    )


@pytest.fixture(scope="module")
def plays():
    """Eight songs of one curve. The last is skipped twice as much, and the fourth has a drop."""
    counts = [np.array([400, 100, 100, 100]) + number for number in range(8)]
    counts[3][2], counts[7] = 400, [760, 180, 175, 170]
    return pd.concat(map(make_plays, TRACK_IDS, counts, [4000] * 8, strict=True))


@pytest.fixture(scope="module")
def catalogue_file(plays, tmp_path_factory):
    path = tmp_path_factory.mktemp("catalogue") / "all.parquet"
    write_profiles(plays, path, n_jobs=1)
    return path


def test_find_losses_in_memory_inputs_equal_catalogue_file(plays, catalogue_file):
    expected = find_losses(catalogue_file, sections=FORMS, n_jobs=1).table
    assert expected["track_id"].unique().tolist() == TRACK_IDS
    profiles = make_profiles(plays, n_jobs=1)
    section_table = expected[["track_id", "start", "end", "label"]]
    for inputs, sections in ((plays, FORMS), (profiles, section_table), (dict(profiles), FORMS)):
        table = find_losses(inputs, sections=sections, n_jobs=1).table
        pd.testing.assert_frame_equal(table, expected)
    single = find_losses(profiles[TRACK_IDS[3]], sections=FORM, catalogue=profiles).table
    assert single["hazard_ratio"].tolist() == expected["hazard_ratio"][12:16].tolist()


def test_find_losses_audio_with_in_memory_profiles_matches_by_file_name(plays, song_file):
    log = plays.replace({"track_id": {TRACK_IDS[3]: "song"}})
    losses = find_losses(song_file.parent, skip_profile=log, sections=FORM, n_jobs=1)
    assert losses.drops[["track_id", "label"]].to_numpy().tolist() == [["song", "bridge"]]
    assert list(losses.skipped.values()) == ["no audio"] * 7


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"inputs": {"a": "a.csv"}}, "got a str for 'a'"),
        ({"inputs": [SkipProfile([1], [2])]}, "must contain paths, got a SkipProfile"),
        ({"inputs": SkipProfile([1], [2]), "by": "device"}, "not counted by device"),
        ({"inputs": SkipProfile([1], [2]), "sections": pd.DataFrame()}, "lacks the columns start"),
        ({"inputs": {}}, "no skip profiles"),
    ],
)
def test_find_losses_invalid_in_memory_input_raises(arguments, cause):
    with pytest.raises(MsafSkipError, match=cause):
        find_losses(**arguments)


def test_find_losses_reports_drop_and_level_separately(catalogue_file):
    losses = find_losses(catalogue_file, sections=FORMS, n_jobs=1)
    (drop,) = losses.drops.to_dict("records")
    assert (drop["track_id"], drop["label"]) == (TRACK_IDS[3], "bridge")
    assert drop["extra_skips"] == pytest.approx(300, abs=10)
    assert losses.levels["track_id"][0] == TRACK_IDS[7]
    assert losses.levels["level"][0] == pytest.approx(1.95, abs=0.1)
    assert str(losses).count("The clearest drop") == 1
    assert "The worst drops, corrected for 8 songs" in str(losses)
    for rank, expected in (("drops", losses.drops), ("level", losses.levels)):
        ranked = find_losses(catalogue_file, sections=FORMS, rank=rank, plot="a.png", n_jobs=1)
        pd.testing.assert_frame_equal(ranked.table, expected)
        assert expected["track_id"][0] in str(ranked)


def test_plot_retention_shows_title_sections_and_both_curves(catalogue_file):
    Path("titles.csv").write_text(f"Track ID;Title\n{TRACK_IDS[3]};$5 <b>Blues\n")
    losses = find_losses(catalogue_file, sections=FORMS, titles="titles.csv", n_jobs=1)
    assert losses.plot().axes[0].get_title("left") == r"\$5 <b>Blues"
    (axes,) = losses.plot_retention(TRACK_IDS[3]).axes
    assert axes.get_title("left") == r"\$5 <b>Blues"
    assert set(FORM.labels) < {text.get_text() for text in axes.texts}
    song, catalogue = (line.get_ydata()[100] for line in axes.lines)
    assert song == pytest.approx(100 - 403 / 40)
    assert catalogue == pytest.approx(100 - (2418 + 760) / 7 / 40)
    with pytest.raises(MsafSkipError, match="track_id='x' is not in the result"):
        losses.plot_retention("x")


@pytest.mark.parametrize(
    "titles",
    [
        {7: "Seven", 8: None},
        pd.Series(["Seven"], [7]),
        pd.DataFrame({"id": [7, 8], "track_name": ["Seven", None]}),
    ],
)
def test_find_losses_titles_of_any_type_fall_back_to_id(titles):
    profiles = {track_id: SkipProfile([1, 1], [9, 8]) for track_id in (7, 8)}
    table = find_losses(profiles, algorithm="baseline", titles=titles, n_jobs=1).table
    assert table["title"].tolist() == ["Seven", "8"]


def test_repr_html_shows_escaped_tables_of_clearest_songs(catalogue_file):
    sections = dict.fromkeys(TRACK_IDS, Segmentation(FORM.times, ["<i>"] * 4))
    titles = {TRACK_IDS[3]: "<b>Blues"}
    html = find_losses(catalogue_file, sections=sections, titles=titles, n_jobs=1)._repr_html_()
    assert html.count("<table") == 6 and "The 5 clearest of 8 songs" in html
    assert "&lt;b&gt;Blues" in html and "<b>" not in html and "<i>" not in html


def test_find_losses_by_any_column_totals_differences_within_songs():
    """Radio plays the disliked song more, but within each song it loses 5 points more."""
    log = pd.concat(
        make_plays(track_id, [left, 0, 0, 0], streams, Source=source)
        for track_id, source, left, streams in [
            ("disliked", "radio", 550, 1000),
            ("disliked", "album, full", 50, 100),
            ("liked", "radio", 15, 100),
            ("liked", "album, full", 100, 1000),
            ("radio only", "radio", 10, 100),
        ]
    )
    options = {"algorithm": "baseline", "by": "source", "n_jobs": 1}
    losses = find_losses(log, groups="RADIO", against="album, full", **options)
    (total,) = losses.totals.to_dict("records")
    assert [total[name] for name in ("n_songs", "streams", "left", "other_left")] == [
        2,
        1100,
        565,
        150,
    ]
    assert total["difference"] == pytest.approx(0.05)
    assert "Total across songs" in str(losses) and list(losses.skipped) == ["radio only"]
    # A third source in one song must not split the other song's pair off the totals.
    log = pd.concat([log, make_plays("liked", [100, 0, 0, 0], 100, Source="preview")])
    totals = find_losses(make_profiles(log, by="source", n_jobs=1), **options).totals
    assert totals[["group", "against", "n_songs", "left", "other_left"]].to_numpy().tolist() == [
        ["album, full", "the rest", 2, 150, 665],
        ["preview", "the rest", 1, 100, 115],
        ["radio", "the rest", 2, 565, 250],
    ]


@pytest.mark.parametrize(
    "output", ["songs/references/late.jams", "songs/skip_profiles/late.csv", "titles.csv"]
)
def test_save_with_overwrite_never_replaces_file_that_was_read(songs, output):
    Path("titles.csv").write_text("track_id,title\nslow,Slow\n")
    content = Path(output).read_bytes()
    inputs = songs if output.endswith(".jams") else "songs/skip_profiles/slow.csv"
    options = {"algorithm": "baseline", "titles": "titles.csv", "n_jobs": 1}
    with pytest.raises(MsafSkipError, match="is an input"):
        find_losses(inputs, out=output, overwrite=True, **options)
    with pytest.raises(MsafSkipError, match="is an input"):
        find_losses(inputs, **options).save(output, overwrite=True)
    assert Path(output).read_bytes() == content


def test_save_in_memory_result_replaces_only_own_output(plays):
    plays.to_csv("plays.csv")
    losses = find_losses(plays, sections=FORMS, out="losses.csv", n_jobs=1)
    find_losses(plays, algorithm="baseline", out="losses.csv", n_jobs=1)
    assert set(pd.read_csv("losses.csv")["sections"]) == {"baseline"}
    with pytest.raises(MsafSkipError, match="no record that msaf_skip wrote it"):
        losses.save("plays.csv")
