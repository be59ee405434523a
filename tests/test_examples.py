import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
import soundfile

from msaf_skip import load
from msaf_skip.detectors.registry import DETECTORS
from msaf_skip.detectors.weights import open_weights

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Run an example as a script in an empty directory, and return its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # Workers would take longer than the work

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_segment_a_song_default_writes_sections_plot_and_clicks(run_example):
    output = run_example("segment_a_song.py")
    (lab,) = Path("example_output/segment").glob("*.lab")
    sections = load(lab)
    assert len(sections.labels) >= 3
    assert [line.split()[-1] for line in output.splitlines()[:-1]] == sections.labels
    assert lab.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    clicks = soundfile.info(lab.with_suffix(".clicks.wav"))
    assert clicks.duration == pytest.approx(sections.duration, abs=0.1)


def test_segment_a_song_given_file_writes_nothing_beside_it(run_example, song_file):
    before = set(song_file.parent.iterdir())
    run_example("segment_a_song.py", song_file)
    assert load(Path("example_output/segment/song.lab")).duration == pytest.approx(40)
    assert set(song_file.parent.iterdir()) == before


def test_benchmark_beside_msaf_scores_every_algorithm(run_example):
    output = run_example("benchmark_beside_msaf.py")
    table = pd.read_csv("example_output/benchmark/table1.csv").query("level == 'structural'")
    scores = table.set_index("algorithm")["inner_3F"]
    assert {"foote", "olda", "audio-nn-finetune"} < set(scores.index)
    assert scores["structure-nn"] > scores["baseline"]
    assert f"{scores['olda']:.3f}".rstrip("0") in output
    assert "Generated songs" in output


def test_train_on_your_own_data_holds_out_validation_song(run_example):
    output = run_example("train_on_your_own_data.py")
    card = open_weights(
        DETECTORS["audio-nn-finetune"], "example_output/train/mine.safetensors"
    ).card
    assert card.training["tracks"] == 3
    assert "Inner F on 1 held-out songs" in output
    held_out = output.splitlines()[1].partition(":")[0]
    assert held_out.startswith("generated")
    assert held_out not in card.song_ids


def test_logs_to_boundaries_recovers_simulated_boundaries(run_example):
    lines = [line.split() for line in run_example("logs_to_boundaries.py").splitlines()]
    references, estimates = (
        {words[0]: list(map(float, words[4:])) for words in lines if words[1] == verb}
        for verb in ("was", "has")
    )
    assert list(estimates) == list(references) == ["first", "second", "third"]
    errors = [
        min(abs(time - reference) for reference in references[name])
        for name in estimates
        for time in estimates[name]
    ]
    assert len(errors) >= 12 and sum(error < 3 for error in errors) > 0.6 * len(errors)
