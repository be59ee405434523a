import pandas as pd
import pytest


def test_demo_prints_table_and_ends_with_report_path(cli, tmp_path):
    rows = ["-a", "baseline", "-a", "structure-nn"]
    assert cli("demo", "-o", tmp_path, "--songs", 2, "-a", "baseline")[0] == 0
    status, out, _ = cli("demo", "-o", tmp_path, "--songs", 1, "--seed", 1, *rows)
    assert status == 0
    assert "Generated songs and simulated listeners" in out
    assert out.split()[-1] == (tmp_path / "index.html").as_uri()
    assert set(pd.read_csv(tmp_path / "table1.csv")["n_tracks"]) == {1}
    (script,) = tmp_path.glob("report_files/*.js")
    song = script.read_text()
    assert "plot likelihood" in song
    assert "listeners lost" in song
    assert "with the same letter repeat each other" in song


@pytest.mark.parametrize("name", ["table1.csv", "generated-songs/audio/mine.wav"])
def test_demo_with_foreign_files_keeps_them(cli, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    status, _, errors = cli("demo", "-o", tmp_path)
    assert (status, (tmp_path / name).read_text()) == (1, "mine")
    assert f"{tmp_path / name}: " in errors
    assert "choose another output" in errors
