"""Run each page's examples, in order, in a directory with the files that they name.

Blocks marked `python` or `sh` are run. In the others, only the commands' options are checked.
"""

import re
import shlex
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import sessions_data
import soundfile
from conftest import SAMPLE_RATE
from typer.main import get_command
from typer.testing import CliRunner

import msaf_skip
from msaf_skip.annotations.jams_files import read_references
from msaf_skip.cli import build_app
from msaf_skip.datasets.simulated import simulate_dataset
from msaf_skip.detectors.options import DetectorOptions
from msaf_skip.detectors.song import Song
from msaf_skip.detectors.weights import SHIPPED
from msaf_skip.skips.simulate import Settings
from msaf_skip.skips.simulate_log import Audience, song_plays

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]
)


def extract_examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture(scope="module")
def example_files(shared_dataset, song_samples, tmp_path_factory):
    directory = tmp_path_factory.mktemp("example_files")
    shutil.copytree(shared_dataset, directory / "dataset")
    shutil.copytree(shared_dataset / "audio", directory / "album")
    shutil.copy(shared_dataset / "references/one.jams", directory / "dataset/references/three.jams")
    shutil.copy(shared_dataset / "audio/one.wav", directory / "dataset/audio/three.wav")
    profiles = simulate_dataset(directory / "dataset", overwrite=True, n_jobs=1)
    shutil.copytree(directory / "dataset", directory / "generated-songs")
    shutil.copy(profiles[0], directory / "song.skips.csv")
    shutil.copy(SHIPPED / "audio-nn-finetune.safetensors", directory / "mine.safetensors")
    soundfile.write(directory / "song.mp3", song_samples, SAMPLE_RATE)
    levels = read_references(shared_dataset / "references" / "one.jams")
    rng, settings = np.random.default_rng(0), Settings(streams=(8000, 8000))
    plays = [song_plays(name, levels, rng, settings, Audience(3)) for name in ("007", "one", "two")]
    (directory / "logs").mkdir()
    pd.concat(plays).to_csv(directory / "logs" / "plays.csv", index=False)
    log = sessions_data.simulate_log(60)
    tables = (log, *sessions_data.split_halves(log)[:2])
    for name, table in zip(("log", "history", "upcoming"), tables, strict=True):
        table.to_csv(directory / f"{name}.csv", index=False)
    return directory


def run_commands(lines):
    for line in lines.splitlines():
        program, *arguments = shlex.split(line)
        assert program == "msaf-skip"
        result = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"


@pytest.mark.parametrize("page", [*filter(extract_examples, PAGES)], ids=lambda page: page.name)
def test_page_examples_run(page, example_files, song_samples, msaf, request, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # Workers would take longer than the work
    shutil.copytree(example_files, ".", dirs_exist_ok=True)
    # The names that examples use without defining them.
    names = {
        "msaf": msaf,
        "msaf_skip": msaf_skip,
        "samples": song_samples.repeat(2),
        "profiles": sorted(Path("dataset/skip_profiles").glob("*.csv")),
        "ax": plt.subplots()[1],
    }
    request.addfinalizer(lambda: plt.close("all"))
    for language, code in extract_examples(page):
        if language == "sh":
            run_commands(code)
            continue
        if "from msaf_skip import sessions" in code:
            pytest.importorskip("xgboost")
        if "tcp://HOST:8786" in code:
            code = code.replace("tcp://HOST:8786", request.getfixturevalue("scheduler"))
        exec(compile(code.replace('"/data/', '"'), page.name, "exec"), names)


def test_architecture_example_detector_finds_sections(song_samples, section_times):
    names = {}
    ((_, code),) = extract_examples(ROOT / "docs" / "architecture.md")
    exec(code, names)
    result = names["detect"](Song(song_samples, SAMPLE_RATE), DetectorOptions(), None)
    assert result.times == pytest.approx(section_times, abs=0.5)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_cli_page_lists_every_command():
    app = build_app()
    commands = {info.name for info in (*app.registered_commands, *app.registered_groups)}
    listed = re.findall(r"^\| `([\w-]+)", (ROOT / "docs" / "cli.md").read_text("utf-8"), re.M)
    assert set(listed) == commands


def list_flags(command):
    flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    return flags.union({"--help"}, *map(list_flags, getattr(command, "commands", {}).values()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_flags_belong_to_commands_on_page(page):
    program, text = get_command(build_app()), page.read_text("utf-8")
    mentioned = program.commands.keys() & set(re.findall(r"(?:`|msaf-skip )([\w-]+)", text))
    valid_flags = {"--help", *(flag for option in program.params for flag in option.opts)}
    valid_flags.update(*(list_flags(program.commands[name]) for name in mentioned))
    assert set(re.findall(r"`(--[\w-]+)", text)) <= valid_flags, f"commands: {sorted(mentioned)}"
    for name, rest in re.findall(r"msaf-skip ([a-z][\w-]*)([^`#\n]*)", text):
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", rest)) <= list_flags(
            program.commands[name]
        )


def test_api_page_lists_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    listed = re.findall(r"^::: msaf_skip\.(\w+)$", page, re.M)
    assert {*listed, "__version__"} == set(msaf_skip.__all__)
