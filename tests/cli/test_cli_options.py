import pytest
import typer

from msaf_skip.cli import build_app
from msaf_skip.cli.options import translate_parameters, use_command_flags


def translate_for_command(message, *arguments):
    with use_command_flags(typer.main.get_command(build_app()), arguments):
        return translate_parameters(message)


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("segment", "cannot run with hier=True", "cannot run with --hier"),
        ("segment", "n_jobs=0 is invalid", "--jobs 0 is invalid"),
        ("segment", "pass skip_profile=, or analysis=.", "pass --skip-profile, or --analysis."),
        ("segment", "out_dir=../x: is locked", "--out ../x: is locked"),
        ("segment", "(algorithm='ten')", "(--algorithm 'ten')"),
        ("segment", "unit=s belongs to another command", "unit=s belongs to another command"),
        ("segment", "the format of the weights", "the format of the weights"),
        ("table1", "set human=False or algorithms=", "set --no-human or --algorithm"),
        ("profiles", "memory_gb must be at least 0.25", "--memory must be at least 0.25"),
        ("profiles", "set date_format=%d/%m/%Y", "set --date-format %d/%m/%Y"),
        ("sessions train", "set gap_minutes=5", "set --gap-minutes 5"),
    ],
)
def test_translate_parameters_python_spelling_becomes_flag(command, message, expected):
    assert translate_for_command(message, *command.split()) == expected


@pytest.mark.parametrize(
    "text",
    [
        "bpm=120.mp3: unreadable",
        "cannot match album/live bpm=120 take.mp3, twice",
        "album/new bpm=120.jams: cannot be written",
        "missing hier=True.mp3: no such file",
        "no label 'a bpm=3'",
        "data/format=wav/a.wav: unreadable",
    ],
)
def test_translate_parameters_user_text_is_unchanged(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "album").mkdir()
    (tmp_path / "bpm=120.mp3").touch()
    (tmp_path / "album" / "live bpm=120 take.mp3").touch()
    translated = translate_for_command(
        f"{text}; set overwrite=True", "segment", "missing hier=True.mp3"
    )
    assert translated == f"{text}; set --overwrite"
