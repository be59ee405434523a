"""The scripts in benchmarks/ still match the package. Their measurements are not checked."""

import ast
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = sorted(BENCHMARKS.glob("*.py"))
# The smallest inputs of the scripts that need no real recordings. `dataset` is the fixture.
SMOKE_COMMANDS = [
    "boundary_response.py dataset --runs 1 --songs 5",
    "loss_findings.py --trials 4",
    "preview.py dataset --seconds 10",
    "sessions_scale.py 100",
]


@pytest.mark.parametrize("command", SMOKE_COMMANDS)
def test_benchmark_small_input_prints_result(command, dataset):
    name, *arguments = command.split()
    process = subprocess.run(
        [sys.executable, BENCHMARKS / name, *arguments],
        cwd=dataset.parent,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert any(character.isdigit() for character in process.stdout)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_benchmark_imports_resolve_and_help_runs(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(BENCHMARKS)
    source = script.read_text("utf-8")
    for node in ast.walk(ast.parse(source)):  # Including the imports inside functions
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "msaf_skip":
            import_module(node.module)
            for alias in node.names:
                resolve_name(f"{node.module}.{alias.name}")
    if "ArgumentParser" not in source or "__main__" not in source:
        runpy.run_path(str(script))
        return
    monkeypatch.setattr(sys, "argv", [script.name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert "usage:" in capsys.readouterr().out
