import json
import shutil
from pathlib import Path

import jams
import numpy as np
import pytest
import soundfile

from msaf_skip.annotations.beat_files import read_beats
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.cli import main
from msaf_skip.datasets.importing import import_dataset
from msaf_skip.datasets.layout import list_tracks
from msaf_skip.datasets.parsers import PARSERS
from msaf_skip.evaluation.table1 import table1
from msaf_skip.training.train import train

LAB = "0\t10\tverse\n10\t20\tchorus\n"
CHORDS = """# title: A Song
# artist: A Band

0.0\tA, verse, | C:maj | G:maj |
5.0\t| C:maj | x2, (voice
10.0\tB, chorus, | F:maj |
20.0\tend
"""
# For each kind: its files, the name that its audio is known by, and the track's id.
SOURCES = {
    "salami": (
        {
            "annotations/12/textfile1.txt": "0.0\tA, a, Verse\n",
            "annotations/12/parsed/textfile1_uppercase.txt": "0\tSilence\n0\tA\n10\tB\n20\tEnd",
            "annotations/12/parsed/textfile1_lowercase.txt": "0\ta\n5\ta'\n10\tb\n20\tEnd",
            "annotations/12/parsed/textfile1_functions.txt": "0\tverse\n10\tchorus\n20\tEnd",
            "annotations/12/parsed/textfile2_uppercase.txt": "0\tA\n15\tB\n20\tEnd\n20\tSilence",
        },
        "SALAMI_12.wav",
        "12",
    ),
    "harmonix": (
        {
            "dataset/segments/0001_song.txt": "0.0 verse\n10.0 chorus\n20.0 end\n",
            "dataset/beats_and_downbeats/0001_song.txt": "0.0\t1\t1\n0.5\t2\t1\n",
            "dataset/metadata.csv": 'File,Title,Artist,Duration\n0001_song,"1, 2",A Band,20\n',
        },
        "0001.wav",
        "0001_song",
    ),
    "rwc": (
        {"RM-P001.CHORUS.TXT": '0\t1000\t"verse"\n1000\t2000\t"chorus"\t(+1)\n'},
        "RWC_P001.wav",
        "RM-P001",
    ),
    "billboard": ({"0003/salami_chords.txt": CHORDS}, "3/audio.wav", "0003"),
    "lab": ({"Café [live] 1.5.lab": LAB}, "cafe\u0301 [LIVE] 1.5.WAV", "Café [live] 1.5"),
}


def write_files(directory, files):
    """Write text files, and silent audio for a content that is a duration in seconds."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content, encoding="utf-8")
        else:
            soundfile.write(path, np.zeros(content * 8000), 8000)
    return directory


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_import(tmp_path, out):
    def write_and_import(files, kind="lab", **options):
        return import_dataset(kind, write_files(tmp_path / "in", files), out, **options)

    return write_and_import


@pytest.mark.parametrize("kind", PARSERS)
def test_import_dataset_any_kind_writes_valid_jams_and_links_audio(run_import, out, tmp_path, kind):
    files, audio_name, track_id = SOURCES[kind]
    assert run_import(files, kind).without_audio == [track_id]

    audio = write_files(tmp_path / "sound", {audio_name: 20, "other.wav": 1})
    result = run_import(files, kind, audio=audio)
    assert (result.tracks, result.without_audio, result.failures) == ([track_id], [], [])
    assert result.unmatched_audio == [audio / "other.wav"]
    (track,) = list_tracks(out)
    assert track.audio.name == f"{track_id}.wav"
    assert track.audio.samefile(audio / audio_name)
    jams.load(str(track.reference), validate=True)
    sections = read_references(track.reference)["structural"]
    assert (sections.times.tolist(), sections.labels) == ([0, 10, 20], ["verse", "chorus"])


def test_import_dataset_salami_keeps_levels_and_annotators_for_msaf(run_import, out, msaf):
    run_import(SOURCES["salami"][0] | {"12.wav": 20}, "salami")
    first, second = (read_references(out / "references/12.jams", index) for index in (0, 1))
    assert first["structural"].letters == ["A", "B"]
    assert first["extended"].times.tolist() == [0, 5, 10, 20]
    assert second["structural"].times.tolist() == [0, 15, 20]
    times, labels = msaf.io.read_references(str(out / "audio/12.wav"))
    assert (times.tolist(), labels) == ([0, 10, 20], ["A", "B"])


def test_import_dataset_billboard_phrases_are_the_extended_level(run_import, out):
    run_import(SOURCES["billboard"][0], "billboard")
    reference = out / "references/0003.jams"
    assert read_references(reference)["extended"].times.tolist() == [0, 5, 10, 20]
    assert json.loads(reference.read_text())["file_metadata"]["artist"] == "A Band"


def test_import_dataset_truncated_billboard_file_fails(run_import):
    (error,) = run_import({"3.txt": CHORDS.removesuffix("20.0\tend\n")}, "billboard").failures
    assert "truncated" in str(error)


def test_import_command_reports_unused_files_and_continues(tmp_path, out, capsys):
    files = {"good.lab": LAB, "good.wav": 20, "mute.lab": LAB, "bad.lab": "", "stray.wav": 1}
    with pytest.raises(SystemExit) as exit_info:
        main(["import", "lab", str(write_files(tmp_path / "in", files)), "-o", str(out)])
    output = capsys.readouterr()
    assert exit_info.value.code == 1
    assert "Imported 2 tracks" in output.out
    no_audio, no_annotation, error = output.err.splitlines()
    assert no_audio == "No audio for: mute"
    assert no_annotation.endswith("stray.wav")
    assert error.endswith("bad.lab: the file is empty")


def test_import_dataset_duplicate_ids_match_audio_by_directory(run_import, out, tmp_path):
    audio = write_files(tmp_path / "sound", {"red/01.wav": 20, "blue/01.wav": 21})
    run_import({"red/01.lab": LAB, "blue/01.lab": LAB}, audio=audio)
    linked = {track.id: track.audio.resolve().parent.name for track in list_tracks(out)}
    assert linked == {"blue_01": "blue", "red_01": "red"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.lab": LAB, "a.csv": LAB}, "duplicate track id a"),
        ({"a.lab": LAB, "x/a.wav": 20, "y/a.wav": 20}, "could be its audio"),
        ({"a.csv": "0:00:00,verse\n0:10:00,end\n", "a.wav": 10}, "durations of 600.0 s and 10.0 s"),
    ],
)
def test_import_dataset_ambiguous_song_fails(run_import, out, files, cause):
    assert cause in str(run_import(files).failures[0])
    assert not list(out.glob("*/*"))


def test_import_dataset_duration_mismatch_warns(run_import):
    (warning,) = run_import({"a.lab": LAB, "a.wav": 45}).warnings
    assert "durations of 20.0 s and 45.0 s" in warning


def test_import_dataset_replaces_only_its_unedited_output(run_import, out, tmp_path):
    reference = out / "references/a.jams"

    def read_first_section(name="a.jams"):
        sections = read_references(out / "references" / name)["structural"]
        return sections.labels[0], sections.times[1]

    run_import({"a.lab": LAB})
    assert not run_import({"a.lab": "0 7 verse\n7 20 chorus\n"}).failures
    assert read_first_section() == ("verse", 7)

    other = write_files(tmp_path / "other", {"a.lab": LAB})
    assert "another input" in str(import_dataset("lab", other, out).failures[0])
    import_dataset("lab", other, out, prefix="new-")
    assert (read_first_section(), read_first_section("new-a.jams")) == (("verse", 7), ("verse", 10))

    for edited in (reference.read_text().replace("verse", "intro"), '{"annotations": [,]}'):
        reference.write_text(edited)
        assert "overwrite=True" in str(run_import({}).failures[0])
        assert reference.read_text() == edited
    run_import({}, overwrite=True)
    assert read_first_section() == ("verse", 7)


def test_import_dataset_unrecorded_reference_requires_overwrite(run_import, out):
    released_text = (Path(__file__).parents[1] / "released/files/salami_reference.jams").read_text()
    write_files(out, {"references/12.jams": released_text})
    layers = {
        "uppercase": "0 A\n{} B\n40 End",
        "lowercase": "0 a\n10 a\n{} b\n30 c\n40 End",
        "functions": "0 Verse\n{} Chorus\n40 End",
    }
    files = {
        f"12/parsed/textfile{number}_{layer}.txt": text.format(time)
        for number, time in ((1, 20), (2, 21))
        for layer, text in layers.items()
    }
    (error,) = run_import(files | {"12.wav": 40}, "salami").failures
    assert "overwrite=True" in str(error)
    assert (out / "references/12.jams").read_text() == released_text
    result = run_import({}, "salami", overwrite=True)
    assert (result.tracks, result.failures, result.without_audio) == (["12"], [], [])


def test_import_dataset_writes_beats_and_downbeats(run_import, out):
    run_import(SOURCES["harmonix"][0], "harmonix")
    run_import(SOURCES["billboard"][0], "billboard")
    billboard, harmonix = (track.beats for track in reversed(list_tracks(out)))
    assert harmonix.read_text() == "0.0000\t1\n0.5000\t2\n"
    assert billboard == out / "downbeats/0003.txt"
    assert read_beats(billboard).downbeats.tolist() == [0, 2.5, 5, 7.5, 10]


def test_import_dataset_words_and_beats_follow_their_song(run_import, out):
    words, beats = "word_start,word_end,line_end\n1.5,2,nan\n", "0.5 1\n1.0 2\n"
    files = {"sections/a.segments.txt": LAB, "words/a.csv": words, "beats/a.beats": beats}
    files |= {"b.lab": LAB, "b.beats.txt": beats, "words/b.csv": "1500,2000\n"}
    result = run_import(files)
    assert (sorted(result.tracks), result.failures) == (["a", "b"], [])
    first, second = list_tracks(out)
    assert (first.words.read_text(), second.words) == (words, None)
    assert first.beats.read_text() == second.beats.read_text() == "0.5000\t1\n1.0000\t2\n"
    (warning,) = result.warnings
    assert "the words of b were not imported" in warning


def test_import_dataset_rwc_beats_are_converted_to_seconds(run_import, out):
    run_import(SOURCES["rwc"][0] | {"BEAT/RM-P001.BEAT.TXT": "4\t4\t384\n49\t49\t48\n"}, "rwc")
    assert (out / "beats/RM-P001.txt").read_text() == "0.0400\t1\n0.4900\t2\n"


def test_import_dataset_existing_beats_of_other_format_are_kept(run_import, out):
    write_files(out, {"beats/a.beats": "0.25 1\n"})
    (warning,) = run_import({"a.lab": LAB, "a.beats": "0.5 1\n"}).warnings
    assert "a.beats exists" in warning
    assert list_tracks(out)[0].beats.read_text() == "0.25 1\n"


def test_import_dataset_invalid_beats_keep_the_sections(run_import):
    files = SOURCES["harmonix"][0] | {"dataset/beats_and_downbeats/0001_song.txt": "0.5\nnone\n"}
    result = run_import(files, "harmonix")
    assert result.tracks == ["0001_song"]
    assert "0001_song.txt: line 2: 'none' is not a time" in result.warnings[0]


def test_import_dataset_reads_json_results_and_ignores_other_json(run_import, out):
    segments = [{"start": 0, "end": 20, "label": "verse"}]
    text = json.dumps({"segments": segments, "beats": [1, 2], "beat_positions": [4, 1]})
    files = {"a.json": text, "b.json": text, "b.lab": LAB, "tags.json": '{"title": "A"}'}
    result = run_import(files)
    assert (sorted(result.tracks), result.failures) == (["a", "b"], [])
    assert [file.name for file in out.glob("beats/*.txt")] == ["a.txt"]
    assert read_beats(out / "beats/a.txt").downbeats.tolist() == [2]


def test_import_dataset_undecodable_audio_warns(run_import):
    result = run_import({"a.lab": LAB, "a.mp3": "not audio"})
    assert result.tracks == ["a"]
    assert "a.mp3: cannot be decoded" in result.warnings[0]


def test_import_dataset_existing_audio_is_never_replaced(run_import, out):
    write_files(out, {"audio/a.wav": 21})
    assert "remove one" in str(run_import({"a.lab": LAB, "a.wav": 20}, overwrite=True).failures[0])
    assert soundfile.info(out / "audio/a.wav").duration == 21


def test_import_dataset_moved_audio_is_relinked(run_import, out, tmp_path):
    run_import({"a.lab": LAB}, audio=write_files(tmp_path / "here", {"a.wav": 20}))
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert run_import({}, audio=moved).failures == []
    assert (out / "audio/a.wav").samefile(moved / "a.wav")


def test_import_dataset_output_inside_source_can_be_rerun(song_file):
    directory = write_files(song_file.parent, {"song.txt": "0 verse\n10 chorus\n"})
    for _ in range(2):
        result = import_dataset("lab", directory, directory / "dataset")
        assert (result.tracks, result.failures, result.unmatched_audio) == (["song"], [], [])
    (track,) = list_tracks(directory / "dataset")
    assert read_references(track.reference)["structural"].duration == pytest.approx(40)
    assert track.skip_profile.samefile(directory / "song.skips.csv")
    assert track.analysis.samefile(directory / "song.analysis.json")


def test_import_dataset_jams_0_2_can_be_scored_and_trained_on(dataset, out, tmp_path):
    rows = [(0, 0, "Silence"), (0, 12, "A"), (12, 12, "B"), (24, 16, "A'")]
    data = [
        {"time": time, "duration": duration, "value": value, "confidence": 1}
        for time, duration, value in rows
    ]
    document = {
        "file_metadata": {"jams_version": "0.2.0", "duration": 40},
        "annotations": [{"namespace": "segment_salami_upper", "data": data, "sandbox": {}}],
    }
    (dataset / "references/one.jams").write_text(json.dumps(document))
    shutil.copy(dataset / "references/one.jams", dataset / "references/two.jams")
    assert import_dataset("salami", dataset, out).tracks == ["one", "two"]
    for directory in (dataset, out):
        table = table1(
            directory, tmp_path / f"table of {directory.name}", algorithms=["baseline"], n_jobs=1
        )
        assert table.summary["inner_0.5F"].item() == pytest.approx(1.3364 * 2 / 3 / 1.224267)
    card = train(list_tracks(dataset), "skipprofile-nn", tmp_path / "w", steps=1, n_jobs=1)
    assert card.song_ids == ["one", "two"]
