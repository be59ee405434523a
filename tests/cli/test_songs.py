import io
import json
import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import soundfile

from msaf_skip.annotations.writer import FORMATS
from msaf_skip.cli import main


@pytest.fixture
def segment(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["segment", "-j", "1", *map(str, arguments)])
        return stop.value.code, *capsys.readouterr()

    return run


def test_main_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "msaf_skip", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "table1" in process.stdout
    assert "typer" in loaded
    assert loaded.isdisjoint({"numpy", "torch", "msaf", "duckdb"})


def test_segment_without_out_prints_sections(segment, song_file):
    status, out, _ = segment(song_file, "-a", "baseline", "--spacing", 25)
    assert status == 0
    assert [line.split()[:2] for line in out.splitlines()[1:]] == [
        ["0.00", "25.00"],
        ["25.00", "40.00"],
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_segment_printed_format_equals_file(capsysbinary, song_file, monkeypatch, format):
    monkeypatch.chdir(song_file.parent)

    def run_command(*flags):
        with pytest.raises(SystemExit, match="0"):
            main(["segment", "song.wav", "-a", "baseline", "-f", format, *flags])
        return capsysbinary.readouterr().out

    before = set(song_file.parent.glob("[!.]*"))
    run_command("-o", ".")
    (file,) = set(song_file.parent.glob("[!.]*")) - before
    assert run_command() == run_command("-o", "-") == file.read_bytes()


def test_segment_several_songs_print_only_as_json(segment, shared_dataset):
    arguments = [shared_dataset / "audio", "-a", "baseline", "-f"]
    status, out, errors = segment(*arguments, "lab")
    assert (status, out) == (1, "")
    assert "add -o" in errors
    out = segment(*arguments, "json")[1]
    first, end = json.JSONDecoder().raw_decode(out)
    assert [first["source"][:3], json.loads(out[end:])["source"][:3]] == ["one", "two"]


def test_segment_stdin_is_read_as_audio(segment, song_file, tmp_path, monkeypatch):
    def run_piped(content, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        return segment("-", "-a", "baseline", "-f", "lab", *flags)

    song = song_file.read_bytes()
    assert run_piped(song) == segment(song_file, "-a", "baseline", "-f", "lab")
    assert [run_piped(song, "-o", tmp_path, "--spacing", spacing)[0] for spacing in (5, 12)] == [
        0,
        0,
    ]
    assert (tmp_path / "stdin.lab").read_text() == run_piped(song)[1]
    assert "another input" in run_piped(song[:-4000], "-o", tmp_path)[2]
    assert run_piped(b"") == (1, "", "error: stdin: the file is empty\n")


def test_segment_rekordbox_writes_one_file_for_batch(segment, dataset, tmp_path):
    inputs = [dataset / "audio", dataset / "skip_profiles/one.csv"]
    arguments = [*inputs, "-a", "baseline", "-f", "rekordbox", "-o", tmp_path / "out"]
    status, _, errors = segment(*arguments)
    assert (status, len(errors.splitlines())) == (1, 1)
    (file,) = tmp_path.glob("out/[!.]*")
    tracks = ElementTree.parse(file).findall("COLLECTION/TRACK")
    assert [track.get("Name") for track in tracks] == ["one", "two"]
    next(dataset.glob("audio/two.*")).unlink()
    segment(*arguments)
    assert len(ElementTree.parse(file).findall("COLLECTION/TRACK")) == 1


def test_segment_analysis_input_selects_ten(segment, song_file, tmp_path):
    analysis = song_file.with_name("song.analysis.json")
    for name, arguments in {
        "alone": [analysis],
        "named": [song_file, "--analysis", analysis],
    }.items():
        assert segment(*arguments, "-o", tmp_path / name, "--format", "json")[0] == 0
        result = json.loads((tmp_path / name / "song.json").read_text())
        assert result["algorithm"] == "ten"
        assert [section["start"] for section in result["sections"]] == [0, 10, 20, 30]


@pytest.mark.parametrize("jobs", [1, 2])
def test_segment_bad_inputs_do_not_stop_batch(segment, song_file, tmp_path, jobs):
    directory = song_file.parent.rename(tmp_path / "live [1]")
    (directory / "broken.mp3").write_text("not audio")
    (directory / "cd2").mkdir()
    shutil.copy(directory / "song.wav", directory / "cd2" / "song.WAV")
    inputs = [directory, tmp_path / "*" / "song.*", tmp_path / "gone.wav"]
    status, _, errors = segment(*inputs, "-a", "baseline", "-o", tmp_path / "out", "-j", jobs)
    assert status == 1
    missing, broken = errors.splitlines()
    assert "gone.wav: no such file" in missing
    assert "broken.mp3" in broken
    assert {path.name for path in tmp_path.glob("out/[!.]*")} == {"song.jams", "cd2_song.jams"}


def test_segment_foreign_file_requires_overwrite(segment, song_file):
    arguments = [song_file.parent, "-a", "baseline", "-o", song_file.parent, "--format", "lab"]
    lab = song_file.with_suffix(".lab")
    lab.write_text("0 20 my verse")
    assert segment(*arguments, "--skip-existing")[0] == 0
    status, _, errors = segment(*arguments)
    assert (status, lab.read_text()) == (1, "0 20 my verse")
    assert "song.lab" in errors and "--overwrite" in errors
    assert segment(*arguments, "--overwrite")[0] == 0
    assert segment(*arguments, "--spacing", 5)[0] == 0
    assert lab.read_text().startswith("0.000000\t5.000000")


@pytest.mark.parametrize("flags", [[], ["--skip-existing"]])
def test_segment_other_song_of_same_name_keeps_first_result(
    segment, shared_dataset, tmp_path, flags
):
    for album in ("one", "two"):
        (tmp_path / album).mkdir()
        shutil.copy(next(shared_dataset.glob(f"audio/{album}.*")), tmp_path / album / "01.wav")
    arguments = ["-a", "baseline", "-o", tmp_path / "out", *flags]
    assert segment(tmp_path / "one", *arguments)[0] == 0
    first = (tmp_path / "out/01.jams").read_bytes()
    status, _, errors = segment(tmp_path / "two", *arguments, "--spacing", 5)
    assert (status, (tmp_path / "out/01.jams").read_bytes()) == (1, first)
    assert "another input" in errors


def test_segment_skip_existing_redoes_changed_song(segment, song_file, tmp_path):
    arguments = [song_file, "-a", "baseline", "-o", tmp_path, "-f", "lab", "--skip-existing"]
    assert "skipped" not in segment(*arguments)[1]
    assert "skipped" in segment(*arguments)[1]
    samples, rate = soundfile.read(song_file)
    soundfile.write(song_file, samples[: 20 * rate], rate)
    assert segment(*arguments)[0] == 0
    assert (tmp_path / "song.lab").read_text().split()[-3] == "20.000000"


def test_segment_earlier_results_are_not_inputs(segment, song_file):
    song_file.unlink()
    arguments = [song_file.parent, "-a", "ten", "-o", song_file.parent / "out", "-f", "json"]
    first = segment(*arguments)
    assert first[0] == 0
    assert segment(*arguments) == first


def test_segment_input_is_kept_despite_overwrite(segment, song_file):
    analysis = song_file.with_name("song.analysis.json").rename(song_file.with_name("song.json"))
    before = analysis.read_bytes()
    status, _, errors = segment(analysis, "-o", analysis.parent, "-f", "json", "--overwrite")
    assert (status, analysis.read_bytes()) == (1, before)
    assert "is an input" in errors


@pytest.mark.skipif(sys.platform != "linux", reason="needs links, and any bytes in a name")
def test_segment_undecodable_names_and_broken_links_do_not_stop_batch(shared_dataset, tmp_path):
    music = tmp_path / "music"
    music.mkdir()
    for name in (os.fsdecode(b"caf\xe9.wav"), "\u6b4c.wav"):
        (music / name).symlink_to(shared_dataset / "audio/one.wav")
    (music / "loop.wav").symlink_to("loop.wav")
    (music / "linked").symlink_to(shared_dataset / "audio")
    (music / "unplugged").symlink_to("gone")
    argv = ["segment", music, "-a", "baseline", "-j", "1", "-o", tmp_path / "out"]
    process = subprocess.run(
        [sys.executable, "-m", "msaf_skip", *argv],
        env={**os.environ, "PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        text=True,
    )
    unplugged, loop = process.stderr.splitlines()
    assert "unplugged" in unplugged and "loop.wav" in loop
    stems = {file.stem for file in tmp_path.glob("out/*.jams")}
    assert stems == {os.fsdecode(b"caf\xe9"), "\u6b4c", "one", "two"}
    assert (process.returncode, len(process.stdout.splitlines())) == (1, 4)


@pytest.mark.parametrize("target", ["references/one.jams", "skip_profiles/one.csv"])
def test_segment_dataset_files_are_kept_despite_overwrite(segment, dataset, target):
    path = dataset / target
    before = path.read_bytes()
    flags = ["-a", "baseline", "-o", path.parent, "-f", path.suffix[1:], "--overwrite"]
    status, _, errors = segment(dataset, *flags)
    assert (status, path.read_bytes()) == (1, before)
    assert path.name in errors


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-a", "nope"], "unknown algorithm"),
        (["--sensitivity", "2"], "sensitivity"),
        (["--sensitivity", "high"], "--sensitivity"),
        (["--format", "lbb"], "did you mean 'lab'"),
        (["--skip-existing"], "-o DIR"),
        (["-a", "baseline", "--hier"], "cannot run with --hier"),
        (["-a", "baseline", "--bpm", "120"], "tracks no beats, so it cannot use --bpm 120"),
        (["--beats-per-bar", "8"], "--beats-per-bar 8 must be an integer from 2 to 7"),
        (["-j", "0"], "--jobs 0 is invalid"),
        (["-"], "only input"),
        (["--weights", "gone.safetensors"], "gone.safetensors"),
        (["-a", "baseline", "--skip-profile", "p.csv"], "reads no skip profile"),
    ],
)
def test_segment_invalid_argument_prints_one_line(segment, song_file, arguments, cause):
    status, _, errors = segment(song_file, *arguments)
    assert status != 0
    (line,) = errors.splitlines()
    assert cause in line


@pytest.fixture
def add_album(shared_dataset, tmp_path):
    """Return a function that adds ``library/<album>/01.wav``."""

    def add_song(album, song):
        (tmp_path / "library" / album).mkdir(parents=True)
        shutil.copy(shared_dataset / f"audio/{song}.wav", tmp_path / "library" / album / "01.wav")

    return add_song


def test_segment_growing_library_keeps_output_names(segment, add_album, tmp_path):
    def segment_library(library="library"):
        flags = ["-a", "baseline", "-o", tmp_path / "out", "-f", "json", "--skip-existing"]
        status, printed, _ = segment(tmp_path / library, *flags)
        files = tmp_path.glob("out/*.json")
        sources = {file.name: json.loads(file.read_bytes())["source"] for file in files}
        return status, printed.count("skipped"), sources

    add_album("A", "one")
    assert segment_library() == (0, 0, {"01.json": "A/01.wav"})
    add_album("B", "two")
    expected = {"01.json": "A/01.wav", "B_01.json": "B/01.wav"}
    assert segment_library() == (0, 1, expected)
    (tmp_path / "library").rename(tmp_path / "moved")
    assert segment_library("moved") == (0, 2, expected)
    shutil.rmtree(tmp_path / "moved/A")
    assert segment_library("moved") == (0, 1, expected)


def test_cut_growing_library_keeps_clip_names_and_finds_sections(cli, add_album, tmp_path):
    for album, song, spacing in (("A", "one", 30), ("B", "two", 50)):
        add_album(album, song)
        flags = ["-a", "baseline", "--spacing", spacing, "-f", "lab", "--skip-existing"]
        assert cli("segment", tmp_path / "library", "-o", tmp_path / "labs", *flags)[0] == 0
        flags = ["-o", tmp_path / "clips", "--sections", tmp_path / "labs"]
        assert cli("cut", tmp_path / "library", *flags)[0] == 0
    assert sorted(clip.stem for clip in tmp_path.glob("clips/*.wav")) == [
        "01_01_section-1",
        "01_02_section-2",
        "B_01_01_section-1",
    ]


def test_segment_jsonl_prints_one_line_per_song(segment, add_album, tmp_path):
    add_album("A", "one")
    add_album("B", "two")
    status, out, errors = segment(tmp_path / "library", "gone.mp3", "-a", "baseline", "-f", "jsonl")
    assert [json.loads(line)["source"] for line in out.splitlines()] == ["A/01.wav", "B/01.wav"]
    assert (status, errors) == (1, "error: gone.mp3: no such file\n")
